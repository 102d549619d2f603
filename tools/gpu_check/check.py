"""What a stage is made of. A stage is a module with a function `checks(target)` that lists its checks."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn, ParamSpec

from ... import NybbleError
from ...gpu.cuda.backend import CudaBackend, KernelBackend
from ...gpu.driver import Driver
from ...gpu.emulator.backend import EmulatorBackend
from ...server.engine.ipc.messages import DeviceName

P = ParamSpec("P")


@dataclass(frozen=True, slots=True)
class Target:
    device: DeviceName
    driver: Driver
    out: Path  # for files to keep
    scratch: Path  # for temporary files

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def new_backend(self) -> KernelBackend:
        return (CudaBackend if self.on_gpu else EmulatorBackend)(self.driver)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


class Check:
    """A call that returns its finding, or raises. A stage may resume at any check, so each stands alone."""

    def __init__(self, name: str, function: Callable[P, str], *args: P.args, **kwargs: P.kwargs) -> None:
        self.name, self.run = name, partial(function, *args, **kwargs)


class CheckFailed(NybbleError):
    """A wrong answer from a device that still works."""


class CheckSkipped(NybbleError):
    """The check cannot run here. The message says why, and what would let it."""


def skip(reason: str) -> NoReturn:
    raise CheckSkipped(reason)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckFailed(otherwise)


def require_clean_exit(status: int | None, log: str) -> None:
    """A process warns when it falls back to a slower path, and that counts as a failure."""
    require(status == 0 and "WARNING" not in log, f"exit status {status}:\n{log.strip()}")
