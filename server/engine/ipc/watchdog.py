"""Tells a child process that has hung from one that is busy.

A thread of the child sends heartbeats on a socket. Each carries a measure of progress, and how long that may
stay the same. The parent judges, since a process that is frozen, or stuck while it holds the GIL, cannot.
"""

from __future__ import annotations

import math
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from ...limits import SILENCE_SECONDS

BEAT_SECONDS = 0.25
BEAT = struct.Struct("<?dd")


class Beat(NamedTuple):
    loading: bool
    progress: float
    timeout: float  # seconds within which `progress` must change


class Heartbeat:
    """The child's side. Its thread also ends the process when the parent closes the socket."""

    def __init__(self, parent: socket.socket, is_idle: Callable[[], bool] = lambda: False) -> None:
        """While `is_idle`, the child waits for its parent, which counts as progress."""
        self._parent, self._is_idle = parent, is_idle
        self.track(lambda: 0, loading=True)
        threading.Thread(target=self._run, daemon=True).start()

    def track(
        self, progress: Callable[[], float], timeout: float = math.inf, *, loading: bool = False
    ) -> None:
        """From now on, the child has hung if `progress` stays the same for `timeout` seconds."""
        self._tracked = loading, progress, timeout

    def _run(self) -> NoReturn:
        closed = select.poll()
        closed.register(self._parent, select.POLLIN)  # the parent never writes
        with suppress(OSError):
            while not closed.poll(BEAT_SECONDS * 1000):
                loading, progress, timeout = self._tracked
                now = time.monotonic() if self._is_idle() else progress()
                self._parent.sendall(BEAT.pack(loading, now, timeout))
        os._exit(0)  # even during loading, in a stuck step, or inside NCCL


class Watchdog:
    """The parent's side. Time is counted in its own ticks, so a pause of the whole machine is not a hang."""

    def __init__(self, child: socket.socket, activity: Callable[[], object]) -> None:
        """`activity` changes while the child computes. A long C call can hold the GIL, and so the beats."""
        self.silent_seconds = self._stalled_seconds = 0.0
        self._child, self._activity = child, activity
        self._received = b""  # the start of a beat
        self._last_beat: Beat | None = None
        self._last_activity: object = None

    def tick(self) -> str | None:
        """Call it every BEAT_SECONDS. If the child has hung, it says how, in words to follow its name."""
        beat = self.read()
        self.silent_seconds = 0.0 if beat or self._is_active() else self.silent_seconds + BEAT_SECONDS
        self._stalled_seconds += BEAT_SECONDS
        if beat and beat != self._last_beat:
            self._last_beat, self._stalled_seconds = beat, 0.0
        if self.silent_seconds >= SILENCE_SECONDS:
            return f"gave no sign of life for {SILENCE_SECONDS:g} s"
        last = self._last_beat
        if not last or self._stalled_seconds <= last.timeout + BEAT_SECONDS:  # a tick can miss a beat
            return None
        if last.loading:
            return f"did no work for {last.timeout:g} s during start-up; a disk or the driver may have hung"
        return f"did not finish a step within {last.timeout:g} s (see --step-timeout)"

    def read(self) -> Beat | None:
        """The latest beat since the last call, if any has come. It does not wait."""
        data = self._received
        with suppress(OSError):
            while more := self._child.recv(1 << 16, socket.MSG_DONTWAIT):
                data += more
        end = len(data) - len(data) % BEAT.size
        self._received = data[end:]
        return Beat(*BEAT.unpack_from(data, end - BEAT.size)) if end else None

    def close(self) -> None:
        """The child then exits."""
        self._child.close()

    def _is_active(self) -> bool:
        before, self._last_activity = self._last_activity, self._activity()
        return before is not None and before != self._last_activity
