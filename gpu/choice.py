"""From `--device` to a driver."""

from __future__ import annotations

import logging

from .cuda.detect import why_no_gpu
from .cuda.driver import CudaDriver
from .driver import Driver
from .emulator.driver import EmulatedDriver

log = logging.getLogger(__name__)


def open_driver(name: str) -> Driver | None:
    """None stands for the CPU. A card that is present but unusable is an error, even for `auto`."""
    if name == "auto" and (reason := why_no_gpu()):
        log.info("Using the CPU: %s", reason)
        return None
    if name == "cpu":
        return None
    return EmulatedDriver() if name == "emulator" else CudaDriver()
