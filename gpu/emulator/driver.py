"""The emulated card. It is stricter than a real one, so that what passes here has no luck in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ... import __version__
from ..cuda import nvrtc
from ..driver import SHARED_BYTES, Binary, Card, DeviceError, Event, Graph, KernelFunction
from .counters import Counters
from .fault import EmulatorFault
from .function import EmulatedFunction
from .machine import Machine
from .programs import ProgramLoader
from .ptx import WGMMA_TARGET
from .stream import EmulatedStream

__all__ = ["EmulatedDriver", "EmulatorFault"]

POISON = 0xFF


class EmulatedDriver:
    """Implements `Driver`. With `reverse`, warps run last to first, and blocks in a scattered order."""

    def __init__(
        self, *, arch: int = 90, sms: int = 4, memory_bytes: int = 16 << 30, reverse: bool = False
    ) -> None:
        if arch not in SHARED_BYTES:
            raise DeviceError(f"the emulator has no sm_{arch}; choose from {sorted(SHARED_BYTES)}")
        self.card = Card(f"Emulated sm_{arch}", arch, sms, SHARED_BYTES[arch], f"emulator {__version__}")
        if arch == 70 and 70 not in nvrtc.architectures():  # CUDA 13 can still write a V100's instructions
            self.card = replace(self.card, real_arch=75)
        self._free_bytes = self.min_free_bytes = memory_bytes
        self._reverse = reverse
        self._machine = Machine()
        self._programs = ProgramLoader(self._machine)
        self._stream = EmulatedStream()
        self._allocations: dict[int, int] = {}  # address: size
        self._pinned: dict[int, NDArray[np.uint8]] = {}  # by host address
        self.counters = Counters()

    def free_bytes(self) -> int:
        return self._free_bytes

    def allocate(self, nbytes: int) -> int:
        self._stream.forbid_in_capture("allocation")
        if not 0 <= nbytes <= self._free_bytes:
            raise DeviceError(f"out of device memory: {nbytes} bytes wanted, {self._free_bytes} free")
        address = self._machine.allocate(nbytes)
        self._allocations[address] = nbytes
        self._free_bytes -= nbytes
        self.min_free_bytes = min(self.min_free_bytes, self._free_bytes)
        return address

    def release(self, address: int) -> None:
        self._stream.forbid_in_capture("releasing memory")
        if address not in self._allocations:
            raise EmulatorFault(f"release of {address:#x}, which is not a live allocation")
        self._stream.record().wait()
        self._machine.release(address)
        self._free_bytes += self._allocations.pop(address)

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        self._stream.forbid_in_capture("allocation")
        pinned = np.full(nbytes, POISON, np.uint8)
        self._pinned[pinned.ctypes.data] = pinned
        return pinned

    def allocate_mapped(self, nbytes: int) -> int:
        self._stream.forbid_in_capture("allocation")
        return self._machine.allocate(nbytes)

    def enqueue_on_host(
        self, source: int, nbytes: int, change: Callable[[NDArray[np.uint8]], NDArray[np.uint8]], target: int
    ) -> None:
        """Stands for a library's kernel: in its turn, store at `target` what `change` returns."""

        def work() -> None:
            data = np.empty(nbytes, np.uint8)
            self._machine.copy_to_host(data, source)
            self._machine.copy_to_device(target, change(data))

        self._stream.enqueue(work)

    def copy_to_device(self, address: int, pinned: NDArray[np.uint8]) -> None:
        self._check_copy(pinned)
        self._stream.enqueue(partial(self._machine.copy_to_device, address, pinned))

    def copy_to_host(self, pinned: NDArray[np.uint8], address: int) -> None:
        self._check_copy(pinned)
        self._stream.enqueue(partial(self._machine.copy_to_host, pinned, address))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes < 0 or not 0 <= byte <= 0xFF:
            raise EmulatorFault(f"cannot fill {nbytes} bytes with the byte {byte}")
        self._stream.enqueue(partial(self._machine.fill, address, byte, nbytes))

    def load(self, binary: Binary, entry: str) -> KernelFunction:
        self._stream.forbid_in_capture("loading a kernel")
        program = self._programs.load(binary.ptx, entry)
        if program.kernel.target == WGMMA_TARGET and not self.card.has_wgmma:
            raise EmulatorFault(f"{entry}: code for {WGMMA_TARGET} cannot run on sm_{self.card.arch}")
        self.counters.watch(program)
        return EmulatedFunction(program, self.card, self._machine, self._stream, self._reverse, binary.waits)

    def record(self) -> Event:
        return self._stream.record()

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        return self._stream.capture(enqueue)

    def _check_copy(self, host: NDArray[np.uint8]) -> None:
        self._stream.forbid_in_capture("a copy")
        start, newest_first = host.ctypes.data, reversed(self._pinned.items())
        is_pinned = any(0 <= start - base <= pinned.nbytes - host.nbytes for base, pinned in newest_first)
        if not (is_pinned and host.flags.c_contiguous):
            raise EmulatorFault("a copy needs a contiguous slice of this driver's pinned memory")
