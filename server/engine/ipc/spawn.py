"""Starts and ends child processes: the engine under the front process, and the ranks under the engine.

A child talks to its parent on sockets that it inherits. watchdog.py tells when it has hung.
"""

from __future__ import annotations

import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ...orphans import die_with_parent

_STDERR = 2  # takes a child's output: NCCL and Ray log to standard output, which is for results


class ChildProcess:
    """`python -m module`, with the descriptors of `sockets` as its arguments. It takes the sockets over."""

    def __init__(
        self, module: str, sockets: Sequence[socket.socket], environment: Mapping[str, str] | None = None
    ) -> None:
        with ExitStack() as closing:
            descriptors = [closing.enter_context(each).fileno() for each in sockets]
            self._process = subprocess.Popen(
                # -P keeps the working directory, and any models.py in it, off the module path.
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,  # the terminal's Ctrl-C is for the front process alone
            )
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.poll()

    def wait(self, seconds: float | None = None) -> int | None:
        """Its status, or None if it still runs after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.returncode

    def activity(self) -> object:
        """A value that differs from call to call while Linux sees the process compute, or wait for a disk."""
        try:
            state, *fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return None
        return object() if state in (b"R", b"D") else fields[6:12]  # page faults and CPU time


def attach_to_parent() -> list[socket.socket]:
    """The child's first call. It returns the sockets, and ties the child's life to the parent's thread."""
    die_with_parent()
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    for each in sockets:
        each.set_inheritable(False)  # a compiler that outlives the child must not hide its exit
    return sockets


def describe_exit(status: int) -> str:
    """Words to follow the name of a process."""
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: f"{each.name} (signal {each.value})" for each in signal.Signals}
    hint = ": the machine may have run out of memory" if -status == signal.SIGKILL else ""
    return f"was ended by {names.get(-status, f'signal {-status}')}{hint}"  # real-time signals have no name
