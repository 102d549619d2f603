"""Unquantized weights. Any other format can be loaded as this one, by dequantizing it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from .base import STRIP, Cut, RecordPiece, Weight, WeightFormat, blank, overlapping_rows

DTYPES = {dtype.name: dtype for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))}


@dataclass(frozen=True, slots=True)
class DenseWeight(Weight):
    values: NDArray[Any]  # [outputs][inputs] of one of DTYPES

    @property
    def format(self) -> DenseFormat:
        return DenseFormat(self.values.dtype.name) if self.values.dtype.name in DTYPES else FLOAT32

    @property
    def data(self) -> NDArray[Any]:
        return self.values

    def cut(self, cut: Cut) -> Self:
        return replace(self, values=self.values[cut.slices], bias=self._bias_of(cut.slices[0]))

    def dequantize(self) -> NDArray[Any]:
        return self.values


@dataclass(frozen=True)
class DenseFormat(WeightFormat):
    dtype: str | None = None  # None on CUDA, where every dense matrix has the activations' 16-bit type

    has_wgmma = True
    record_inputs, input_bytes, record_bytes = 64, 128, 2048
    repack_kernel = "gemm/formats/repack_dense"

    def __str__(self) -> str:
        return f"{self.dtype or '16-bit'} weights"

    @property
    def name(self) -> str:
        return self.dtype or "float16"

    def blank(self, name: str, outputs: int, inputs: int) -> DenseWeight:
        return DenseWeight(name, blank((outputs, inputs), DTYPES[self.name]))

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> DenseWeight:
        return DenseWeight(name, rng.normal(0, inputs**-0.5, (outputs, inputs)).astype(DTYPES[self.name]))

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> DenseWeight:
        run = (rng.standard_normal(outputs + inputs) / inputs**0.5).astype(DTYPES[self.name])
        return DenseWeight(name, overlapping_rows(run, inputs))

    @property
    def on_cuda(self) -> DenseFormat:
        return DENSE

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/dense.cuh"}

    def record_pieces(
        self, parts: Sequence[Weight], gated: bool, dtype: np.dtype[Any], staging_bytes: int
    ) -> Iterator[RecordPiece]:
        """Whole strips at a time. The parts may have any format."""
        inputs = parts[0].inputs
        step = staging_bytes // (2 * inputs) // STRIP * STRIP
        for start in range(0, sum(part.outputs for part in parts), step):
            if gated:  # side by side, a gate's row comes just before its up's
                values = [_narrowed(part, start // 2, (start + step) // 2, dtype) for part in parts]
            else:
                values = list(_rows(parts, start, start + step, dtype))
                values = values if len(values) == 1 else [np.concatenate(values)]
            outputs = sum(map(len, values))
            grid = (-(-outputs // STRIP), -(-inputs // self.record_inputs))
            sizes = {"inputs": inputs, "outputs": outputs}
            yield RecordPiece(grid, {"values": values}, sizes, start // STRIP)

    def strip_bytes(self, inputs: int) -> float:
        return inputs * DTYPES[self.name].itemsize

    def strip_sources(self, weight: Weight) -> list[NDArray[Any]]:
        return [weight.dequantize().astype(DTYPES[self.name], copy=False)]


DENSE, FLOAT32 = DenseFormat(), DenseFormat("float32")


def as_dense(weight: Weight) -> DenseWeight:
    return DenseWeight(weight.name, weight.dequantize(), bias=weight.bias)


def common_format(parts: Sequence[Weight]) -> WeightFormat:
    """Of one matrix with the outputs of all the parts. Those that differ in format are dequantized."""
    first, *others = {part.format for part in parts}
    return FLOAT32 if others or parts[0].inputs > first.max_inputs else first


def _rows(parts: Sequence[Weight], start: int, stop: int, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """Rows [start, stop) of the parts laid end to end."""
    for part in parts:
        yield _narrowed(part, max(start, 0), max(stop, 0), dtype)
        start, stop = start - part.outputs, stop - part.outputs


def _narrowed(part: Weight, start: int, stop: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    rows = part.dequantize_rows(start, stop)
    if rows.dtype == dtype:
        return rows
    wide = rows.astype(np.float32)
    if dtype == np.float16 and (largest := np.abs(wide).max(initial=0)) > np.finfo(np.float16).max:
        raise NybbleError(
            f"{part.name} holds a value of {largest:g}, and float16 ends at 65504: use --dtype bfloat16"
        )
    return wide.astype(dtype)
