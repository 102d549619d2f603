"""A stream that runs nothing until something waits for it, so that a missing wait shows as stale data."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..driver import Event
from .fault import EmulatorFault

Work = Callable[[], None]


class EmulatedStream:
    def __init__(self) -> None:
        self._queue: deque[Work | EmulatedEvent] = deque()
        self._captured: list[Work] | None = None
        self._running = threading.Lock()

    def enqueue(self, work: Work) -> None:
        (self._queue if self._captured is None else self._captured).append(work)

    def forbid_in_capture(self, action: str) -> None:
        if self._captured is not None:
            raise EmulatorFault(f"{action} is not allowed during capture")

    def record(self) -> EmulatedEvent:
        self.forbid_in_capture("recording an event")
        event = EmulatedEvent(self)
        self._queue.append(event)
        return event

    def capture(self, enqueue: Callable[[], None]) -> EmulatedGraph:
        self.forbid_in_capture("another capture")
        self._captured = []
        try:
            enqueue()
            return EmulatedGraph(self, tuple(self._captured))
        finally:
            self._captured = None

    def run_until(self, event: EmulatedEvent) -> None:
        """A fault drops the work behind it. Unlike a card, the device can then be used again."""
        self.forbid_in_capture("waiting for an event")
        with self._running:
            while event.time is None:
                if event.fault:
                    raise EmulatorFault(f"the work before this event was lost to a fault: {event.fault}")
                try:
                    self._run_next()
                except EmulatorFault as fault:
                    self._drop_queue(fault)
                    raise

    def _run_next(self) -> None:
        item = self._queue.popleft()
        if isinstance(item, EmulatedEvent):
            item.time = time.perf_counter()
        else:
            item()

    def _drop_queue(self, fault: EmulatorFault) -> None:
        while self._queue:
            if isinstance(item := self._queue.popleft(), EmulatedEvent):
                item.fault = str(fault)


@dataclass(slots=True)
class EmulatedEvent:
    stream: EmulatedStream
    time: float | None = None  # on the host's clock, when the stream reached it
    fault: str | None = None

    def wait(self) -> None:
        self.stream.run_until(self)

    def seconds_since(self, earlier: Event) -> float:
        if not isinstance(earlier, EmulatedEvent) or earlier.time is None or self.time is None:
            raise EmulatorFault("timing an event that nothing has waited for")
        return self.time - earlier.time


@dataclass(frozen=True, slots=True)
class EmulatedGraph:
    stream: EmulatedStream
    work: tuple[Work, ...]

    def replay(self) -> None:
        self.stream.forbid_in_capture("replaying a graph")
        for work in self.work:
            self.stream.enqueue(work)
