"""The `emulator` back end. It has no arena, which would hide each allocation's bounds from its checks."""

from __future__ import annotations

from ..backend import AllGather
from ..collective import Collective
from ..cpu.collective import SocketCollective
from ..cuda.backend import KernelBackend
from .collective import EmulatedCollective
from .driver import EmulatedDriver


class EmulatorBackend(KernelBackend):
    driver: EmulatedDriver

    def connect(self, rank: int, size: int, all_gather: AllGather, host: str) -> Collective:
        return EmulatedCollective(self.driver, SocketCollective(rank, size, all_gather, host))
