"""The ranks' processes: starting them, hearing from all of them, and naming the one that died or hung."""

from __future__ import annotations

import os
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from .... import NybbleError
from ..messages import Failed

PULSE_SECONDS = 5.0  # for a live process to answer
EXIT_SECONDS = 0.3  # for a dying one to be seen, once another has reported the broken link


class RankError(NybbleError):
    """All the ranks have been ended."""


class Children:
    """They last only as long as the thread that made them."""

    def __init__(self, environments: Sequence[Mapping[str, str]], seconds: float) -> None:
        """`seconds` is how long a rank may keep us waiting in the middle of a message."""
        self.orders: list[Connection[Any, Any]] = []
        self._pulses: list[Connection[Any, Any]] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self.end = weakref.finalize(self, _kill, self.processes)
        for environment in environments:
            pairs = [socket.socketpair(), socket.socketpair()]
            descriptors = [theirs.fileno() for _, theirs in pairs]
            command = [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, descriptors)]
            self.processes.append(
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=environment,
                    start_new_session=True,  # the terminal's Ctrl-C is for the front alone
                )
            )
            for connections, (ours, theirs) in zip((self.orders, self._pulses), pairs, strict=True):
                theirs.close()
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                    ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", max(int(seconds), 1), 0))
                connections.append(Connection(ours.detach()))

    def send(self, rank: int, message: object) -> None:
        try:
            self.orders[rank].send(message)
        except OSError:
            self._fail(self._deaths() or self._hang([rank], "has stopped taking orders"))

    def gather(self, seconds: float, task: str, *, patient: bool = False) -> list[Any]:
        """One message from each. A `patient` wait has no end, so long as every process answers its pulse."""
        messages: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        while late := [rank for rank in range(len(self.orders)) if rank not in messages]:
            # Those that have answered are watched too: the rest may be waiting for one that has since died.
            ready = wait(self.orders, max(deadline - time.monotonic(), 0))
            for rank, orders in enumerate(self.orders):
                if orders in ready:
                    messages[rank] = self.receive(rank)
            if not ready:
                if not patient or len(self._progress(seconds)) < len(self.orders):
                    self._fail(self._hang(late, f"did not finish {task} within {seconds:g} s"))
                deadline = time.monotonic() + seconds
        return [messages[rank] for rank in range(len(self.orders))]

    def receive(self, rank: int) -> Any:
        try:
            message = self.orders[rank].recv()
        except (EOFError, OSError):
            self._fail(self._deaths() or self._hang([rank], "stopped in the middle of a message"))
        if isinstance(message, Failed):
            self._fail(self._deaths() or f"rank {rank}: {message.reason}")
        return message

    def _deaths(self) -> str:
        time.sleep(EXIT_SECONDS)
        ended = [(rank, process.poll()) for rank, process in enumerate(self.processes)]
        return "; ".join(f"rank {rank} {_ending(status)}" for rank, status in ended if status is not None)

    def _hang(self, late: Sequence[int], what: str) -> str:
        """One hung rank keeps the others waiting. It is the one that is silent, or else furthest behind."""
        progress = self._progress(PULSE_SECONDS)
        if silent := [rank for rank in range(len(self.orders)) if rank not in progress]:
            return f"{_named(silent)} {what}, and the process does not respond"
        least = min(progress[rank] for rank in late)
        return f"{_named([rank for rank in late if progress[rank] == least])} {what}"

    def _progress(self, seconds: float) -> dict[int, int]:
        """The calls begun by each rank that answers."""
        progress, deadline = {}, time.monotonic() + seconds
        for pulse in self._pulses:
            with suppress(OSError):
                pulse.send(None)
        for rank, pulse in enumerate(self._pulses):
            with suppress(EOFError, OSError):
                if pulse.poll(max(deadline - time.monotonic(), 0)):
                    progress[rank] = pulse.recv()
        return progress

    def _fail(self, reason: str) -> NoReturn:
        self.end()
        raise RankError(reason) from None


def _kill(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
    for process in processes:
        with suppress(subprocess.TimeoutExpired):  # the driver of a hung card may not let go
            process.wait(PULSE_SECONDS)


def _named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (the machine may have run out of memory)" if -status == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(-status).name}{hint}"
