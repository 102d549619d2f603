"""The `cpu` back end: vector kernels where they can be had, and otherwise NumPy."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from ..backend import AllGather, Backend, DeviceInfo
from ..collective import Collective
from ..counting import UNLIMITED, CountingCpuDevice
from ..cxx import CompileError
from ..device import Capacity, KernelNeeds
from ..driver import DeviceError
from ..host import host_bytes, host_threads
from ..selfcheck.kernels import ModelUses, check_kernels, vector_cases
from ..trace import Tracer
from .collective import SocketCollective
from .device import CpuDevice
from .native.build import find_or_build, runnable_isas
from .native.device import NativeDevice
from .native.library import KernelLibrary

log = logging.getLogger(__name__)

# Our own processes live in the memory that is planned. The front process is mostly its tokenizer.
RANK_PROCESS_BYTES, FRONT_PROCESS_BYTES = 160 << 20, 256 << 20
MAX_CAUSE_CHARACTERS = 300


@dataclass(frozen=True)
class CpuInfo(DeviceInfo):
    native: bool  # whether it has the vector kernels, and so keeps the weights packed
    process_bytes: int

    def dtype(self, asked: str, needs_range: bool) -> np.dtype[Any]:
        """bfloat16 is asked for because of its range, which float32 also has."""
        return np.dtype(np.float16 if asked in ("auto", "float16") else np.float32)

    def counting_device(self, dtype: np.dtype[Any], capacity: Capacity) -> CountingCpuDevice:
        return CountingCpuDevice(capacity, dtype if self.native else None)

    def overhead(self, capacity: Capacity, ranks: int, graph_launches: int) -> int:
        return self.process_bytes


class CpuBackend(Backend):
    _device: CpuDevice

    def __init__(self, numpy: bool = False, threads: int | None = None) -> None:
        """`threads` is for all the ranks together."""
        self._numpy, self._threads, self._ranks = numpy, threads, 1

    @cached_property
    def library(self) -> KernelLibrary | None:
        """None stands for NumPy."""
        if self._numpy:
            return None
        for isa in runnable_isas():  # an old compiler may lack the newest
            try:
                return KernelLibrary(find_or_build(isa), isa.name)
            except (CompileError, DeviceError, OSError) as error:
                cause = " ".join(str(error).split())[:MAX_CAUSE_CHARACTERS].rstrip(".")
        log.warning(
            "Using NumPy, which is several times slower and expands the weights to float32: %s. "
            "The vector kernels need g++ or clang++, and a cache that they can be loaded from",
            cause,
        )
        return None

    def connect(self, rank: int, size: int, all_gather: AllGather, host: str) -> Collective:
        """Its calls are enqueued among the device's operations, and so are captured with them."""
        self._ranks = size
        if not all(all_gather(self.library is not None)):  # the ranks must all start the same way
            self.library = None
        sockets = SocketCollective(rank, size, all_gather, host)
        return cast(Collective, Tracer(sockets, lambda call: self._device.enqueue(call.enqueue)))

    def describe(self, ranks: int = 1, sharers: int = 1, capped: bool = False) -> CpuInfo:
        """The system may reclaim what others hold now. A cap stands for a card, which holds no Python."""
        processes = 0 if capped else RANK_PROCESS_BYTES + FRONT_PROCESS_BYTES // ranks
        return CpuInfo("the CPU", host_bytes() // ranks, self.library is not None, processes)

    def open_device(
        self, needs: KernelNeeds, workspace_bytes: int = UNLIMITED, second: bool = False
    ) -> CpuDevice:
        allowed, capacity = self._threads or host_threads(), needs.capacity
        threads = max(allowed // self._ranks, 1)
        if self._threads or allowed < (os.cpu_count() or 1):
            _limit_blas(threads)
        if self.library:
            first = cast(NativeDevice, self._device) if second else None
            self._device = NativeDevice(self.library, threads, capacity, needs.dtype, first)
        else:
            self._device = CpuDevice(capacity)
        return self._device

    def self_check(self, model: ModelUses) -> bool:
        return check_kernels(self._device, partial(vector_cases, self._device, model))

    def calibration_device(self, capacity: Capacity, needs_range: bool) -> CpuDevice:
        return CpuDevice(capacity)


def _limit_blas(threads: int) -> None:
    """NumPy's BLAS starts a thread for each core, and knows of no quota."""
    from threadpoolctl import ThreadpoolController

    for blas in ThreadpoolController().select(user_api="blas").lib_controllers:
        blas.set_num_threads(min(threads, blas.num_threads))
