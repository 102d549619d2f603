"""What the launchers ask of a card. cuda/driver.py provides it on a GPU, and the emulator on a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .. import NybbleError

Argument = np.uint64 | np.int32 | np.uint32 | np.float32  # exact widths: a Python number has none
Arguments = Sequence[Argument]
Grid = tuple[int, int, int]

# The most shared memory that one block may opt in to, for each architecture that we build for.
SHARED_BYTES = {
    70: 96 << 10,
    75: 64 << 10,
    80: 163 << 10,
    86: 99 << 10,
    87: 163 << 10,
    88: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    100: 227 << 10,
    103: 227 << 10,
    107: 227 << 10,
    110: 227 << 10,
    120: 99 << 10,
    121: 99 << 10,
}
BLOCK_RESERVE = 1 << 10  # an SM has this much more, and each block takes this much more than it asks for
BFLOAT16_ARCH = 80  # the first with arithmetic in bfloat16, and with copies that run in the background
OVERLAP_ARCH = 90  # the first with programmatic dependent launch (PDL), which we call overlap


class DeviceError(NybbleError):
    """The device is unusable, out of memory, or faulted while it ran our work."""


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    arch: int  # compute capability: 90 is sm_90
    sms: int
    shared_bytes: int  # for one block, after opting in
    driver_version: str
    graph_launch_bytes: int = 0  # the device memory that a graph takes for each launch in it
    overlaps: bool = False  # whether the card and its driver can overlap launches, in graphs too
    real_arch: int | None = None  # if the card stands in for an older one
    integrated: bool = False  # whether its memory is the machine's own, as on a Jetson or a DGX Spark
    drives_display: bool = False  # or is shared with Windows, under WSL

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper has it, and a later card that stands in for Hopper does not."""
        return self.arch == 90 and self.real_arch is None

    def can_run(self, arch: int) -> bool:
        """Whether it can stand in for that architecture. A T4 is newer than a V100, and has less room."""
        return arch == self.arch or (arch < self.arch and SHARED_BYTES[arch] <= self.shared_bytes)

    def standing_in_for(self, arch: int) -> Card:
        """The card as it runs an older architecture's kernels, within that one's shared memory."""
        if arch == self.arch:
            return self
        if not self.can_run(arch):
            raise DeviceError(
                f"--arch is sm_{arch}, and {self.name}, which is sm_{self.arch} with "
                f"{self.shared_bytes >> 10} KiB of shared memory, cannot run its kernels: leave --arch out"
            )
        return replace(
            self,
            name=f"{self.name} as sm_{arch}",
            arch=arch,
            shared_bytes=SHARED_BYTES[arch],
            overlaps=self.overlaps and arch >= OVERLAP_ARCH,
            real_arch=self.arch,
        )


@dataclass(frozen=True, slots=True)
class Binary:
    """One compiled source file. A GPU runs the cubin, and the emulator the PTX that it was assembled from."""

    digest: str  # of the cubin
    cubin: Path
    ptx: str
    report: str  # the assembler's report of registers, spills and static shared memory

    @property
    def waits(self) -> bool:
        """Whether it calls wait_for_inputs() of ptx.cuh, and so may be launched with `overlap`."""
        return "griddepcontrol.wait" in self.ptx


class KernelFunction(Protocol):
    def launch(
        self, grid: Grid, threads: int, shared_bytes: int, arguments: Arguments, overlap: bool = False
    ) -> None:
        """Enqueue the kernel, with `shared_bytes` of dynamic shared memory for each block.

        With `overlap` it may start before the last such launch has ended, so it must wait for that itself.
        """


class Event(Protocol):
    def wait(self) -> None:
        """Return once all the work enqueued before this event has finished."""

    def seconds_since(self, earlier: Event) -> float:
        """Device time between two finished events."""


class Graph(Protocol):
    def replay(self) -> None:
        """Enqueue the captured work, with the arguments that it had at capture."""


class Driver(Protocol):
    """One card and one stream. Work runs in the order enqueued, at some time before a later event ends."""

    card: Card

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int) -> int:
        """The address of uninitialised device memory, aligned to 256 bytes."""

    def release(self, address: int) -> None:
        """Wait for enqueued work, then free an allocation."""

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that copies can use. It lives as long as the driver."""

    def allocate_mapped(self, nbytes: int) -> int:
        """The address of host memory that kernels can use, over the bus. It lives as long as the driver."""

    def copy_to_device(self, address: int, pinned: NDArray[np.uint8]) -> None:
        """Enqueue a copy from a slice of pinned memory, which must not change until the copy has run."""

    def copy_to_host(self, pinned: NDArray[np.uint8], address: int) -> None:
        """Enqueue a copy into a slice of pinned memory, which is stale until the copy has run."""

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        """Enqueue a memset."""

    def load(self, binary: Binary, entry: str) -> KernelFunction:
        """Load an `extern "C"` kernel, opted in to all the dynamic shared memory that the card allows it."""

    def record(self) -> Event: ...

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Record, without running them, the launches and fills of `enqueue`, which may do nothing else."""
