"""One block of device memory, handed out as a stack.

A server takes all that it will ever use in one allocation, so nothing can be taken from it while it loads,
and nothing is lost to the driver's rounding of each buffer up to 2 MiB.
"""

from __future__ import annotations

from typing import Protocol

from ..driver import DeviceError

ALIGNMENT = 256


class Allocator(Protocol):
    """An arena, or the driver itself."""

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int) -> int: ...

    def release(self, address: int) -> None: ...


class Arena:
    def __init__(self, address: int, nbytes: int) -> None:
        self.address, self._nbytes = address, nbytes
        self.used = 0
        self.overflow: Allocator | None = None  # for lasting buffers that a later plan has added

    def free_bytes(self) -> int:
        return max(self._nbytes - self.used, 0)

    def allocate(self, nbytes: int) -> int:
        if self.used + nbytes > self._nbytes:
            if self.overflow:
                return self.overflow.allocate(nbytes)
            raise DeviceError(
                f"the memory plan is short: {nbytes} bytes wanted, {self._nbytes - self.used} left of "
                f"{self._nbytes}. Please report this with the output of `nybble plan`"
            )
        address = self.address + self.used
        self.used += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return address

    def release(self, address: int) -> None:
        """The newest allocation. It needs no wait, since its next user is behind its last on the stream."""
        self.used = address - self.address
