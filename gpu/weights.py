"""Weights on the host, as a checkpoint reader hands them to a device. The arrays may map a file."""

from __future__ import annotations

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


Weight = DenseWeight | Int4Weight
