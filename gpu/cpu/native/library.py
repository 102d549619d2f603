"""The compiled kernels, their threads, and programs of calls to them. Mirrored in core/library.cpp."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Field = NDArray[Any] | int | float | None  # a pointer, an int64, a double, or a null pointer


class KernelLibrary:
    def __init__(self, path: Path, isa: str) -> None:
        self.path, self.isa, self.code = path, isa, ctypes.CDLL(str(path))
        self.code.nybble_start.restype = ctypes.c_void_p
        self.code.nybble_run.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
        self.lanes = self._constant("lanes")
        self._header, self.address = cache(self._find), cache(self._address)

    def encode(self, operation: str, *fields: Field) -> bytes:
        """A call, given the fields of the operation's struct. It holds no reference to the arrays."""
        entry, words = self._header(operation)
        if len(fields) != words:
            raise TypeError(f"{operation} has {words} fields, and was given {len(fields)}")
        kinds = "".join(["d" if isinstance(field, float) else "q" for field in fields])
        values = [field.ctypes.data if isinstance(field, np.ndarray) else field or 0 for field in fields]
        return struct.pack(f"qq{kinds}", entry, words, *values)

    def _address(self, name: str) -> int | None:
        return ctypes.cast(self.code[f"nybble_{name}"], ctypes.c_void_p).value

    def _find(self, operation: str) -> tuple[int | None, int]:
        return self._address(operation), self._constant(f"{operation}_words")

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self.code, f"nybble_{name}").value


class Threads:
    """They end when this is collected."""

    def __init__(self, library: KernelLibrary, wanted: int) -> None:
        self._code, self._handle = library.code, ctypes.c_void_p(library.code.nybble_start(wanted))
        self.count: int = library.code.nybble_threads(self._handle)
        weakref.finalize(self, library.code.nybble_stop, self._handle).atexit = False  # one may be at work

    def run(self, calls: bytes) -> None:
        self._code.nybble_run(self._handle, calls, len(calls) // 8)


class RecordedCalls:
    """A captured step. Calls that follow each other run as one, with no return to Python between them."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._calls = threads, bytearray()
        self._parts: list[Callable[[], None]] = []

    def add(self, work: bytes | Callable[[], None]) -> None:
        if isinstance(work, bytes):
            self._calls += work
        else:
            self._join_calls()
            self._parts.append(work)

    def replay(self) -> None:
        self._join_calls()
        for part in self._parts:
            part()

    def _join_calls(self) -> None:
        if self._calls:
            self._parts.append(partial(self._threads.run, bytes(self._calls)))
            self._calls.clear()
