"""From `--device` to a driver."""

from __future__ import annotations

import logging

from .cuda.detect import why_no_gpu
from .cuda.driver import CudaDriver
from .driver import DeviceError, Driver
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


def open_driver(name: str, index: int = 0, arch: int | None = None) -> Driver | None:
    """None stands for the CPU."""
    name = resolve_device(name)
    if name == "cpu":
        if arch:
            raise DeviceError(
                f"--arch sm_{arch} chooses CUDA kernels, and the CPU runs none: add --device emulator"
            )
        return None
    return EmulatedDriver(arch=arch or 90) if name == "emulator" else CudaDriver(index, arch)
