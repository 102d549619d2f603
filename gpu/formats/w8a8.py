"""W8A8: 8-bit weights with a scale for each output, times 8-bit activations with a scale for each token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .base import Cut, Floats, RecordPiece, Weight, WeightFormat, blank, contiguous_rows, overlapping_rows
from .dense import DENSE, DenseWeight

CODE_DEVIATION = 73.6  # of a uniform code, from -127 to 127
CPU_BLOCK = 32  # a strip's inputs are padded to a multiple of this


@dataclass(frozen=True, slots=True)
class W8A8Weight(Weight):
    """weight = code * scale"""

    codes: NDArray[np.int8]  # [outputs][inputs]
    scales: Floats  # [outputs]

    @property
    def format(self) -> W8A8Format:
        return W8A8

    @property
    def data(self) -> NDArray[Any]:
        return self.codes

    def cut(self, cut: Cut) -> Self:
        rows = cut.slices[0]
        return replace(self, codes=self.codes[cut.slices], scales=self.scales[rows], bias=self._bias_of(rows))

    def dequantize(self) -> NDArray[Any]:
        return self.codes * self.scales[:, None]


@dataclass(frozen=True)
class W8A8Format(WeightFormat):
    """On CUDA two codes lie where one 16-bit value would, so its records are laid out as dense ones."""

    name = "w8a8"
    exact_sums = has_channel_scales = True
    max_inputs = (2**31 - 1) // 128**2  # whose products still fit an int32
    input_kernel = "gemm/formats/quantize_w8a8"
    record_inputs, input_bytes, record_bytes = 128, DENSE.input_bytes, DENSE.record_bytes
    repack_kernel = DENSE.repack_kernel

    def __str__(self) -> str:
        return "W8A8"

    def blank(self, name: str, outputs: int, inputs: int) -> W8A8Weight:
        return W8A8Weight(name, blank((outputs, inputs), np.int8), blank((outputs,), np.float32))

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> W8A8Weight:
        scales = rng.uniform(0.005, 0.02, outputs).astype(np.float32) / inputs**0.5
        return W8A8Weight(name, rng.integers(-128, 128, (outputs, inputs), np.int8), scales)

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> W8A8Weight:
        run = rng.integers(-127, 128, outputs + inputs, dtype=np.int8)
        scales = rng.uniform(0.8, 1.2, outputs) / (CODE_DEVIATION * inputs**0.5)
        return W8A8Weight(name, overlapping_rows(run, inputs), scales.astype(np.float32))

    def quantized_input(self, x: Floats) -> Floats:
        """Dynamic, symmetric and per token, as compressed-tensors does it."""
        scales = np.maximum(np.abs(x).max(axis=1, keepdims=True), np.float32(1e-30)) / np.float32(127.5)
        quantized: Floats = np.rint(x / scales).clip(-128, 127) * scales
        return quantized

    def clear_of_ties(self, rng: np.random.Generator, x: Floats) -> Floats:
        codes = np.rint(32 * x).clip(-127, 127) + (rng.random(x.shape, np.float32) - 0.5) * 0.4
        codes[np.arange(len(x)), rng.integers(x.shape[1], size=len(x))] = 127.5
        scaled: Floats = np.ldexp(codes, -5 - np.arange(len(x))[:, None] % 3)
        return scaled

    def product_error(self, activation_error: float, *, cpu_kernels: bool) -> float:
        """The kernels' sums are exact, so this is for NumPy's, in float32."""
        return 2.0**-19

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/w8a8.cuh"}

    def record_pieces(
        self, parts: Sequence[W8A8Weight], gated: bool, dtype: np.dtype[Any], staging_bytes: int
    ) -> Iterator[RecordPiece]:
        pairs = [DenseWeight(part.name, contiguous_rows(part.codes).view(dtype)) for part in parts]
        return DENSE.record_pieces(pairs, gated, dtype, staging_bytes)

    def channel_scales(self, parts: Sequence[W8A8Weight]) -> Floats:
        return np.concatenate([part.scales for part in parts])

    def strip_bytes(self, inputs: int) -> float:
        return 4 + -(-inputs // CPU_BLOCK) * CPU_BLOCK

    def strip_sources(self, weight: W8A8Weight) -> list[NDArray[Any]]:
        return [weight.codes, weight.scales.astype(np.float32)[:, None]]


W8A8 = W8A8Format()
