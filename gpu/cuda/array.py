"""A contiguous array in device memory. It is only a description: the device owns the memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, slots=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice) -> DeviceArray:
        """Along the first axis, as in NumPy, but with no step."""
        rows = range(len(self))[index]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if isinstance(rows, int):
            return DeviceArray(self.address + rows * row_bytes, self.shape[1:], self.dtype)
        if rows.step != 1:
            raise ValueError("a device array cannot be sliced with a step")
        return DeviceArray(self.address + rows.start * row_bytes, (len(rows), *self.shape[1:]), self.dtype)

    def reshape(self, *shape: int) -> DeviceArray:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return DeviceArray(self.address, shape, self.dtype)

    def view(self, dtype: DTypeLike) -> DeviceArray:
        """The same bytes as a flat array of another type."""
        kind = np.dtype(dtype)
        return DeviceArray(self.address, (self.nbytes // kind.itemsize,), kind)


Array = DeviceArray  # as `Device` calls it


def expect(array: DeviceArray, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """A kernel cannot see shapes, so its launcher checks them."""
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"expected {np.dtype(dtype)} {shape}, and got {array.dtype} {array.shape}")
