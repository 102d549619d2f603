"""Weights on the host, as a checkpoint reader hands them to a device. The arrays may map a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP_SIZES = (32, 64, 128)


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

    @property
    def outputs(self) -> int:
        return int(self.scales.shape[1])

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[0])

    @property
    def group(self) -> int:
        return self.inputs // len(self.scales)

    def dequantized(self) -> DenseWeight:
        codes = _unpack(self.codes).reshape(len(self.scales), self.group, self.outputs)
        values = (codes - _unpack(self.zeros)[:, None]) * self.scales[:, None].astype(np.float32)
        return DenseWeight(self.name, values.reshape(self.inputs, self.outputs).T, self.bias)


Weight = DenseWeight | Int4Weight


def _unpack(words: NDArray[np.uint32]) -> NDArray[np.int8]:
    shifts = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)
    return (words[..., None] >> shifts & 15).astype(np.int8).reshape(len(words), -1)


def as_dense(weight: Weight) -> DenseWeight:
    return weight.dequantized() if isinstance(weight, Int4Weight) else weight


def joined_bias(parts: Sequence[Weight]) -> NDArray[np.float32] | None:
    """The parts' biases end to end, with zeros for a part that has none."""
    if all(part.bias is None for part in parts):
        return None
    return np.concatenate(
        [np.zeros(part.outputs, np.float32) if part.bias is None else part.bias for part in parts]
    )
