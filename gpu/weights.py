"""Weights on the host, as a checkpoint reader hands them to a device. The arrays may map a file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, slots=True)
class Cut:
    """A rectangle of a matrix. In a quantized one, its outputs begin and end at multiples of eight."""

    outputs: range
    inputs: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)

    def group_within(self, group: int | None) -> int | None:
        """A cut through groups makes smaller ones. None if they would be too small to stay in 4 bits."""
        smaller = math.gcd(group, self.inputs.start, self.inputs.stop) if group else None
        return smaller if smaller in GROUP_SIZES else None


@dataclass(frozen=True, slots=True)
class DenseWeight:
    name: str  # for messages
    values: NDArray[Any]  # [outputs][inputs] of float16, ml_dtypes.bfloat16 or float32
    bias: NDArray[np.float32] | None = None  # [outputs]

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1])

    def cut(self, cut: Cut) -> DenseWeight:
        outputs = _slice(cut.outputs)
        bias = None if self.bias is None else self.bias[outputs]
        return DenseWeight(self.name, self.values[outputs, _slice(cut.inputs)], bias)


@dataclass(frozen=True, slots=True)
class Int4Weight:
    """weight = (code - zero) * scale, in AWQ's GEMM packing.

    Nibbles 0 to 7 of a word hold outputs 0, 2, 4, 6, 1, 3, 5, 7 of a run of eight.
    """

    name: str
    codes: NDArray[np.uint32]  # [inputs][outputs / 8]
    zeros: NDArray[np.uint32]  # [inputs / group][outputs / 8]
    scales: NDArray[np.float16]  # [inputs / group][outputs]
    bias: NDArray[np.float32] | None = None  # [outputs]
    order: NDArray[np.int32] | None = None  # GPTQ's act-order: row i of the codes multiplies input order[i]

    @property
    def outputs(self) -> int:
        return int(self.scales.shape[1])

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[0])

    @property
    def group(self) -> int:
        return self.inputs // len(self.scales)

    def cut(self, cut: Cut) -> Weight:
        """Views, unless the cut splits a group: each piece of that gets a copy of its zeros and scales."""
        outputs, words = _slice(cut.outputs), slice(cut.outputs.start // 8, cut.outputs.stop // 8)
        first, stop = cut.inputs.start, cut.inputs.stop
        group = cut.group_within(self.group)
        groups = (
            slice(first // group, stop // group)
            if group == self.group
            else np.arange(first, stop, group or 8) // self.group
        )
        bias = None if self.bias is None else self.bias[outputs]
        part = Int4Weight(
            self.name,
            self.codes[first:stop, words],
            self.zeros[groups, words],
            self.scales[groups, outputs],
            bias,
        )
        part = part if self.order is None else replace(part, order=self.order[first:stop])
        return part if group else part.dequantized()

    def dequantized(self) -> DenseWeight:
        codes = _unpack(self.codes).reshape(len(self.scales), self.group, self.outputs)
        values = (codes - _unpack(self.zeros)[:, None]) * self.scales[:, None].astype(np.float32)
        values = values.reshape(self.inputs, self.outputs)
        if self.order is not None:  # rows of zeros may pad it, so an input can come up more than once
            rows, values = values, np.zeros((int(self.order.max()) + 1, self.outputs), np.float32)
            np.add.at(values, self.order, rows)
        return DenseWeight(self.name, values.T, self.bias)


@dataclass(frozen=True, slots=True)
class Int8Weight:
    """weight = code * scale, for W8A8: whatever multiplies it is rounded to 8 bits too, token by token."""

    name: str
    codes: NDArray[np.int8]  # [outputs][inputs]
    scales: NDArray[np.float32]  # [outputs]
    bias: NDArray[np.float32] | None = None  # [outputs]

    @property
    def outputs(self) -> int:
        return int(self.codes.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[1])

    def cut(self, cut: Cut) -> Int8Weight:
        outputs = _slice(cut.outputs)
        bias = None if self.bias is None else self.bias[outputs]
        return Int8Weight(self.name, self.codes[outputs, _slice(cut.inputs)], self.scales[outputs], bias)

    def dequantized(self) -> DenseWeight:
        return DenseWeight(self.name, self.codes * self.scales[:, None], self.bias)


Weight = DenseWeight | Int4Weight | Int8Weight


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take no memory."""
    return np.ndarray(shape, dtype, bytes(np.dtype(dtype).itemsize), strides=(0,) * len(shape))


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _unpack(words: NDArray[np.uint32]) -> NDArray[np.int8]:
    shifts = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)
    return (words[..., None] >> shifts & 15).astype(np.int8).reshape(len(words), -1)


def as_dense(weight: Weight) -> DenseWeight:
    return weight if isinstance(weight, DenseWeight) else weight.dequantized()


def dense_rows(weight: Weight, start: int, stop: int) -> NDArray[Any]:
    """Some outputs' values, so that a large matrix can be expanded a piece at a time."""
    rows = range(weight.outputs)[start:stop]
    if isinstance(weight, DenseWeight):
        return weight.values[start:stop]
    if not rows:
        return np.empty((0, weight.inputs), np.float32)
    words = range(rows.start // 8 * 8, min(-(-rows.stop // 8) * 8, weight.outputs))
    return as_dense(weight.cut(Cut(words, range(weight.inputs)))).values[rows.start % 8 :][: len(rows)]


def joined_bias(parts: Sequence[Weight]) -> NDArray[np.float32] | None:
    """The parts' biases end to end, with zeros for a part that has none."""
    if all(part.bias is None for part in parts):
        return None
    return np.concatenate(
        [np.zeros(part.outputs, np.float32) if part.bias is None else part.bias for part in parts]
    )


def release_pages(values: Any) -> None:
    """If the array maps a file, give back what has been read of it, or memory grows with every layer."""
    while isinstance(values, np.ndarray | memoryview):
        values = values.base if isinstance(values, np.ndarray) else values.obj
    if isinstance(values, mmap.mmap):
        values.madvise(mmap.MADV_DONTNEED)
