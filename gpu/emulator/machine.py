"""The C++ core behind Python methods. Each runs at once, without the GIL, and one at a time."""

from __future__ import annotations

import ctypes
import threading
import weakref
from ctypes import byref, c_bool, c_uint64, c_void_p

import numpy as np
from numpy.typing import NDArray

from ..driver import Grid
from .abi import Launch, LaunchReport
from .build import build_core
from .fault import EmulatorFault
from .lowering import Program
from .rules import Rules


class Machine:
    def __init__(self) -> None:
        self._core = ctypes.CDLL(str(build_core()))
        self._core.create_machine.restype = c_void_p
        self._handle = c_void_p(self._core.create_machine())
        weakref.finalize(self, self._core.destroy_machine, self._handle).atexit = False
        self._lock = threading.Lock()
        self.rules = Rules(self._core)

    def allocate(self, nbytes: int) -> int:
        address = c_uint64()
        self._require("allocate", c_uint64(nbytes), byref(address))
        return address.value

    def release(self, address: int) -> None:
        self._require("release", c_uint64(address))

    def copy_to_device(self, address: int, host: NDArray[np.uint8]) -> None:
        self._require("copy_to_device", c_uint64(address), c_void_p(host.ctypes.data), c_uint64(host.nbytes))

    def copy_to_host(self, host: NDArray[np.uint8], address: int) -> None:
        self._require("copy_to_host", c_void_p(host.ctypes.data), c_uint64(address), c_uint64(host.nbytes))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._require("fill", c_uint64(address), c_uint64(byte), c_uint64(nbytes))

    def place(self, data: bytes) -> int:
        """The address of a new allocation that holds `data`."""
        address = self.allocate(len(data))
        self.copy_to_device(address, np.frombuffer(data, np.uint8))
        return address

    def launch(
        self, program: Program, grid: Grid, threads: int, shared_bytes: int, parameters: bytes, reverse: bool
    ) -> None:
        extents = np.array(program.layout.shared_extents(shared_bytes), np.uint32)
        launch = Launch(
            code=program.code.ctypes.data,
            rows=program.rows.ctypes.data,
            parameters=parameters,
            shared_variables=extents.ctypes.data,
            row_count=len(program.rows),
            parameter_bytes=len(parameters),
            shared_variable_count=len(extents),
            local_bytes=program.layout.local_bytes,
            grid=grid,
            threads=threads,
            reverse=reverse,
        )
        if report := self._call("launch", byref(launch)):
            where = f"{program.kernel.name}, block {tuple(report.block)}, thread {report.thread}"
            lines = [f"\n  at {program.kernel.quote(report.line)}"] if report.line else []
            lines += [f"\n  and {program.kernel.quote(report.other_line)}"] if report.other_line else []
            raise EmulatorFault(f"{where}: {report.what.decode()}{''.join(lines)}")

    def _call(self, name: str, *arguments: object) -> LaunchReport | None:
        """A report if the call faulted."""
        function, report = getattr(self._core, name), LaunchReport()
        function.restype = c_bool
        with self._lock:
            return None if function(self._handle, byref(report), *arguments) else report

    def _require(self, name: str, *arguments: object) -> None:
        if report := self._call(name, *arguments):
            raise EmulatorFault(f"{name}: {report.what.decode()}")
