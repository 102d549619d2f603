"""From `--device` to a driver, or to the CPU's kernels."""

from __future__ import annotations

import logging

from .cpu.native.build import find_or_build, runnable_isas
from .cpu.native.library import Library
from .cuda.detect import why_no_gpu
from .cuda.driver import CudaDriver
from .cxx import CompileError
from .driver import DeviceError, Driver
from .emulator.driver import EmulatedDriver

log = logging.getLogger(__name__)


def resolve_device(name: str) -> str:
    """A card that is present but unusable is still chosen, so that its owner hears of the remedy."""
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
                f"--arch sm_{arch} chooses CUDA kernels, and the CPU runs none of them: add --device emulator"
            )
        return None
    return EmulatedDriver(arch=arch or 90) if name == "emulator" else CudaDriver(index, arch)


def open_cpu_kernels(dtype: str) -> Library | None:
    """None stands for NumPy."""
    if dtype == "float32":
        return None
    isa = runnable_isas()[0]
    try:
        return Library(find_or_build(isa), isa.name)
    except (CompileError, DeviceError, OSError) as error:
        log.warning(
            "Using NumPy, which is several times slower and expands the weights to float32: %s. "
            "The vector kernels need g++ or clang++, and a cache that they can be loaded from",
            str(error).partition("\n")[0],
        )
        return None
