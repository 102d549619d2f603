"""The CPU time and output size that one rendering of a chat template may use. Both grow with its input."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2.exceptions import SecurityError

BASE_SIZE, SIZE_PER_INPUT = 1 << 20, 4
BASE_SECONDS, SECONDS_PER_INPUT, MAX_SECONDS = 0.25, 4e-6, 10.0
SECONDS_PER_PAIR = 2e-5  # of messages, since some templates are quadratic in their number
MAX_INPUT = 1 << 26  # a larger input does not raise the limits further
VALUE_SIZE = 16

_wall_deadline: ContextVar[float] = ContextVar("wall_deadline", default=math.inf)


class RenderTimeout(Exception):
    """A rendering outlasted the caller's timeout. It is within its budget, so it can be tried again."""


@contextmanager
def render_timeout(seconds: float) -> Iterator[None]:
    """A wall-clock timeout that all renderings inside share, for a caller that must not block."""
    outer = _wall_deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _wall_deadline.reset(outer)


class RenderBudget:
    def __init__(self, inputs: object, messages: int) -> None:
        input_size = size_of(inputs, MAX_INPUT)
        self.max_size = BASE_SIZE + SIZE_PER_INPUT * input_size
        extra_seconds = SECONDS_PER_INPUT * input_size + SECONDS_PER_PAIR * messages**2
        self._seconds = min(BASE_SECONDS + extra_seconds, MAX_SECONDS)
        self._cpu_deadline = time.thread_time() + self._seconds
        self._wall_deadline = _wall_deadline.get()
        self._next_check = min(time.monotonic() + self._seconds, self._wall_deadline)

    def check_time(self) -> None:
        """The CPU clock is slow to read, so it is read only once as much wall-clock time has passed."""
        if (now := time.monotonic()) > self._next_check:
            if now > self._wall_deadline:
                raise RenderTimeout
            if (left := self._cpu_deadline - time.thread_time()) <= 0:
                raise SecurityError(f"it takes over {self._seconds:.2f} s of CPU time to render")
            self._next_check = min(now + left, self._wall_deadline)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise SecurityError(f"it builds a text or a list of over {self.max_size} characters")

    def join(self, texts: Iterable[str]) -> str:
        total, parts = 0, []
        for text in texts:
            self.check_size(total := total + len(text))
            parts.append(text)
        return "".join(parts)


def size_of(value: object, limit: int) -> int:
    """About the length of its text: 1 for a character and 16 for a value. Counting stops past `limit`."""
    size, pending = 0, list[Any]((value,))
    while pending and size <= limit:
        value = pending.pop()
        size += VALUE_SIZE
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            pending += (*value, *value.values())
        elif isinstance(value, list | tuple):
            pending += value
    return size
