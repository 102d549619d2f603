"""Which choice is admitted next, and which is preempted. Like the scheduler, it has no device, clock or I/O.

Callers (API keys) are served round-robin. A caller's turn goes to its highest-priority requests, which are
served round-robin too. Three rules prevent starvation:

- The request that has waited longest is bypassed at most MAX_BYPASSES times, whatever its priority.
- While slots or pages are short, whoever runs the fewest choices goes first, and may preempt a choice of one
  that runs many, until it has a small fair share of the batch.
- The running choice that arrived first is never preempted. The pool holds a whole session, so it advances.

When LoRA adapters outnumber their slots, adapter_slots.py says which requests must be passed over.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from .adapter_slots import AdapterSlots
from .request import Choice, EngineRequest

_Item = TypeVar("_Item")

MAX_BYPASSES = 32
MAX_SHARE = 16  # the most choices in one turn, and in a fair share

_index, _turn, _priority, _caller = map(attrgetter, ("index", "turn", "priority", "caller"))
_priority_order, _arrival = attrgetter("priority", "turn"), attrgetter("request.arrival", "index")


@dataclass(slots=True)
class _CallerQueue:
    """One caller's requests that have a waiting choice, in two orders."""

    by_priority: list[EngineRequest] = field(default_factory=list)
    by_turn: list[EngineRequest] = field(default_factory=list)
    bypasses: int = 0  # admissions since the longest waiting request last had one

    def add(self, request: EngineRequest) -> None:
        insort(self.by_priority, request, key=_priority_order)
        insort(self.by_turn, request, key=_turn)

    def remove(self, request: EngineRequest) -> None:
        del self.by_priority[bisect_left(self.by_priority, _priority_order(request), key=_priority_order)]
        del self.by_turn[bisect_left(self.by_turn, request.turn, key=_turn)]


class FairQueue:
    def __init__(self, adapter_slots: int, batch: int) -> None:
        self.running: dict[Choice, None] = {}  # in order of admission
        self.waiting = 0  # choices
        self.contended = False  # whether slots or pages are short; set by the scheduler
        self._queues = OrderedDict[bytes, _CallerQueue]()  # by caller; the first has the next turn
        self._loads = Counter[bytes]()  # running choices, by caller
        self._turns = itertools.count()
        self.adapters = AdapterSlots(adapter_slots, batch, self._turns.__next__)

    def add(self, request: EngineRequest) -> None:
        request.arrival = request.turn = next(self._turns)
        for choice in request.unfinished.values():
            self.wait(choice)

    def wait(self, choice: Choice) -> None:
        """A request keeps its turn, so a preempted choice is ahead of those that came since it started."""
        request = choice.request
        if not request.waiting:
            self._queues.setdefault(request.caller, _CallerQueue()).add(request)
        insort(request.waiting, choice, key=_index)
        self.waiting += 1

    def start(self, choice: Choice) -> None:
        request, queue = choice.request, self._queues[choice.request.caller]
        queue.bypasses = 0 if request is self._longest_waiting(queue) else queue.bypasses + 1
        self._queues.move_to_end(request.caller)
        self.adapters.acquire(request)
        self._stop_waiting(choice)
        self.running[choice] = None
        self._loads[request.caller] += 1
        request.running += 1
        request.streak += 1
        if request.waiting:
            # In a long queue, a prompt's pages could be evicted before its next choice had a turn.
            same_prompt = request.waiting[0].prompt is choice.prompt
            if not same_prompt or request.streak >= min(len(queue.by_turn) - 1, MAX_SHARE):
                queue.remove(request)
                request.turn, request.streak = next(self._turns), 0
                queue.add(request)

    def remove(self, choice: Choice) -> None:
        """Whether it runs, waits or does neither."""
        if choice in self.running:
            del self.running[choice]
            self.adapters.release(choice.request)
            choice.request.running -= 1
            self._loads[caller := choice.request.caller] -= 1
            if not self._loads[caller]:
                del self._loads[caller]
        else:
            self._stop_waiting(choice)

    def candidates(self, limit: int) -> Iterator[Choice]:
        """In order, the next choice of up to `limit` requests of each caller. `start` invalidates it."""
        queues = self._queues
        for caller in _least_loaded_first(queues, self._loads.__getitem__) if self.contended else queues:
            heads = (
                next((choice for choice in request.waiting if not choice.blocked), None)
                for request in self.adapters.startable(caller, self._in_order(queues[caller]))
            )
            yield from itertools.islice(filter(None, heads), limit)

    def victim(self, window: int = 0) -> Choice | None:
        """The choice to preempt when a running choice needs a page.

        One that has outgrown a sliding `window` is spared if it can be: with a page of that, it loses all.
        """
        return self._pick_victim(self.running, self._pages_by(_caller), window)

    def victim_for(self, choice: Choice, pages: int) -> Choice | None:
        """The choice to preempt, if any, for a waiting one that lacks a slot, or else `pages` new pages.

        The victim's caller, or else its request, is left with more than the waiting one had, so the two
        never preempt each other in turn.
        """
        own, share, loads = choice.request, self._fair_share, self._loads

        def pick(choices: list[Choice], owner: Callable[[EngineRequest], Hashable]) -> Choice | None:
            if choices and pages:
                held = self._pages_by(owner)
                choices = [each for each in choices if held[owner(each.request)] > held[owner(own)] + pages]
            return self._pick_victim(choices, loads) if choices else None

        if (load := loads[own.caller]) < share and len(loads) > bool(load):
            others = [each for each in self.running if loads[each.request.caller] > load + 1]
            if victim := pick(others, _caller):
                return victim
        if own.running >= share:
            return None
        threshold = max(share, own.running + 1)
        large = (each for each in self.running if each.request.running > threshold)
        peers = [e for e in large if e.request.caller == own.caller and e.request.priority >= own.priority]
        return pick(peers, attrgetter("id"))

    def victims_for_adapter(self) -> list[Choice]:
        """The choices to preempt, if any, for a request that lacks an adapter slot: all those of one adapter.

        They are few, and as in `victim_for` their callers are left with more than the waiting one had.
        """
        request, loads = self.adapters.unserved, self._loads
        if not request or (load := loads[request.caller]) >= self._fair_share:
            return []
        groups = defaultdict[int | None, list[Choice]](list)
        for choice in self.running:
            groups[choice.request.adapter].append(choice)
        for spared in (None, min(self.running, key=_arrival).request.adapter):
            groups.pop(spared, None)

        def can_spare(group: list[Choice]) -> bool:
            lost = Counter(choice.request.caller for choice in group)
            return len(group) <= MAX_SHARE and all(loads[each] - lost[each] > load for each in lost)

        return min(filter(can_spare, groups.values()), key=len, default=[])

    @property
    def _fair_share(self) -> int:
        """How many choices a caller or a request can claim by preemption, and a request is sure to keep."""
        return min(max(len(self.running) // 8, 1), MAX_SHARE)

    def _excess(self, request: EngineRequest) -> int:
        """By how much it is at or over its fair share. It is 0 for all while there is no contention."""
        return max(request.running - self._fair_share + 1, 0) if self.contended and request.running else 0

    def _longest_waiting(self, queue: _CallerQueue) -> EngineRequest:
        """One that runs its share is not starving, and would block the queue until there was room for it."""
        return next(_least_loaded_first(queue.by_turn, self._excess))

    def _in_order(self, queue: _CallerQueue) -> Iterator[EngineRequest]:
        if queue.bypasses >= MAX_BYPASSES:
            yield self._longest_waiting(queue)
        for _, peers in itertools.groupby(queue.by_priority, _priority):
            yield from _least_loaded_first(peers, self._excess)

    def _pick_victim(self, choices: Iterable[Choice], held: Counter[bytes], window: int = 0) -> Choice | None:
        """The newest choice of the largest lowest-priority request, of the caller that holds the most."""
        oldest, share = min(self.running, key=_arrival), self._fair_share

        def order(choice: Choice) -> tuple[int, ...]:
            request, is_short = choice.request, choice.num_computed <= window
            size = max(request.running, share)
            return held[request.caller], request.priority, size, is_short, *_arrival(choice)

        return max((choice for choice in choices if choice is not oldest), key=order, default=None)

    def _pages_by(self, owner: Callable[[EngineRequest], _Item]) -> Counter[_Item]:
        """A shared page counts for each choice that reads it."""
        pages = Counter[_Item]()
        for choice in self.running:
            pages[owner(choice.request)] += len(choice.pages)
        return pages

    def _stop_waiting(self, choice: Choice) -> None:
        request = choice.request
        at = bisect_left(request.waiting, choice.index, key=_index)
        if request.waiting[at : at + 1] != [choice]:
            return
        del request.waiting[at]
        self.waiting -= 1
        if not request.waiting:
            self.adapters.withdraw(request)
            queue = self._queues[request.caller]
            queue.remove(request)
            if not queue.by_turn:
                del self._queues[request.caller]


def ration_masks(decodes: list[Choice], limit: int) -> list[Choice]:
    """Keep at most `limit` of those with a grammar: the longest skipped, for their request's size."""
    if len(masked := [choice for choice in decodes if choice.request.has_grammar]) <= limit:
        return decodes
    for choice in masked:
        choice.skipped_steps += 1
    for choice in heapq.nlargest(limit, masked, key=lambda each: each.skipped_steps / each.request.running):
        choice.skipped_steps = 0
    return [choice for choice in decodes if not choice.skipped_steps]


def _least_loaded_first(items: Iterable[_Item], load: Callable[[_Item], int]) -> Iterator[_Item]:
    """A stable sort. It is lazy, as thousands may wait, and only those that also run have a load."""
    loaded = []
    for item in items:
        if load(item):
            loaded.append(item)
        else:
            yield item
    yield from sorted(loaded, key=load)
