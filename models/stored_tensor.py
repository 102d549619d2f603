"""A tensor in a file that is mapped into memory."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DTYPES: dict[str, np.dtype[Any]] = {
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "I8": np.dtype(np.int8),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U32": np.dtype(np.uint32),
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as safetensors spells it; only those of DTYPES can be read
    shape: tuple[int, ...]
    data: memoryview
    strides: tuple[int, ...] | None = None  # in bytes; None is row after row

    def array(self) -> NDArray[Any]:
        """A read-only view of the file, or a copy if the file leaves the tensor misaligned or transposed."""
        view = np.ndarray(self.shape, DTYPES[self.dtype], self.data, strides=self.strides)
        return view if view.flags.aligned and view.flags.c_contiguous else view.copy()
