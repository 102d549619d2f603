"""NVIDIA's cuBLAS, if its wheel is installed.

It is called through ctypes, since CuPy's wrapper cannot be given a workspace, and refuses to be captured.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..driver import DeviceError
from .array import DeviceArray

WHEEL_FILES = ("cublas/lib/libcublas.so.12", "cu13/lib/libcublas.so.13")  # the first runs on any driver

# From cublas_api.h and library_types.h.
TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
AS_IT_IS, TRANSPOSED = 0, 1
COMPUTE_32F, DEFAULT_ALGORITHM = 68, -1
DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # or it may add the parts of a split sum in 16 bits
_MATRIX = (c_void_p, c_int, c_int)  # address, type and stride
SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasGetVersion_v2": (c_void_p, c_void_p),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasGemmEx": (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
}


def _find() -> Path | None:
    spec = find_spec("nvidia")
    folders = spec.submodule_search_locations or () if spec else ()
    paths = (Path(folder, name) for name in WHEEL_FILES for folder in folders)
    return next((path for path in paths if path.exists()), None)


def installed() -> bool:
    """Loads nothing, so the memory plan may ask. NYBBLE_CUBLAS=0 makes it say no."""
    return os.environ.get("NYBBLE_CUBLAS") != "0" and _find() is not None


def build() -> tuple[str, int] | None:
    """The name and size of its file, which tell versions apart without loading it."""
    path = _find() if installed() else None
    return (path.name, path.stat().st_size) if path else None


def load() -> Any:
    """With the cuBLASLt that lies beside it. A toolkit's on LD_LIBRARY_PATH would win, and may not match."""
    path = _find()
    assert path, "cuBLAS is not installed"
    try:
        ctypes.CDLL(str(path.with_name(path.name.replace("cublas", "cublasLt"))))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"{path} cannot be loaded: {error}") from error


@dataclass(frozen=True, slots=True)
class Rows:
    """Columns of a row-major array, from `first` on."""

    array: DeviceArray
    first: int = 0

    def arguments(self) -> tuple[int, int, int]:
        array = self.array
        return array.address + self.first * array.dtype.itemsize, TYPES[array.dtype.name], array.shape[1]


class Cublas:
    """`stream` is the driver's `stream_handle`. The handle lasts until the process ends."""

    def __init__(self, library: Any, stream: Callable[[], int], workspace: DeviceArray) -> None:
        self._library, self._stream, self._handle = library, stream, c_void_p()
        try:
            for name, arguments in SIGNATURES.items():
                getattr(library, name).argtypes = arguments
        except AttributeError as error:
            raise DeviceError(f"cuBLAS lacks a function: {error}") from error
        ours, version = stream(), c_int()
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasGetVersion_v2", self._handle, byref(version))
        self._call("cublasSetStream_v2", self._handle, ours)  # first, as it resets the workspace
        self._call("cublasSetWorkspace_v2", self._handle, workspace.address, workspace.nbytes)
        self._call("cublasSetMathMode", self._handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
        self.version = version.value

    def multiply(
        self, x: Rows, weights: Rows, out: Rows, inputs: int, outputs: int, *, add: bool, scale: float = 1
    ) -> None:
        """Enqueue out = scale * x @ weights.T, or out += it, summed in fp32.

        cuBLAS reads by columns, so it sees each transposed, and is asked for out.T = (weights.T).T @ x.T.
        """
        self._stream()  # which selects the card, and keeps the next launch from overlapping this work
        shapes = (TRANSPOSED, AS_IT_IS, outputs, len(x.array), inputs)
        product = (byref(c_float(scale)), *weights.arguments(), *x.arguments())  # alpha, A and B
        addend = (byref(c_float(add)), *out.arguments())  # beta and C
        self._call("cublasGemmEx", self._handle, *shapes, *product, *addend, COMPUTE_32F, DEFAULT_ALGORITHM)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DeviceError(f"{name} failed with status {status}; NYBBLE_CUBLAS=0 does without cuBLAS")
