"""A stage's process: `python -m nybble.tools.gpu_check.worker PIPE MODULE FIRST_CHECK DEVICE OUT SCRATCH`."""

from __future__ import annotations

import faulthandler
import importlib
import logging
import platform
import signal
import sys
import traceback
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from ... import NybbleError, __version__
from ...gpu.choice import open_backend
from ...gpu.cuda import nvrtc
from ...gpu.cuda.backend import KernelBackend
from ...gpu.driver import Card
from ...server.engine.ipc.messages import DeviceName
from .check import Check, CheckFailed, CheckSkipped, Target
from .results import CheckList, Outcome


def main() -> None:
    pipe, module, first, device, out, scratch = sys.argv[1:]
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # so that the log says where a hung check was
    supervisor = Connection(int(pipe), readable=False)
    try:
        driver = cast(KernelBackend, open_backend(device)).driver
        target = Target(cast(DeviceName, device), driver, Path(out), Path(scratch))
        checks: list[Check] = list(importlib.import_module(module).checks(target))
        supervisor.send(CheckList(_machine(driver.card), [check.name for check in checks]))
    except Exception as error:
        supervisor.send(_fault(error))
        return
    for check in checks[int(first) :]:
        supervisor.send(outcome := run_check(check))
        if outcome.last:
            return


def run_check(check: Check) -> Outcome:
    """A warning fails the check. The server logs one when it falls back to a slower path."""
    warnings, logger = BufferingHandler(capacity=sys.maxsize), logging.getLogger("nybble")
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        outcome = Outcome("pass", check.run())
    except CheckSkipped as reason:
        outcome = Outcome("skip", str(reason))
    except CheckFailed as finding:
        outcome = Outcome("fail", str(finding))
    except Exception as error:
        outcome = _fault(error)
    finally:
        logger.removeHandler(warnings)
    if warnings.buffer:
        lines = [*(record.getMessage() for record in warnings.buffer), outcome.detail]
        return Outcome("fail", "\n".join(lines), outcome.last)
    return outcome


def _fault(error: Exception) -> Outcome:
    """After some errors CUDA fails every later call, and only a new process can use the GPU again."""
    traceback.print_exception(error)
    detail = str(error) if isinstance(error, NybbleError) else f"{type(error).__name__}: {error}"
    return Outcome("fail", detail, last=True)


def _machine(card: Card) -> dict[str, str]:
    return {
        "card": f"{card.name} (sm_{card.arch}, {card.sms} SMs)",
        "driver": card.driver_version,
        "NVRTC": ".".join(map(str, nvrtc.version())),
        "CuPy": getattr(sys.modules.get("cupy"), "__version__", "not loaded"),
        "Python": platform.python_version(),
        "nybble": __version__,
    }


if __name__ == "__main__":
    main()
