"""A queue that serves its callers round-robin."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)


class RoundRobin(Generic[_Item]):
    """Each caller's items keep their order. Nothing is kept for a caller that has none."""

    def __init__(self) -> None:
        self._items: OrderedDict[bytes, OrderedDict[_Item, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._items)

    def push(self, caller: bytes, item: _Item) -> None:
        self._items.setdefault(caller, OrderedDict())[item] = None

    def pop(self) -> _Item:
        caller, items = next(iter(self._items.items()))
        self._items.move_to_end(caller)
        self.discard(caller, item := next(iter(items)))
        return item

    def discard(self, caller: bytes, item: _Item) -> None:
        if item in (items := self._items.get(caller, OrderedDict())):
            del items[item]
            if not items:
                del self._items[caller]
