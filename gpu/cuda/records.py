"""Loads weights into the records of cuda_src/gemm/records.cuh, piece by piece through one staging buffer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device import ReadExpert
from ..formats.base import STAGING_PADDING, STRIP, Weight, WeightFormat, joined_bias
from ..formats.dense import common_format
from .array import Array
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory

STAGING_BYTES = 32 << 20


@dataclass(frozen=True, slots=True)
class MatrixShape:
    outputs: int
    inputs: int
    format: WeightFormat
    of_encoder: bool = False  # a vision encoder's, which takes neither cuBLAS nor the batch-invariant plans

    @property
    def strips(self) -> int:
        return -(-self.outputs // STRIP)

    @property
    def records(self) -> int:
        """In each strip."""
        return -(-self.inputs // self.format.record_inputs)

    @property
    def nbytes(self) -> int:
        return self.strips * self.records * self.format.record_bytes


def min_staging_bytes(shape: MatrixShape) -> int:
    format = shape.format
    return format.min_piece_records(shape.strips, shape.records) * format.record_bytes + STAGING_PADDING


def shape_of(parts: Sequence[Weight]) -> MatrixShape:
    return MatrixShape(sum(part.outputs for part in parts), parts[0].inputs, common_format(parts).on_cuda)


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    shape: MatrixShape
    records: Array  # uint8 [strips][records][record bytes]
    bias: Array | None  # float32, in the records' order of channels
    scales: Array | None = None  # float32 [strips][16]: the format's `channel_scales`
    largest_scale: float = 1.0  # of those

    @property
    def format(self) -> WeightFormat:
        return self.shape.format

    def expert(self, index: int) -> PackedMatrix:
        """Of a stack, which has the strips of each expert in turn."""
        own = slice(index * self.shape.strips, (index + 1) * self.shape.strips)
        bias = self.bias and self.bias[own.start * STRIP : own.stop * STRIP]
        return replace(self, records=self.records[own], bias=bias, scales=self.scales and self.scales[own])

    @property
    def outputs(self) -> int:
        return self.shape.outputs

    @property
    def inputs(self) -> int:
        return self.shape.inputs


def repack_source(dtype: np.dtype[Any], format: WeightFormat) -> Source:
    return source_of(format.repack_kernel, dtype, **format.repack_macros)


def gather_source(dtype: np.dtype[Any], format: WeightFormat) -> Source:
    return source_of("common/gather", dtype, **format.macros)


class Repacker:
    def __init__(self, kernels: Kernels, memory: Memory, dtype: np.dtype[Any]) -> None:
        self._kernels, self._memory, self._dtype = kernels, memory, dtype
        self.staging_bytes = STAGING_BYTES  # taken while a matrix is filled, from what will be the KV pool

    def allocate(
        self, parts: Sequence[Weight], *, on_host: bool = False, of_encoder: bool = False, experts: int = 1
    ) -> PackedMatrix:
        memory, shape = self._memory, replace(shape_of(parts), of_encoder=of_encoder)
        size = (experts * shape.strips, shape.records, shape.format.record_bytes)
        records = memory.on_host(size) if on_host else memory.empty(size, np.uint8)
        biased = any(part.bias is not None for part in parts)
        bias = memory.zeros((len(records) * STRIP,), np.float32) if biased else None
        scales = memory.zeros((len(records), STRIP), np.float32) if shape.format.has_channel_scales else None
        return PackedMatrix(shape, records, bias, scales)

    def allocate_stacks(self, count: int, read: ReadExpert) -> tuple[PackedMatrix, PackedMatrix]:
        gate, up, down = read(0)
        return self.allocate([gate, up], experts=count), self.allocate([down], experts=count)

    def fill(self, matrix: PackedMatrix, parts: Sequence[Weight], gated: bool) -> PackedMatrix:
        format, staging_bytes = matrix.format, min(self.staging_bytes, matrix.shape.nbytes + STAGING_PADDING)
        kernel = self._kernels[repack_source(self._dtype, format)]
        with self._memory.scratch():
            staging = self._memory.empty((staging_bytes,), np.uint8)
            for piece in format.record_pieces(parts, gated, self._dtype, staging_bytes):
                staged, records = self._stage(staging, piece.arrays), matrix.records[piece.first_strip :]
                kernel.launch(piece.grid, **staged, **piece.sizes, weights=records)
        scales = format.channel_scales(parts)
        for array, values in (matrix.scales, scales), (matrix.bias, joined_bias(parts)):
            if array is not None and values is not None:
                ordered = values.reshape(2, -1).T.ravel() if gated else values
                self._memory.write(array.view(np.float32)[: len(values)], ordered)
        return matrix if scales is None else replace(matrix, largest_scale=float(np.abs(scales).max()) or 1.0)

    def _stage(self, free: Array, arrays: Mapping[str, Sequence[NDArray[Any]]]) -> dict[str, Array]:
        """Upload each from its parts. The stream keeps this behind the kernel that reads the last piece."""
        staged = {}
        for name, parts in arrays.items():
            shape = (len(parts[0]), sum(part.shape[1] for part in parts))
            staged[name] = Array(free.address, shape, parts[0].dtype)
            self._memory.write_joined(staged[name], parts)
            free = free[-(-staged[name].nbytes // 256) * 256 :]
        return staged
