"""Tracing: a device's operations as data, so that nothing has to restate the forward pass."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .formats.base import blank


class TracedCall(NamedTuple):
    operation: str  # the name of a method of `Device`
    arguments: tuple[Any, ...]  # the positional ones
    enqueue: partial[None]


class Tracer:
    """Stands in for a device. Each operation goes to `on_call`, which may enqueue it now, later or never."""

    empty = staticmethod(blank)

    def __init__(self, device: object, on_call: Callable[[TracedCall], object]) -> None:
        self._device, self._on_call = device, on_call

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._device, name)

        def traced(*arguments: Any, **keywords: Any) -> None:
            self._on_call(TracedCall(name, arguments, partial(member, *arguments, **keywords)))

        return traced if callable(member) else member
