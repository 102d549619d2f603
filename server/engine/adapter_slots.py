"""Which LoRA adapter is in which of the device's adapter slots. It has no device, clock or I/O.

As in S-LoRA (Sheng et al., 2023, arXiv:2311.03285), every adapter is on the host, and one is copied to the
device when a choice that needs it starts. It replaces the least recently used of those that no choice runs.
The copy is in order with the steps, so a step in flight still reads what the slot held before.

A request whose adapter can get no slot is passed over, so that the batch stays full. It does not starve:

- It makes a claim. A caller has one claim at a time, and claims are served in order.
- The next slot that falls idle is the first claim's.
- Meanwhile the slot with the fewest choices drains: it takes only those that were already waiting, and only
  for one batch's worth of admissions. One more slot drains for every WIDENING admissions, in case that one
  runs a long answer.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from .request import EngineRequest, SlottedAdapter

WIDENING = 32
MAX_PASSED = 1024  # requests of one caller, in one search: it bounds a step's time on the host


class AdapterSlots:
    """At first adapter i is in slot i."""

    def __init__(self, slots: int, batch: int, next_arrival: Callable[[], int]) -> None:
        self.swaps = 0
        self._slot_of = OrderedDict((index, index) for index in range(slots))  # least recently used first
        self._running = Counter[int]()  # choices, by adapter
        self._batch, self._next_arrival = batch, next_arrival
        self._claims: dict[bytes, EngineRequest] = {}  # by caller, in order
        self._since = self._bypasses = 0  # of the first claim: when it became that, and admissions since

    @property
    def unserved(self) -> EngineRequest | None:
        """The first claim, if every slot runs another adapter."""
        first = next(iter(self._claims.values()), None)
        return first if first and not self._has_slot_for(first) else None

    def placed(self, request: EngineRequest) -> SlottedAdapter | None:
        """Of a request that runs."""
        adapter = request.adapter
        return None if adapter is None else SlottedAdapter(adapter, self._slot_of[adapter])

    def startable(self, caller: bytes, waiting: Iterable[EngineRequest]) -> Iterator[EngineRequest]:
        """Those of a caller's requests that may start now. The first that may not makes its claim."""
        if not self._slot_of:
            yield from waiting
            return
        first = next(iter(self._claims.values()), None)
        if first and first.caller == caller and self._has_slot_for(first):
            yield first
        draining = self._draining()
        for request in islice(waiting, MAX_PASSED):
            if request.adapter in draining:
                was_waiting = request.arrival < self._since and self._bypasses < self._batch
                may_start = was_waiting and request.adapter in self._running
            elif request.adapter is None or request.adapter in self._slot_of:
                may_start = True
            else:
                may_start = self._has_slot_for(request) and (not first or first.adapter == request.adapter)
            if may_start:
                yield request
            elif caller not in self._claims:
                self._claims[caller] = request
                if not first:
                    self._restart_count()
                    first, draining = request, self._draining()

    def acquire(self, request: EngineRequest) -> None:
        """For a choice of a `startable` request."""
        if (adapter := request.adapter) is None:
            return
        if adapter not in self._slot_of:
            idle = next(each for each in self._slot_of if each not in self._running)
            self._slot_of[adapter] = self._slot_of.pop(idle)
            self.swaps += 1
        self._slot_of.move_to_end(adapter)
        self._running[adapter] += 1
        self._bypasses += 1
        self.withdraw(request)

    def release(self, request: EngineRequest) -> None:
        if (adapter := request.adapter) is not None:
            self._running[adapter] -= 1
            if not self._running[adapter]:
                del self._running[adapter]
                self._slot_of.move_to_end(adapter)

    def withdraw(self, request: EngineRequest) -> None:
        """End its claim, if it has one."""
        if self._claims.get(request.caller) is request:
            if next(iter(self._claims)) == request.caller:
                self._restart_count()
            del self._claims[request.caller]

    def _has_slot_for(self, request: EngineRequest) -> bool:
        return request.adapter in self._slot_of or len(self._running) < len(self._slot_of)

    def _draining(self) -> set[int]:
        """By their adapters. An idle slot comes first, and so is kept for the claim."""
        first = next(iter(self._claims.values()), None)
        if not first or first.adapter in self._slot_of:
            return set()
        return set(sorted(self._slot_of, key=self._running.__getitem__)[: 1 + self._bypasses // WIDENING])

    def _restart_count(self) -> None:
        self._since, self._bypasses = self._next_arrival(), 0
