"""The `emulator` back end. It has no arena, which would hide each allocation's bounds from its checks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import AllGather
from ..collective import Collective
from ..cpu.collective import SocketCollective
from ..cuda.array import DeviceArray
from ..cuda.backend import KernelBackend
from .driver import EmulatedDriver


class EmulatorBackend(KernelBackend):
    keeps_time = False
    driver: EmulatedDriver

    def connect(self, rank: int, size: int, all_gather: AllGather, host: str) -> Collective:
        return EmulatedCollective(self.driver, SocketCollective(rank, size, all_gather, host))


class EmulatedCollective:
    """The CPU's collectives as work on the emulated stream, delayed and captured as NCCL's are."""

    def __init__(self, driver: EmulatedDriver, on_host: Collective) -> None:
        self._driver, self._on_host = driver, on_host

    def all_reduce(self, array: DeviceArray) -> None:
        self._in_place(array, self._on_host.all_reduce)

    def broadcast(self, array: DeviceArray) -> None:
        self._in_place(array, self._on_host.broadcast)

    def all_gather(self, own: DeviceArray, out: DeviceArray) -> None:
        def gathered(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
            whole = np.empty(out.nbytes, np.uint8)
            self._on_host.all_gather(data, whole)
            return whole

        self._driver.enqueue_on_host(own.address, own.nbytes, gathered, out.address)

    def _in_place(self, array: DeviceArray, operation: Callable[[NDArray[Any]], None]) -> None:
        def changed(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
            operation(data.view(array.dtype))
            return data

        self._driver.enqueue_on_host(array.address, array.nbytes, changed, array.address)
