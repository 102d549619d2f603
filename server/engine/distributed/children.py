"""The ranks' processes: hearing from all of them, and naming the one that died or hung."""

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
from ...limits import SILENCE_SECONDS
from ..ipc.messages import Failed
from .heartbeat import RankHeartbeat
from .process_group import RankConfig

CHECK_SECONDS = 1.0
HEARTBEAT_SECONDS = 5.0  # for a live process to answer
EXIT_SECONDS = 0.3  # for a dying one to be seen, once another has reported the broken link


class RankError(NybbleError):
    """All the ranks have been ended."""


class RankProcess(Protocol):
    """One rank's process, wherever it runs."""

    rank_config: RankConfig
    where: str  # words to follow its name, if it may be on another machine
    sockets: Sequence[socket.socket]  # for its orders, and for its heartbeat

    def ending(self) -> str | None:
        """How it has ended, as words to follow its name, or None if it runs."""

    def activity(self) -> object:
        """A value that changes while the process works. It does not wait, and may be out of date."""

    def kill(self) -> None:
        """It does not wait."""

    def release(self) -> None:
        """Give back what it held, once all the ranks have been killed."""


class RankProcesses:
    def __init__(self, members: Sequence[RankProcess], seconds: float) -> None:
        """`seconds` is how long a rank may keep us waiting in the middle of a message."""
        self.members = members
        self.end = weakref.finalize(self, _end, members)
        self.orders = [_connection(member.sockets[0], seconds) for member in members]
        self._heartbeats = [
            RankHeartbeat(_connection(member.sockets[1], seconds), member.activity) for member in members
        ]

    def send(self, rank: int, message: object) -> None:
        try:
            self.orders[rank].send(message)
        except OSError:
            self._fail(self._deaths() or self._hang([rank], "has stopped taking orders"))

    def gather(self, seconds: float | None, task: str) -> list[Any]:
        """One message from each. With no `seconds` it waits for as long as every rank shows signs of life."""
        messages: dict[int, Any] = {}
        deadline = time.monotonic() + (seconds or math.inf)
        while late := [rank for rank in range(len(self.orders)) if rank not in messages]:
            # Those that have answered are watched too: the rest may be waiting for one that has since died.
            ready = wait(self.orders, min(max(deadline - time.monotonic(), 0), CHECK_SECONDS))
            for rank, orders in enumerate(self.orders):
                if orders in ready:
                    messages[rank] = self.receive(rank)
            if not ready:
                if time.monotonic() >= deadline:
                    self._fail(self._hang(late, f"did not finish {task} within {seconds:g} s"))
                self._check_heartbeats()
        return [messages[rank] for rank in range(len(self.orders))]

    def check(self) -> None:
        """For when no message is due. It does not wait, and fails if a rank has ended or frozen."""
        for rank, orders in enumerate(self.orders):
            if orders.poll():  # an idle rank has nothing to say but that it has ended
                self.receive(rank)
        self._check_heartbeats()

    def receive(self, rank: int) -> Any:
        try:
            message = self.orders[rank].recv()
        except (EOFError, OSError):
            self._fail(self._deaths() or self._hang([rank], "stopped in the middle of a message"))
        if isinstance(message, Failed):
            self._fail(self._deaths() or f"{self.named([rank])}: {message.reason}")
        return message

    def named(self, ranks: Sequence[int]) -> str:
        return f"rank{'s' * (len(ranks) > 1)} " + ", ".join(
            f"{rank}{self.members[rank].where}" for rank in ranks
        )

    def _deaths(self) -> str:
        time.sleep(EXIT_SECONDS)
        endings = [member.ending() for member in self.members]
        return "; ".join(f"{self.named([rank])} {ending}" for rank, ending in enumerate(endings) if ending)

    def _hang(self, late: Sequence[int], what: str) -> str:
        """One hung rank keeps the others waiting. It is the one that is silent, or else furthest behind."""
        progress = self._progress(HEARTBEAT_SECONDS)
        if silent := [rank for rank in range(len(self.orders)) if rank not in progress]:
            return f"{self.named(silent)} {what}, and the process does not respond"
        least = min(progress[rank] for rank in late)
        return f"{self.named([rank for rank in late if progress[rank] == least])} {what}"

    def _check_heartbeats(self) -> None:
        frozen = [
            rank
            for rank, heartbeat in enumerate(self._heartbeats)
            if heartbeat.silent_seconds() > SILENCE_SECONDS
        ]
        if frozen:
            self._fail(
                self._deaths() or f"{self.named(frozen)} gave no sign of life for {SILENCE_SECONDS:g} s"
            )

    def _progress(self, seconds: float) -> dict[int, int]:
        """The calls begun by each rank that answers."""
        deadline = time.monotonic() + seconds
        for heartbeat in self._heartbeats:
            heartbeat.ask()
        answers = [heartbeat.answer(deadline) for heartbeat in self._heartbeats]
        return {rank: calls for rank, calls in enumerate(answers) if calls is not None}

    def _fail(self, reason: str) -> NoReturn:
        self.end()
        raise RankError(reason) from None


def _connection(ours: socket.socket, seconds: float) -> Connection[Any, Any]:
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", max(int(seconds), 1), 0))
    return Connection(ours.detach())


def _end(members: Sequence[RankProcess]) -> None:
    for member in members:
        member.kill()
    for member in members:
        member.release()
