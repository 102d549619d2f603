"""A tensor in a file that is mapped into memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.formats.base import release_pages

DTYPES: dict[str, np.dtype[Any]] = {
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U32": np.dtype(np.uint32),
}
MAX_NAME_CHARACTERS, MAX_DIMENSIONS, MAX_BYTES = 512, 8, 1 << 48
TRANSPOSED_COLUMNS = 128  # that are copied at a time


def is_name(text: object) -> bool:
    """Whether it is short and printable, so that a message can show it as it is."""
    return isinstance(text, str) and len(text) <= MAX_NAME_CHARACTERS and text.isprintable()


def check_entry(name: str, shape: tuple[int, ...], offsets: tuple[int, ...]) -> None:
    """Raises ValueError unless NumPy could make such an array. `offsets` may include strides."""
    if not is_name(name):
        raise ValueError(f"a tensor has the name {name[:100]!a}")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"{name} has {len(shape)} dimensions, expected at most {MAX_DIMENSIONS}")
    if not all(0 <= n < MAX_BYTES for n in (*shape, *offsets)) or math.prod(filter(None, shape)) > MAX_BYTES:
        raise ValueError(f"{name} has a size or an offset that is negative or too large")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as safetensors spells it; only those of DTYPES can be read
    shape: tuple[int, ...]
    data: memoryview  # from its first element on. In PyTorch's files, other tensors may follow in it.
    strides: tuple[int, ...] | None = None  # in bytes; None is row after row

    @property
    def nbytes(self) -> int:
        """Of its own elements; for a type that cannot be read, of `data`."""
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize if self.dtype in DTYPES else len(self.data)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last, which others' may lie between."""
        if self.strides is None or not self.nbytes:
            return self.nbytes
        steps = zip(self.shape, self.strides, strict=True)
        return sum((size - 1) * stride for size, stride in steps) + DTYPES[self.dtype].itemsize

    @property
    def offset(self) -> int:
        """In its file."""
        own, file = (np.frombuffer(each, np.uint8) for each in (self.data, memoryview(self.data.obj)))
        return int(own.ctypes.data - file.ctypes.data)

    def array(self) -> NDArray[Any]:
        """A read-only view of the file, or a copy if the file leaves the tensor misaligned or transposed."""
        view = self._view()
        if not (view.flags.aligned and view.flags.c_contiguous):
            view = _copied(view)
            release_pages(self.data)
        return view

    def rows_at(self, index: int, rows: range) -> StoredTensor:
        """Some rows of one matrix in a stack of them, or some elements of one vector. Nothing is read."""
        outer, stride, *inner = self._view().strides
        data, strides = self.data[index * outer + rows.start * stride :], (rows.step * stride, *inner)
        return replace(self, shape=(len(rows), *self.shape[2:]), data=data, strides=strides)

    def transposed(self) -> StoredTensor:
        """Each matrix of a stack."""
        (count, rows, columns), (outer, down, across) = self.shape, self._view().strides
        return replace(self, shape=(count, columns, rows), strides=(outer, across, down))

    def with_flat_rows(self) -> StoredTensor:
        """A stack of matrices whose rows have two axes, with those as one."""
        if not self._view().flags.c_contiguous:
            raise NybbleError(f"{self.path}: {self.name} is stored transposed: convert it to safetensors")
        return replace(self, shape=(*self.shape[:2], math.prod(self.shape[2:])), strides=None)

    def _view(self) -> NDArray[Any]:
        return np.ndarray(self.shape, DTYPES[self.dtype], self.data, strides=self.strides)


def _copied(view: NDArray[Any]) -> NDArray[Any]:
    """Each element of a transposed row has a cache line of its own, which must last until the next row."""
    if view.ndim != 2 or view.strides[0] >= view.strides[1]:
        return view.copy()
    copy = np.empty(view.shape, view.dtype)
    for first in range(0, view.shape[1], TRANSPOSED_COLUMNS):
        columns = np.s_[:, first : first + TRANSPOSED_COLUMNS]
        copy[columns] = view[columns]
    return copy
