"""From `--device` to a back end."""

from __future__ import annotations

import logging

from .backend import GPU, HOST, Backend, Profile
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .cuda.detect import why_no_gpu
from .cuda.driver import CudaDriver
from .driver import DeviceError
from .emulator.backend import EmulatorBackend
from .emulator.driver import EmulatedDriver

log = logging.getLogger(__name__)


def resolve_device(name: str) -> str:
    """A card that is present but unusable is still chosen, so that the error can say how to fix it."""
    if name != "auto":
        return name
    if reason := why_no_gpu():
        log.info("Using the CPU: %s", reason)
        return "cpu"
    return "cuda"


def profile_of(name: str) -> Profile:
    """For a process that starts ranks on that device, and opens none itself."""
    return GPU if name == "cuda" else HOST


def open_backend(
    name: str, index: int = 0, arch: int | None = None, dtype: str = "auto", threads: int | None = None
) -> Backend:
    name = resolve_device(name)
    if name == "cuda":
        return CudaBackend(CudaDriver(index, arch))
    if name == "emulator":
        return EmulatorBackend(EmulatedDriver(arch=arch or 90))
    if arch:
        raise DeviceError(
            f"--arch sm_{arch} chooses CUDA kernels, and the CPU runs none: add --device emulator"
        )
    return CpuBackend(dtype == "float32", threads)
