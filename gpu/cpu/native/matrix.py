"""Weight matrices in strips, and their loading. core/strips.h has the layout."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.base import Cut, Weight, WeightFormat, contiguous_rows, release_pages
from ...formats.dense import common_format
from ..matmul import Floats
from .library import Field, KernelLibrary, Threads

WIDEST_LANES = 16
PIECE_WEIGHTS = 1 << 24  # repacked at a time, which bounds how much of a mapped file is in memory
HUGE_PAGE, ARENA_BYTES = 2 << 20, 256 << 20


@dataclass(frozen=True, slots=True)
class StripShape:
    outputs: int
    inputs: int
    format: WeightFormat
    gated: bool

    @property
    def nbytes(self) -> int:
        """Padded for the widest vectors, so that the memory plan is the same on every processor."""
        outputs = -(-self.outputs // (2 * WIDEST_LANES)) * 2 * WIDEST_LANES
        return int(outputs * self.format.strip_bytes(self.inputs))


def shape_of(parts: Sequence[Weight], gated: bool) -> StripShape:
    return StripShape(sum(part.outputs for part in parts), parts[0].inputs, common_format(parts), gated)


@dataclass(frozen=True, slots=True)
class StripMatrix:
    shape: StripShape
    library: KernelLibrary
    threads: Threads
    strips: NDArray[np.uint8]  # [experts][shape.nbytes]
    bias: Floats | None  # each expert's in turn

    @property
    def outputs(self) -> int:
        return self.shape.outputs

    @property
    def inputs(self) -> int:
        return self.shape.inputs

    @property
    def format(self) -> WeightFormat:
        return self.shape.format

    def fields(self) -> tuple[Field, ...]:
        """Of a `Matrix` in C++."""
        shape, format = self.shape, self.format
        strip_bytes = int(2 * self.library.lanes * format.strip_bytes(shape.inputs))
        sizes = shape.outputs, shape.inputs, format.group_size, shape.gated, strip_bytes, self.strips.shape[1]
        return self.strips, self.library.address(f"format_{format.name}"), *sizes

    def expert(self, index: int) -> StripMatrix:
        bias = None if self.bias is None else self.bias.reshape(-1, self.outputs)[index]
        return replace(self, strips=self.strips[index : index + 1], bias=bias)

    def rows(self, outputs: NDArray[Any]) -> Floats:
        """An embedding's lookup."""
        numbers = np.ascontiguousarray(outputs, np.int64)
        if (numbers.view(np.uint64) >= self.outputs).any():
            raise IndexError(f"{self.shape} lacks some of rows {numbers.min()} to {numbers.max()}")
        rows = np.empty((len(numbers), self.inputs), np.float32)
        self.threads.run(self.library.encode("Lookup", *self.fields(), len(numbers), numbers, rows))
        return rows

    def pieces(self, parts: Sequence[Weight]) -> Iterator[tuple[Field, ...]]:
        """The fields of each `Repack` that it takes to fill this matrix. Run one before taking the next."""
        step, first = max(PIECE_WEIGHTS // self.inputs // 128, 1) * 128, 0
        for index, part in enumerate(parts):
            for start in range(0, part.outputs, step):
                piece = part.cut(Cut(range(part.outputs)[start : start + step], range(part.inputs)))
                target = (first + start, piece.outputs, index * self.shape.gated)
                yield *self.fields(), *target, *self._sources(piece)
                release_pages(part.data)
            first += 0 if self.shape.gated else part.outputs

    def _sources(self, piece: Weight) -> list[Field]:
        """Three arrays, each with its stride. Those that the format lacks are null."""
        arrays = list(map(contiguous_rows, self.format.strip_sources(piece)))
        fields: list[Field] = [field for rows in arrays for field in (rows, rows.strides[0])]
        return fields + [None] * (6 - len(fields))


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
