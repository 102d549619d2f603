"""What one rendering of a chat template may spend. Both limits grow with the conversation.

The size of a value is about the length of its text: a character counts 1, and any value 16 more. A list that
holds a thing twice counts it twice, as printing or comparing the list would.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Iterator, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from jinja2.exceptions import SecurityError
from jinja2.runtime import LoopContext
from jinja2.utils import Joiner, Namespace

_Value = TypeVar("_Value")

BASE_SIZE, SIZE_PER_INPUT = 1 << 20, 4
BASE_SECONDS, SECONDS_PER_INPUT, MAX_SECONDS = 0.25, 4e-6, 10.0  # of CPU time
SECONDS_PER_PAIR = 2e-5  # for each message, some templates look through all the others
MAX_INPUT = 1 << 26  # a larger input earns no more
VALUE_SIZE = 16
MAX_INTEGER_BITS = 1024
SMALL = 256  # time runs out before values of this size fill much memory
MAX_NAMESPACES = 3  # in one list
HELD_VALUES = 8  # all that is alive at once may be this many times the limit on one value

_give_up_at: ContextVar[float] = ContextVar("give_up_at", default=math.inf)


class NotQuick(Exception):
    """A rendering has outlasted `quickly`. It may well be sound, and can be tried again with more time."""


@contextmanager
def quickly(seconds: float) -> Iterator[None]:
    """For a caller that must not be held up. The time is the wall's, and all renderings inside share it."""
    outer = _give_up_at.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _give_up_at.reset(outer)


class Allowance:
    def __init__(self, inputs: object, messages: int) -> None:
        given = size_of(inputs, MAX_INPUT)
        self.max_size = BASE_SIZE + SIZE_PER_INPUT * given
        earned = SECONDS_PER_INPUT * given + SECONDS_PER_PAIR * messages**2
        self.seconds = min(BASE_SECONDS + earned, MAX_SECONDS)
        self._cpu_deadline = time.thread_time() + self.seconds
        self._give_up_at = _give_up_at.get()
        self._next_look = min(time.monotonic() + self.seconds, self._give_up_at)
        self._held: dict[int, tuple[object, int]] = {}
        self._held_size = 0

    def tick(self) -> None:
        """The CPU's clock is slow to read, and cannot run out before the wall's does."""
        if (now := time.monotonic()) > self._next_look:
            if now > self._give_up_at:
                raise NotQuick
            if (left := self._cpu_deadline - time.thread_time()) <= 0:
                raise SecurityError(f"it takes over {self.seconds:.2f} s of CPU time to render")
            self._next_look = min(now + left, self._give_up_at)

    def require(self, size: int) -> None:
        if size > self.max_size:
            raise SecurityError(f"it builds a text or a list of over {self.max_size} characters")

    def size(self, value: object) -> int:
        self.require(size := size_of(value, self.max_size))
        return size

    def admit(self, value: _Value, sliced: bool = False) -> _Value:
        """Every value that a template makes passes through here. A slice's items were counted before."""
        self.tick()
        if isinstance(value, str):
            size = len(value)
        elif isinstance(value, list | tuple | dict):
            size = VALUE_SIZE * len(value) if sliced else self.size(value)
        elif isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise SecurityError(f"it makes a number of over {MAX_INTEGER_BITS} bits")
        else:
            return value
        if size > SMALL and id(value) not in self._held:
            self.require(size)
            self._hold(value, size)
        return value

    def each(self, items: Iterable[_Value]) -> Iterator[_Value]:
        """Items that are made one by one, and count as one list."""
        total = 0
        for item in items:
            self.tick()
            total += self.size(item)
            self.require(total)
            yield item

    def join(self, texts: Iterable[str]) -> str:
        total, parts = 0, []
        for text in texts:
            total += len(text)
            if total > self.max_size:
                self.require(total)
            parts.append(text)
        return self.admit("".join(parts))

    def _hold(self, value: object, size: int) -> None:
        """A template that appends to a string makes a copy each time, so only what it still has may count."""
        self._held[id(value)] = value, size
        self._held_size += size
        if self._held_size > 2 * HELD_VALUES * self.max_size:
            unused = _references((object(), 0))  # the count for a value that only this table refers to
            self._held = {key: held for key, held in self._held.items() if _references(held) > unused}
            self._held_size = sum(size for _, size in self._held.values())
            if self._held_size > HELD_VALUES * self.max_size:
                raise SecurityError(f"it holds over {HELD_VALUES * self.max_size} characters at once")


def size_of(value: object, most: int) -> int:
    """It stops counting once it is past `most`."""
    size, unseen = VALUE_SIZE, list[Any]((value,))
    while unseen and size <= most:
        value = unseen.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict):
            size += 2 * VALUE_SIZE * len(value)
            unseen += value
            unseen += value.values()
        elif isinstance(value, list | tuple | set | MappingView):
            size += VALUE_SIZE * len(value)
            unseen += value if size <= most else ()  # type: ignore[arg-type]
        elif isinstance(value, int):
            size += value.bit_length() // 3
        elif isinstance(value, Namespace):  # what it holds changes after the count, so few fit in one value
            size += most // (MAX_NAMESPACES + 1)
        elif isinstance(value, LoopContext | Joiner):
            raise SecurityError(f"it puts a {type(value).__name__} where only data can go")
        elif value is not None:
            size += len(repr(value))
    return size


def _references(held: tuple[object, int]) -> int:
    return sys.getrefcount(held[0])
