"""Times work by the card's own clock, within a budget of wall-clock time."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from time import monotonic

from ..driver import Driver

TICK_SECONDS = 1e-9  # two events may have one time


class OutOfTimeError(Exception):
    pass


class Stopwatch:
    def __init__(self, driver: Driver, budget_seconds: float = math.inf, rounds: int = 3) -> None:
        self._driver, self._budget, self._rounds = driver, budget_seconds, rounds
        self._start = self._last = monotonic()
        self._laps = deque[float](maxlen=16)

    @property
    def spent(self) -> float:
        return monotonic() - self._start

    def check_budget(self) -> None:
        """Raises unless there is time for twice the longest recent lap, from one check to the next."""
        self._laps.append((now := monotonic()) - self._last)
        self._last = now
        if now + 2 * max(self._laps) > self._start + self._budget:
            raise OutOfTimeError

    def seconds(self, enqueue: Callable[[], None], *, once: bool = False) -> float:
        """The best of a graph's replays. Nothing waits between them, so the host stays ahead of the card."""
        self.check_budget()
        graph, events = self._driver.capture(enqueue), [self._driver.record()]
        for _ in range(1 if once else self._rounds):
            graph.replay()
            events.append(self._driver.record())
        events[-1].wait()
        return max(min(later.seconds_since(earlier) for earlier, later in pairwise(events)), TICK_SECONDS)
