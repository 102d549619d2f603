"""What a stage is made of. A stage is a module with a function `checks(target)` that lists its checks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ... import NybbleError
from ...gpu.driver import Driver
from ...server.engine.ipc.messages import DeviceName

NYBBLE = (sys.executable, "-P", "-m", "nybble")  # the command, from this installation


@dataclass(frozen=True, slots=True)
class Target:
    device: DeviceName
    driver: Driver
    out: Path  # for files to keep
    scratch: Path  # for the rest

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


@dataclass(frozen=True, slots=True)
class Check:
    """It needs no earlier check to have run, since a stage may start again from any of them."""

    name: str
    run: Callable[[], str]  # returns what it found, or raises


class CheckFailed(NybbleError):
    """A wrong answer from a device that still works."""


class CheckSkipped(NybbleError):
    """The check cannot run here. The message says why, and what would let it."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)
