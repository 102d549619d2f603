"""Runs each stage in a process group of its own, so that no fault in a check can take another with it.

This process never touches the device. When a worker crashes, hangs or spoils the device, the check that it
was on fails, and a new worker takes up the stage at the next one.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from .messages import CheckList, Outcome
from .results import Results

EXIT_SECONDS = 2  # for a worker to go, once it is told to


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    module: str
    seconds: float  # for all of it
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
        with closing(_Worker([stage.module, str(done), *target], results)) as worker:
            started = time.monotonic()
            plan = worker.receive(deadline - started)
            if isinstance(plan, Outcome):
                results.add(stage.name, "start", plan, time.monotonic() - started)
                reason = "the stage could not start again"
                break
            names = plan.checks
            results.describe(plan.machine)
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
    def __init__(self, arguments: list[str], results: Results) -> None:
        self._log = results.log
        self._unread = b""
        self._pipe, far_end = os.pipe()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", str(far_end), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[far_end],
                start_new_session=True,
            )
        os.close(far_end)

    def receive(self, seconds: float) -> CheckList | Outcome:
        """The next message. Silence or an exit comes back as a failure."""
        while b"\n" not in self._unread:
            if not select.select([self._pipe], [], [], max(seconds, 0))[0]:
                self._process.terminate()
                self._wait()
                return Outcome(
                    "fail", f"no result in {seconds:.0f} s; {self._log} says where it was", last=True
                )
            if not (more := os.read(self._pipe, 1 << 16)):
                status = self._wait() or 0
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                return Outcome("fail", f"the process died ({cause}); see {self._log}", last=True)
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        message: CheckList | Outcome = msgspec.json.decode(line, type=CheckList | Outcome)
        return message

    def close(self) -> None:
        """End the worker and whatever it started."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()
        os.close(self._pipe)

    def _wait(self) -> int | None:
        """Not for ever: a process that is stuck in the driver cannot even be killed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        return self._process.returncode
