"""Devices that hold nothing and count what they are asked for.

The memory plan builds the server on one of these, so the plan and the server cannot disagree.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .cpu.device import CpuDevice
from .cpu.matmul import FloatMatrix
from .cpu.native import device as native
from .cpu.native.matrix import shape_of
from .cuda.arena import Arena
from .cuda.device import KernelDevice
from .cuda.records import PackedMatrix
from .device import Array, Capacity, ReadExpert
from .driver import Card, Driver
from .formats.base import Weight, blank, joined_bias
from .formats.dense import common_format

UNLIMITED = 1 << 62


class CountingKernelDevice(KernelDevice):
    def __init__(self, card: Card, dtype: DTypeLike, capacity: Capacity) -> None:
        self._arena, self._host = Arena(0, UNLIMITED), Arena(0, UNLIMITED)
        super().__init__(cast(Driver, NoDriver(card, self._host)), dtype, capacity, self._arena)
        self.write = lambda array, values: None

    @property
    def used_bytes(self) -> int:
        return self._arena.used

    @property
    def host_bytes(self) -> int:
        return self._host.used

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> PackedMatrix:
        return self.repacker.allocate(parts, on_host=on_host, of_encoder=of_encoder)

    def load_experts(self, count: int, read: ReadExpert) -> tuple[PackedMatrix, PackedMatrix]:
        return self.repacker.allocate_stacks(count, read)


class CountingCpuDevice(CpuDevice):
    host_bytes = 0

    def __init__(self, capacity: Capacity, native_kv_dtype: np.dtype[Any] | None = None) -> None:
        """Given a type for its KV cache, it counts for a `NativeDevice`."""
        super().__init__(capacity)
        self._native = native_kv_dtype is not None
        if native_kv_dtype is not None:
            self.kv_dtype, self.attention_work = native_kv_dtype, native.attention_work(capacity)
            self.used_bytes += native.WORKSPACE_BYTES + 4 * capacity.experts

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = blank(shape, dtype)
        self.used_bytes += array.nbytes
        return array if array.ndim > 1 else np.empty(shape, dtype)  # a flat one may be viewed as another type

    zeros = empty

    def write(self, array: Array, values: NDArray[Any]) -> None:
        pass

    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> FloatMatrix:
        shape = (sum(part.outputs for part in parts), parts[0].inputs)
        self.used_bytes += self._matrix_bytes(parts, gated)
        return FloatMatrix(blank(shape, np.float32), joined_bias(parts), common_format(parts))

    def load_experts(self, count: int, read: ReadExpert) -> tuple[FloatMatrix, FloatMatrix]:
        gate, up, down = read(0)
        self.used_bytes += (count - 1) * (self._matrix_bytes([gate, up], True) + self._matrix_bytes([down]))
        return self.load_matrix([gate, up], gated=True), self.load_matrix([down])

    def _matrix_bytes(self, parts: Sequence[Weight], gated: bool = False) -> int:
        shape = shape_of(parts, gated)
        return shape.nbytes if self._native else 4 * shape.outputs * shape.inputs


class NoDriver:
    """As much of a `Driver` as it takes to set a device up."""

    def __init__(self, card: Card, host: Arena) -> None:
        self.card, self.allocate_mapped = card, host.allocate

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        return np.zeros(nbytes, np.uint8)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        pass
