"""Tells an engine that has hung from one that is busy.

A thread of the engine writes beats to a pipe. Each says how far the work has got, and how long it may stay
there. The front judges, since a process that is frozen, or stuck with the interpreter's lock, cannot.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from pathlib import Path

from ...limits import DOUBT_SECONDS, SILENCE_SECONDS

BEAT_SECONDS = 0.25
BEAT = struct.Struct("<?dd")  # whether it is still loading; a mark that changes with progress; its deadline
_PIPE_BYTES = 1 << 20


class Watchdog:
    """The front's side. Time is counted in its own ticks, so a pause of the whole machine is not a hang."""

    def __init__(self, pipe: int, pid: int) -> None:
        os.set_blocking(pipe, False)
        self._pipe, self._pid = pipe, pid
        self._beat: tuple[bool, float, float] | None = None
        self._activity: object = None
        self._silent = self._stalled = 0.0  # seconds

    @property
    def doubt(self) -> str | None:
        """Why /health should fail, short of a verdict: the engine may yet come back."""
        return "the engine process does not respond" if self._silent >= DOUBT_SECONDS else None

    def tick(self) -> str | None:
        """Call it every BEAT_SECONDS. If the engine has hung, it says how."""
        beat = self._latest_beat()
        self._silent = 0.0 if beat or self._is_active() else self._silent + BEAT_SECONDS
        self._stalled = 0.0 if beat and beat != self._beat else self._stalled + BEAT_SECONDS
        self._beat = beat or self._beat
        if self._silent >= SILENCE_SECONDS:
            return f"the engine process gave no sign of life for {SILENCE_SECONDS:g} s"
        if self._beat is None:
            return None
        loading, _, seconds = self._beat
        if self._stalled <= seconds + BEAT_SECONDS:  # a tick can fall between two beats
            return None
        if loading:
            return f"the engine's start-up did no work for {seconds:g} s; a disk or the driver may have hung"
        return f"the engine did not finish a step within {seconds:g} s (see --step-timeout)"

    def _latest_beat(self) -> tuple[bool, float, float] | None:
        """Beats are written whole, and one read empties the pipe."""
        with suppress(BlockingIOError):
            if data := os.read(self._pipe, _PIPE_BYTES):
                return BEAT.unpack(data[-BEAT.size :])
        return None

    def _is_active(self) -> bool:
        before, self._activity = self._activity, activity(self._pid)
        return before is not None and before != self._activity


def activity(pid: int) -> object:
    """A value that differs from call to call while Linux sees the process work, or wait for a disk.

    A long call into a library can hold the interpreter's lock, and so the beats, with nothing wrong.
    """
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return object() if state in (b"R", b"D") else fields[6:12]  # page faults and CPU time
