"""Weight matrices in strips, and their loading. core/strips.h has the layout."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ...weights import Cut, DenseWeight, Int4Weight, Int8Weight, Weight, as_dense, release_pages
from ..matmul import Floats
from .library import Field

FORMATS = ("int4", "int8", "float16", "bfloat16", "float32")  # in the order of `Format`
BLOCK = 32
WIDEST_LANES = 16
MAX_INT8_INPUTS = 1 << 17  # whose products still fit a sum of 32 bits
PIECE_WEIGHTS = 1 << 24  # repacked at a time, which bounds how much of a mapped file is in memory
HUGE_PAGE, ARENA_BYTES = 2 << 20, 256 << 20


@dataclass(frozen=True, slots=True)
class StripShape:
    outputs: int
    inputs: int
    format: str
    group: int
    gated: bool

    @property
    def output_bytes(self) -> float:
        """Of one output's weights, with their scales and zeros."""
        if self.format == "int4":
            return self.inputs // self.group * (self.group / 2 + 2.5)
        if self.format == "int8":
            return 4 + -(-self.inputs // BLOCK) * BLOCK
        return self.inputs * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """Padded for the widest vectors, so that the memory plan is the same on every processor."""
        return int(-(-self.outputs // (2 * WIDEST_LANES)) * 2 * WIDEST_LANES * self.output_bytes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of a dense matrix."""
        return np.dtype(ml_dtypes.bfloat16 if self.format == "bfloat16" else self.format)


def shape_of(parts: Sequence[Weight], gated: bool) -> StripShape:
    """Parts that are not all stored alike share a matrix in float32."""
    kinds = set(map(_kind_of, parts))
    format, group = kinds.pop() if len(kinds) == 1 else ("float32", 0)
    return StripShape(sum(part.outputs for part in parts), parts[0].inputs, format, group, gated)


def _kind_of(weight: Weight) -> tuple[str, int]:
    if isinstance(weight, Int4Weight):
        return "int4", weight.group
    if isinstance(weight, Int8Weight):
        return "int8" if weight.inputs < MAX_INT8_INPUTS else "float32", 0
    return weight.values.dtype.name if weight.values.dtype.name in FORMATS[2:] else "float32", 0


@dataclass(frozen=True, slots=True)
class StripMatrix:
    shape: StripShape
    lanes: int
    strips: NDArray[np.uint8]  # [experts][shape.nbytes]
    bias: Floats | None

    @property
    def outputs(self) -> int:
        return self.shape.outputs

    @property
    def inputs(self) -> int:
        return self.shape.inputs

    @property
    def rounds_input(self) -> bool:
        return self.shape.format == "int8"

    def fields(self) -> tuple[Field, ...]:
        """Of a `Matrix` in C++."""
        shape, strip_bytes = self.shape, int(2 * self.lanes * self.shape.output_bytes)
        sizes = (shape.outputs, shape.inputs, shape.group, shape.gated, strip_bytes, self.strips.shape[1])
        return self.strips, FORMATS.index(shape.format), *sizes

    def expert(self, index: int) -> StripMatrix:
        return replace(self, strips=self.strips[index : index + 1])

    def rows(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """Of a dense matrix: an embedding's lookup."""
        strips = self.strips.view(self.shape.dtype).reshape(-1, self.inputs, 2 * self.lanes)
        rows: NDArray[Any] = strips[outputs // (2 * self.lanes), :, outputs % (2 * self.lanes)]
        return rows

    def pieces(self, parts: Sequence[Weight]) -> Iterator[tuple[Field, ...]]:
        """The fields of each `Repack` that it takes to fill this matrix. Run one before taking the next."""
        step, first = max(PIECE_WEIGHTS // self.inputs // 128, 1) * 128, 0
        for index, part in enumerate(parts):
            for start in range(0, part.outputs, step):
                piece = part.cut(Cut(range(part.outputs)[start : start + step], range(part.inputs)))
                place = (first + start, piece.outputs, index * self.shape.gated)
                yield *self.fields(), *place, *self._sources(piece)
                release_pages(part.values if isinstance(part, DenseWeight) else part.codes)
            first += 0 if self.shape.gated else part.outputs

    def _sources(self, piece: Weight) -> list[Field]:
        if isinstance(piece, Int4Weight) and self.shape.format == "int4":
            return [*_rows(piece.codes), *_rows(piece.scales), *_rows(piece.zeros)]
        if isinstance(piece, Int8Weight) and self.shape.format == "int8":
            return [*_rows(piece.codes), *_rows(piece.scales.astype(np.float32)[:, None]), None, 0]
        return [*_rows(as_dense(piece).values.astype(self.shape.dtype, copy=False)), None, 0, None, 0]


def _rows(array: NDArray[Any]) -> tuple[Field, Field]:
    """Rows that are contiguous, and the bytes from one to the next."""
    rows = array if array.strides[1] == array.itemsize else np.ascontiguousarray(array)
    return rows, rows.strides[0]


class HugePageArena:
    """Zeroed memory for weights, end to end in huge pages: a step reads it all, and would miss the TLB."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> NDArray[np.uint8]:
        if nbytes > len(self._rest):
            mapping = mmap.mmap(-1, max(nbytes, ARENA_BYTES) + HUGE_PAGE, mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # a system that has none
                mapping.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(mapping, np.uint8)
            self._rest = whole[-whole.ctypes.data % HUGE_PAGE :]
        taken, self._rest = self._rest[:nbytes], self._rest[-(-nbytes // 64) * 64 :]
        return taken
