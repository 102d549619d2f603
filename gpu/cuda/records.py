"""Loads weights into the layout of cuda_src/records.cuh, a piece at a time through one staging buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ..weights import DenseWeight, Int4Weight, Int8Weight, Weight, dense_rows, joined_bias
from .array import DeviceArray
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory

STRIP = 16
STAGING_BYTES = 32 << 20
PADDING = 1024  # between the arrays of one piece

# Here and in the kernels, a format is a `group`: the size of 4-bit groups, 0 for 16 bits, or this for W8A8.
INT8 = -1
MAX_INT8_INPUTS = (2**31 - 1) // 128**2  # with more, a sum could overflow


def record_inputs(group: int) -> int:
    """The inputs that one record covers. For W8A8 that is 128 codes, which the kernels count as 64 pairs."""
    return 128 if group else 64


def record_bytes(group: int) -> int:
    """In 4 bits: 1,024 bytes of codes, then 32 of scales and 8 of zeros for each group, padded to 16."""
    return 1024 + -(-40 * (128 // group) // 16) * 16 if group > 0 else 2048


def input_bytes(group: int) -> int:
    """Of one token's inputs to a record."""
    return 256 if group > 0 else 128


@dataclass(frozen=True, slots=True)
class MatrixShape:
    outputs: int
    inputs: int
    group: int
    of_encoder: bool = False  # a vision encoder's, which takes neither cuBLAS nor the batch-invariant plans

    @property
    def strips(self) -> int:
        return -(-self.outputs // STRIP)

    @property
    def records(self) -> int:
        """In each strip."""
        return -(-self.inputs // record_inputs(self.group))

    @property
    def nbytes(self) -> int:
        return self.strips * self.records * record_bytes(self.group)


def min_staging_bytes(shape: MatrixShape) -> int:
    """For the smallest piece: a record of every strip, or in 8 or 16 bits, one strip."""
    return (shape.strips if shape.group > 0 else shape.records) * record_bytes(shape.group) + PADDING


def shape_of(parts: Sequence[Weight]) -> MatrixShape:
    """Parts that are not all quantized alike share a matrix in 16 bits."""
    groups = set(map(_group_of, parts))
    return MatrixShape(
        sum(part.outputs for part in parts), parts[0].inputs, groups.pop() if len(groups) == 1 else 0
    )


def _group_of(weight: Weight) -> int:
    if isinstance(weight, Int4Weight):
        return weight.group
    return INT8 if isinstance(weight, Int8Weight) and weight.inputs <= MAX_INT8_INPUTS else 0


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    shape: MatrixShape
    records: DeviceArray  # uint8 [strips][records][record bytes]
    bias: DeviceArray | None  # float32, in the records' order of channels
    scales: DeviceArray | None = None  # of W8A8: float32 [strips][16]

    @property
    def rounds_input(self) -> bool:
        return self.shape.group == INT8

    def expert(self, index: int) -> PackedMatrix:
        """Of a stack, which has the strips of each expert in turn."""
        own = slice(index * self.shape.strips, (index + 1) * self.shape.strips)
        return replace(self, records=self.records[own], scales=self.scales and self.scales[own])

    @property
    def outputs(self) -> int:
        return self.shape.outputs

    @property
    def inputs(self) -> int:
        return self.shape.inputs


def repack_source(dtype: np.dtype[Any], group: int) -> Source:
    return source_of("repack_int4", dtype, GROUP=group) if group > 0 else source_of("repack_dense", dtype)


class Repacker:
    def __init__(self, kernels: Kernels, memory: Memory, dtype: np.dtype[Any]) -> None:
        self._kernels, self._memory, self._dtype = kernels, memory, dtype
        self.staging_bytes = STAGING_BYTES  # taken while a matrix is filled, from what will be the KV pool

    def allocate(
        self, parts: Sequence[Weight], *, on_host: bool = False, of_encoder: bool = False, experts: int = 1
    ) -> PackedMatrix:
        memory, shape = self._memory, replace(shape_of(parts), of_encoder=of_encoder)
        size = (experts * shape.strips, shape.records, record_bytes(shape.group))
        records = memory.on_host(size) if on_host else memory.empty(size, np.uint8)
        biased = any(part.bias is not None for part in parts)
        bias = memory.zeros((shape.strips * STRIP,), np.float32) if biased else None
        scales = memory.zeros((len(records), STRIP), np.float32) if shape.group == INT8 else None
        return PackedMatrix(shape, records, bias, scales)

    def allocate_stacks(
        self, count: int, gate: Weight, up: Weight, down: Weight
    ) -> tuple[PackedMatrix, PackedMatrix]:
        return self.allocate([gate, up], experts=count), self.allocate([down], experts=count)

    def fill(self, matrix: PackedMatrix, parts: Sequence[Weight], gated: bool) -> None:
        shape, records = matrix.shape, matrix.records
        with self._memory.scratch():
            staging = self._memory.empty((min(self.staging_bytes, shape.nbytes + PADDING),), np.uint8)
            if shape.group > 0:
                packed = [part for part in parts if isinstance(part, Int4Weight)]
                self._load_int4(packed, gated, shape, records, staging)
            elif matrix.scales is None:
                self._load_dense(parts, gated, shape, records, staging)
            else:
                rounded = [part for part in parts if isinstance(part, Int8Weight)]
                in_pairs = MatrixShape(shape.outputs, shape.inputs // 2, 0)
                self._load_dense(list(map(self._in_pairs, rounded)), gated, in_pairs, records, staging)
                self._load_channels(matrix.scales, np.concatenate([part.scales for part in rounded]), gated)
        if matrix.bias is not None and (values := joined_bias(parts)) is not None:
            self._load_channels(matrix.bias, values, gated)

    def _in_pairs(self, weight: Int8Weight) -> DenseWeight:
        """Two codes lie in a fragment where one 16-bit value would."""
        codes = weight.codes if weight.codes.strides[1] == 1 else np.ascontiguousarray(weight.codes)
        return DenseWeight(weight.name, codes.view(self._dtype))

    def _load_channels(self, array: DeviceArray, values: NDArray[np.float32], gated: bool) -> None:
        ordered = values.reshape(2, -1).T.ravel() if gated else values
        self._memory.write(array.view(np.float32)[: len(values)], ordered)

    def _load_int4(
        self,
        parts: list[Int4Weight],
        gated: bool,
        shape: MatrixShape,
        records: DeviceArray,
        staging: DeviceArray,
    ) -> None:
        step = (len(staging) - PADDING) // (shape.strips * record_bytes(shape.group))
        for first in range(0, shape.records, step):
            inputs = slice(first * 128, (first + step) * 128)
            groups = slice(inputs.start // shape.group, inputs.stop // shape.group)
            codes, zeros, scales = self._stage(
                staging,
                [part.codes[inputs] for part in parts],
                [part.zeros[groups] for part in parts],
                [part.scales[groups] for part in parts],
            )
            self._kernels[repack_source(self._dtype, shape.group)].launch(
                (shape.strips, -(-len(codes) // 128)),
                codes=codes,
                zeros=zeros,
                scales=scales,
                inputs=len(codes),
                outputs=shape.outputs,
                gated=gated,
                weights=records,
                first_record=first,
                records=shape.records,
            )

    def _load_dense(
        self,
        parts: Sequence[Weight],
        gated: bool,
        shape: MatrixShape,
        records: DeviceArray,
        staging: DeviceArray,
    ) -> None:
        step = len(staging) // (2 * shape.inputs) // STRIP * STRIP
        for start in range(0, shape.outputs, step):
            if gated:  # side by side, a gate's row comes just before its partner's
                piece = [self._narrowed(part, start // 2, (start + step) // 2) for part in parts]
            else:
                piece = list(self._rows(parts, start, start + step))
                piece = piece if len(piece) == 1 else [np.concatenate(piece)]
            (values,) = self._stage(staging, piece)
            outputs = len(values) * len(piece)
            self._kernels[repack_source(self._dtype, 0)].launch(
                (-(-outputs // STRIP), shape.records),
                values=values,
                inputs=shape.inputs,
                outputs=outputs,
                weights=records[start // STRIP :],
            )

    def _rows(self, parts: Sequence[Weight], start: int, stop: int) -> Iterator[NDArray[Any]]:
        """Rows [start, stop) of the parts laid end to end."""
        for part in parts:
            yield self._narrowed(part, max(start, 0), max(stop, 0))
            start, stop = start - part.outputs, stop - part.outputs

    def _narrowed(self, part: Weight, start: int, stop: int) -> NDArray[Any]:
        rows = dense_rows(part, start, stop)
        if rows.dtype == self._dtype:
            return rows
        wide = rows.astype(np.float32)
        if self._dtype == np.float16 and (largest := np.abs(wide).max(initial=0)) > np.finfo(np.float16).max:
            raise NybbleError(
                f"{part.name} holds a value of {largest:g}, and float16 ends at 65504: use --dtype bfloat16"
            )
        return wide.astype(self._dtype)

    def _stage(self, staging: DeviceArray, *matrices: Sequence[NDArray[Any]]) -> list[DeviceArray]:
        """Upload each from its parts. The stream keeps this behind the kernel that reads the last piece."""
        staged, free = [], staging
        for parts in matrices:
            shape = (len(parts[0]), sum(part.shape[1] for part in parts))
            staged.append(DeviceArray(free.address, shape, parts[0].dtype))
            self._memory.write_joined(staged[-1], parts)
            free = free[-(-staged[-1].nbytes // 256) * 256 :]
        return staged
