"""Opens the `cpu` device: with vector kernels where they can be had, and otherwise in NumPy."""

from __future__ import annotations

import logging
import os

from ....gpu.cpu.device import CpuDevice
from ....gpu.cpu.invariant import InvariantCpuDevice
from ....gpu.cpu.native.build import find_or_build, runnable_isas
from ....gpu.cpu.native.device import NativeDevice
from ....gpu.cpu.native.library import KernelLibrary
from ....gpu.cxx import CompileError
from ....gpu.device import Capacity
from ....gpu.driver import DeviceError
from ..ipc.messages import DtypeName, EngineOptions
from .plan.device_info import host_threads
from .plan.planner import cpu_kv_type

log = logging.getLogger(__name__)

MAX_CAUSE_CHARACTERS = 300


def open_cpu_kernels(dtype: DtypeName) -> KernelLibrary | None:
    """None stands for NumPy."""
    if dtype == "float32":
        return None
    causes = []
    for isa in runnable_isas():  # an old compiler may lack the newest
        try:
            return KernelLibrary(find_or_build(isa), isa.name)
        except (CompileError, DeviceError, OSError) as error:
            causes.append(" ".join(str(error).split())[:MAX_CAUSE_CHARACTERS].rstrip("."))
    log.warning(
        "Using NumPy, which is several times slower and expands the weights to float32: %s. "
        "The vector kernels need g++ or clang++, and a cache that they can be loaded from",
        causes[-1],
    )
    return None


def open_cpu(library: KernelLibrary | None, capacity: Capacity, options: EngineOptions) -> CpuDevice:
    allowed = options.threads or host_threads()
    threads = max(allowed // options.tp, 1)
    if options.threads or allowed < (os.cpu_count() or 1):
        _limit_blas(threads)
    if library:
        return NativeDevice(library, threads, capacity, cpu_kv_type(options.dtype))
    return InvariantCpuDevice(capacity) if capacity.batch_invariant else CpuDevice(capacity)


def _limit_blas(threads: int) -> None:
    """NumPy's BLAS starts a thread for each core, and knows of no quota."""
    from threadpoolctl import ThreadpoolController

    for blas in ThreadpoolController().select(user_api="blas").lib_controllers:
        blas.set_num_threads(min(threads, blas.num_threads))
