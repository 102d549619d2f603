"""What start-up needs of a back end. cuda/, emulator/ and cpu/ each implement it, and choice.py opens one.

A `Backend` is live: it reserves memory, links the ranks and opens the `Device`. Its `DeviceInfo` is a value,
which the ranks exchange and the memory planner works from, and which can describe a card that is absent.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .collective import Collective
from .counting import UNLIMITED, CountingCpuDevice, CountingKernelDevice
from .cuda.tuner import Tuner
from .device import Capacity, Device, KernelNeeds
from .selfcheck.kernels import ModelUses

AllGather = Callable[[Any], list[Any]]  # of Python objects, over the ranks


@dataclass(frozen=True, slots=True)
class Profile:
    """The defaults that differ between a GPU and the host's CPU."""

    resource: str  # of which each rank takes one, as Ray names it
    slots: int
    step_tokens: int  # few enough that running streams keep flowing
    step_seconds: float  # a step that takes longer has hung
    pool_bytes: int  # the most for the KV pool. The host's memory is shared with all else on the machine.
    thorough: bool  # whether the checks at start-up try every size, or only the smallest
    calibration_windows: int
    calibration_tokens: int  # in one batch of windows


GPU = Profile("GPU", 256, 2048, 60.0, UNLIMITED, True, 128, 4096)
HOST = Profile("CPU", 32, 256, 600.0, 1 << 30, False, 16, 1)


@dataclass(frozen=True)
class DeviceInfo(ABC):
    name: str
    memory_bytes: int  # all that the rank may take, its overhead included

    profile: ClassVar[Profile] = HOST
    has_own_memory: ClassVar[bool] = False  # whether more ranks bring more memory
    has_arena: ClassVar[bool] = False  # whether all of a plan is allocated at once

    @property
    def can_offload(self) -> bool:
        """Whether keeping the embedding on the host would free any memory."""
        return False

    @abstractmethod
    def dtype(self, asked: str, needs_range: bool) -> np.dtype[Any]:
        """Of the KV cache, and on a card of the activations too. `asked` is --dtype."""

    @abstractmethod
    def counting_device(self, dtype: np.dtype[Any], capacity: Capacity) -> CountingDevice: ...

    def matmul_scratch(self, uses: Iterable[tuple[Any, int]]) -> int:
        """The most that loading or checking a matrix borrows, given each one's shape and rows."""
        return 0

    def overhead(self, capacity: Capacity, ranks: int, graph_launches: int) -> int:
        """The bytes that a rank takes beside its arrays."""
        return 0


CountingDevice = CountingKernelDevice | CountingCpuDevice


class Backend(ABC):
    """Start-up calls these in the order in which they are listed."""

    profile = HOST
    captures_vision = False  # whether a vision encoder can be captured in a graph
    keeps_time = True  # whether the time that its work takes says anything of a real device
    tunes_at_start = False  # if not, it only uses the winners of `nybble bench tune`

    def deadline(self, seconds: float) -> AbstractContextManager[None]:
        """Within the block, a wait for the device that lasts longer raises `DeviceError`."""
        return nullcontext()

    @abstractmethod
    def connect(self, rank: int, size: int, all_gather: AllGather, host: str) -> Collective:
        """`host` is where the other ranks can reach this one."""

    @abstractmethod
    def describe(self, ranks: int = 1, sharers: int = 1, capped: bool = False) -> DeviceInfo:
        """As it is now. `sharers` of the ranks use this one's card. If `capped`, the user gives a limit."""

    def total_bytes(self) -> int:
        """Of the device, whoever holds it."""
        return self.describe().memory_bytes

    def reserve(self, nbytes: int, overhead: int) -> bool:
        """Take the memory for a plan's arrays. False if it is refused."""
        return True

    @abstractmethod
    def open_device(
        self, needs: KernelNeeds, workspace_bytes: int = UNLIMITED, second: bool = False
    ) -> Device:
        """With its kernels loaded. `workspace_bytes` is what the plan has beside the weights still to come.

        A `second` device, for a draft model, shares the stream and the memory of the one last opened. Either
        takes the other's arrays, and a graph that one captures has the operations of both.
        """

    @abstractmethod
    def self_check(self, model: ModelUses) -> bool:
        """Of the device last opened. False if a kernel was replaced. Raises if one has no replacement."""

    def tuner(self, needs: KernelNeeds) -> Tuner | None:
        """For the device last opened, or None if it has nothing to choose."""
        return None

    def allow_growth(self) -> None:  # noqa: B027
        """Let arrays go beyond what was reserved, for a plan that has been made again."""

    def release(self) -> None:  # noqa: B027
        """Give back what was reserved."""

    # The quantizer needs these too.

    @abstractmethod
    def calibration_device(self, capacity: Capacity, needs_range: bool) -> Device:
        """One that rounds no activation to 8 bits unless the weights' format asks for it."""

    def cupy_stream(self) -> int | None:
        """The device's stream, or None if CuPy cannot work there."""
        return None

    def cupy_bytes(self, on_host: int) -> int | None:
        """What is free for CuPy once so much of the host's memory is taken, or None as above."""
        return None
