"""Runs each stage in a process group of its own, so that a fault in one check cannot affect another.

This process never touches the device. When a worker crashes, hangs or leaves the device unusable, its
current check fails, and a new worker resumes the stage at the next one.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired

from .results import CheckList, Outcome, Results

EXIT_SECONDS = 2  # for a worker to exit after a signal


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    module: str
    seconds: float  # for the whole stage
    check_seconds: float  # for one check, so that a hang leaves time for the others


def run_stages(stages: Sequence[Stage], device: str, results: Results) -> None:
    """A stage inherits the time that those before it left unspent, so the sum is still the limit."""
    deadline = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="nybble-gpu-check-", ignore_cleanup_errors=True) as scratch:
        for stage in stages:
            deadline += stage.seconds
            _run_stage(stage, deadline, [device, str(results.folder), scratch], results)


def _run_stage(stage: Stage, deadline: float, target: list[str], results: Results) -> None:
    names: list[str] | None = None
    done, reason = 0, "the stage ran out of time"
    while names is None or (done < len(names) and time.monotonic() < deadline):
        with closing(_Worker([stage.module, str(done), *target], results.log)) as worker:
            started = time.monotonic()
            listed = worker.receive(deadline - started)
            if isinstance(listed, Outcome):
                results.add(stage.name, "start", listed, time.monotonic() - started)
                reason = "the stage could not start again"
                break
            names = listed.checks
            results.describe(listed.machine)
            for name in names[done:]:
                started = time.monotonic()
                outcome = worker.receive(min(stage.check_seconds, deadline - started))
                assert isinstance(outcome, Outcome)
                results.add(stage.name, name, outcome, time.monotonic() - started)
                done += 1
                if outcome.last:
                    break
    for name in (names or [])[done:]:
        results.add(stage.name, name, Outcome("fail", f"not run: {reason}"), 0)


class _Worker:
    def __init__(self, arguments: list[str], log: Path) -> None:
        self._log, (self._pipe, far_end) = log, Pipe(duplex=False)
        fd = far_end.fileno()
        command = [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", str(fd), *arguments]
        with far_end, log.open("ab") as out:
            self._process = Popen(
                command, stdin=DEVNULL, stdout=out, stderr=out, pass_fds=[fd], start_new_session=True
            )

    def receive(self, seconds: float) -> CheckList | Outcome:
        """The next message. A timeout or an exit is returned as a failure."""
        if not self._pipe.poll(max(seconds, 0)):
            self._process.terminate()
            self._wait()
            return Outcome("fail", f"no result in {seconds:.0f} s; {self._log} says where it was", last=True)
        try:
            message: CheckList | Outcome = self._pipe.recv()
        except (EOFError, OSError):
            status = self._wait() or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Outcome("fail", f"the process died ({cause}); see {self._log}", last=True)
        return message

    def close(self) -> None:
        """End the worker and whatever it started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()
        self._pipe.close()

    def _wait(self) -> int | None:
        """With a timeout: a process that is stuck in the driver cannot even be killed."""
        with suppress(TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        return self._process.returncode
