"""Asks each rank for a sign of life, on a socket that a thread of its answers."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class RankHeartbeat:
    def __init__(self, connection: Connection[Any, Any], activity: Callable[[], object]) -> None:
        """`activity` changes while the process works, as in a long C call that keeps it from answering."""
        self._connection, self._activity = connection, activity
        self._owed = 0  # answers
        self._calls_begun = 0
        self._last_sign = time.monotonic()
        self._last_activity: object = None

    def ask(self) -> None:
        self._owed += 1
        with suppress(OSError):
            self._connection.send(None)

    def answer(self, deadline: float) -> int | None:
        """The calls that the rank had begun when it was last asked, or None if it has not said in time."""
        with suppress(EOFError, OSError):
            while self._owed and self._connection.poll(max(deadline - time.monotonic(), 0)):
                self._calls_begun = self._connection.recv()
                self._owed -= 1
        return None if self._owed else self._calls_begun

    def silent_seconds(self) -> float:
        """It never waits, and is meant to be called every second or so."""
        if self.answer(0) is not None:
            self.ask()
            self._last_sign = time.monotonic()
        elif (activity := self._activity()) != self._last_activity:
            self._last_activity, self._last_sign = activity, time.monotonic()
        return time.monotonic() - self._last_sign
