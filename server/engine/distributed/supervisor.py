"""Exchanges messages with the ranks' processes, and names the one that died or hung."""

from __future__ import annotations

import math
import socket
import struct
import time
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, Protocol

from .... import NybbleError
from ..ipc.messages import Failed
from ..ipc.watchdog import BEAT_SECONDS, Watchdog
from .process_group import RankConfig

RESPONSE_SECONDS = 5.0  # for a live rank's next heartbeat, once a step has timed out
EXIT_SECONDS = 0.3  # for a dying rank to exit, once another has reported the broken link
KILL_SECONDS = 5.0  # for a killed rank to exit; the driver of a hung GPU may hold it longer


class RankError(NybbleError):
    """All the ranks have been ended."""


class RankProcess(Protocol):
    """One rank's process, on this machine or on another."""

    config: RankConfig
    where: str  # words to follow its name, if it may be on another machine
    sockets: Sequence[socket.socket]  # for messages, and for heartbeats

    def exit_reason(self) -> str | None:
        """How it has ended, in words to follow its name, or None if it runs."""

    def activity(self) -> object:
        """As `ChildProcess.activity`. It does not wait, and may be out of date."""

    def kill(self) -> None:
        """It does not wait."""

    def release(self) -> None:
        """Wait for it to exit, and free what it held. Call it once all the ranks have been killed."""


class RankSupervisor:
    """Any fault ends all the ranks, and raises a `RankError`."""

    def __init__(self, processes: Sequence[RankProcess], seconds: float) -> None:
        """`seconds` is how long a rank may stall in the middle of a message."""
        self.processes = processes
        self.end = weakref.finalize(self, _end, processes)
        self._ranks = range(len(processes))
        self._connections = [_connection(each.sockets[0], seconds) for each in processes]
        self._watchdogs = [Watchdog(each.sockets[1], each.activity) for each in processes]

    def send(self, rank: int, message: object) -> None:
        try:
            self._connections[rank].send(message)
        except OSError:
            self._fail(self._exits() or self._blame([rank], "has stopped reading its messages"))

    def broadcast(self, message: object) -> None:
        for rank in self._ranks:
            self.send(rank, message)

    def gather(self, seconds: float | None, task: str) -> list[Any]:
        """One message from each. With no `seconds` it waits for as long as every rank shows signs of life."""
        messages: dict[int, Any] = {}
        deadline = time.monotonic() + (seconds or math.inf)
        while late := [rank for rank in self._ranks if rank not in messages]:
            # Those that have answered are watched too: the rest may be waiting for one that has since died.
            ready = wait(self._connections, min(max(deadline - time.monotonic(), 0), BEAT_SECONDS))
            for rank, connection in enumerate(self._connections):
                if connection in ready:
                    messages[rank] = self._receive(rank)
            if not ready:
                if time.monotonic() >= deadline:
                    self._fail(self._blame(late, f"did not finish {task} within {seconds:g} s"))
                self._tick()
        return [messages[rank] for rank in self._ranks]

    def check(self) -> None:
        """Call it every BEAT_SECONDS while no message is due. It fails if a rank has exited or frozen."""
        for rank, connection in enumerate(self._connections):
            if connection.poll():  # an idle rank sends nothing, so it has ended
                self._receive(rank)
        self._tick()

    def name(self, ranks: Sequence[int]) -> str:
        listed = ", ".join(f"{rank}{self.processes[rank].where}" for rank in ranks)
        return f"rank{'s' * (len(ranks) > 1)} {listed}"

    def _receive(self, rank: int) -> Any:
        try:
            message = self._connections[rank].recv()
        except (EOFError, OSError):
            self._fail(self._exits() or self._blame([rank], "stopped in the middle of a message"))
        if isinstance(message, Failed):
            self._fail(self._exits() or f"{self.name([rank])}: {message.reason}")
        return message

    def _tick(self) -> None:
        hangs = {rank: hang for rank in self._ranks if (hang := self._watchdogs[rank].tick())}
        if hangs:
            self._fail(self._exits() or f"{self.name(list(hangs))} {hangs[min(hangs)]}")

    def _exits(self) -> str:
        time.sleep(EXIT_SECONDS)
        reasons = [process.exit_reason() for process in self.processes]
        return "; ".join(f"{self.name([rank])} {reason}" for rank, reason in enumerate(reasons) if reason)

    def _blame(self, late: Sequence[int], what: str) -> str:
        """One hung rank keeps the others waiting. It is the one that is silent, or else furthest behind."""
        for watchdog in self._watchdogs:
            watchdog.read()  # discards the old beats
        progress: dict[int, float] = {}
        deadline = time.monotonic() + RESPONSE_SECONDS
        while silent := [rank for rank in self._ranks if rank not in progress]:
            if time.monotonic() >= deadline:
                return f"{self.name(silent)} {what}, and the process does not respond"
            time.sleep(BEAT_SECONDS)
            progress |= {rank: beat.progress for rank in silent if (beat := self._watchdogs[rank].read())}
        least = min(progress[rank] for rank in late)
        return f"{self.name([rank for rank in late if progress[rank] == least])} {what}"

    def _fail(self, reason: str) -> NoReturn:
        self.end()
        raise RankError(reason) from None


def _connection(ours: socket.socket, seconds: float) -> Connection[Any, Any]:
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", max(int(seconds), 1), 0))
    return Connection(ours.detach())


def _end(processes: Sequence[RankProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.release()
        process.sockets[1].close()
