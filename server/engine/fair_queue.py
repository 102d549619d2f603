"""Who is admitted next, and who gives way. Like the scheduler, it has no device, clock or I/O.

Callers take turns. A caller's turn goes to its most urgent requests, which take turns too. Three rules keep
anything from starving:

- The request that has waited longest is passed over at most MAX_PASSES times, whatever its priority.
- While slots or pages are short, whoever runs the fewest choices goes first, and may preempt a choice of one
  that runs many, until it has a small share of the batch.
- The running choice that arrived first is never preempted. The pool holds a whole session, so it advances.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

from .request import Choice, EngineRequest

_Item = TypeVar("_Item")

MAX_PASSES = 32
MAX_SHARE = 16  # choices, of one turn and of one share

_index, _turn, _priority, _caller = map(attrgetter, ("index", "turn", "priority", "caller"))
_rank, _arrival = attrgetter("priority", "turn"), attrgetter("request.arrival", "index")


@dataclass(slots=True)
class _Line:
    """One caller's requests that have a waiting choice, in two orders."""

    by_rank: list[EngineRequest] = field(default_factory=list)
    by_turn: list[EngineRequest] = field(default_factory=list)
    passes: int = 0  # admissions since the one that has waited longest had one

    def join(self, request: EngineRequest) -> None:
        insort(self.by_rank, request, key=_rank)
        insort(self.by_turn, request, key=_turn)

    def leave(self, request: EngineRequest) -> None:
        del self.by_rank[bisect_left(self.by_rank, _rank(request), key=_rank)]
        del self.by_turn[bisect_left(self.by_turn, request.turn, key=_turn)]


class FairQueue:
    def __init__(self) -> None:
        self.running: dict[Choice, None] = {}  # in order of admission
        self.waiting = 0  # choices
        self.crowded = False  # whether slots or pages are short; the scheduler says
        self._lines: OrderedDict[bytes, _Line] = OrderedDict()  # by caller; the first has the next turn
        self._loads = Counter[bytes]()  # running choices, by caller
        self._turns = itertools.count()

    def add(self, request: EngineRequest) -> None:
        request.arrival = request.turn = next(self._turns)
        for choice in request.open.values():
            self.wait(choice)

    def wait(self, choice: Choice) -> None:
        """A request keeps its turn, so a preempted choice is ahead of those that came since it started."""
        request = choice.request
        if not request.waiting:
            self._lines.setdefault(request.caller, _Line()).join(request)
        insort(request.waiting, choice, key=_index)
        self.waiting += 1

    def start(self, choice: Choice) -> None:
        request, line = choice.request, self._lines[choice.request.caller]
        line.passes = 0 if request is self._longest_waiting(line) else line.passes + 1
        self._lines.move_to_end(request.caller)
        self._stop_waiting(choice)
        self.running[choice] = None
        self._loads[request.caller] += 1
        request.running += 1
        request.streak += 1
        if request.waiting:
            # In a long line, a prompt's pages could leave the cache before its next choice had a turn.
            goes_on = request.waiting[0].prompt is choice.prompt
            if not goes_on or request.streak >= min(len(line.by_turn) - 1, MAX_SHARE):
                line.leave(request)
                request.turn, request.streak = next(self._turns), 0
                line.join(request)

    def remove(self, choice: Choice) -> None:
        """Whether it runs, waits or does neither."""
        if choice in self.running:
            del self.running[choice]
            choice.request.running -= 1
            self._loads[caller := choice.request.caller] -= 1
            if not self._loads[caller]:
                del self._loads[caller]
        else:
            self._stop_waiting(choice)

    def candidates(self, most: int) -> Iterator[Choice]:
        """In order, the next choice of so many requests of each caller. Not to be read past a `start`."""
        callers = _lightest_first(self._lines, self._loads.__getitem__) if self.crowded else self._lines
        for caller in callers:
            heads = (
                next((choice for choice in request.waiting if not choice.held_back), None)
                for request in self._in_order(self._lines[caller])
            )
            yield from itertools.islice(filter(None, heads), most)

    def victim(self) -> Choice | None:
        """Who gives way when a running choice needs a page."""
        return self._last_of(self.running, self._pages_by(_caller))

    def victim_for(self, choice: Choice, pages: int) -> Choice | None:
        """Who gives way to a waiting choice, if anyone. It lacks a slot, or else its `pages` new pages.

        The victim's caller, or else its request, is left with more than the choice's had, so none is taken
        back.
        """
        own, share, loads = choice.request, self._share, self._loads

        def give_way(choices: list[Choice], owner: Callable[[EngineRequest], Hashable]) -> Choice | None:
            if choices and pages:
                held = self._pages_by(owner)
                choices = [each for each in choices if held[owner(each.request)] > held[owner(own)] + pages]
            return self._last_of(choices, loads) if choices else None

        if (load := loads[own.caller]) < share and len(loads) > bool(load):
            strangers = [each for each in self.running if loads[each.request.caller] > load + 1]
            if victim := give_way(strangers, _caller):
                return victim
        if own.running >= share:
            return None
        least = max(share, own.running + 1)
        large = (each for each in self.running if each.request.running > least)
        peers = [e for e in large if e.request.caller == own.caller and e.request.priority >= own.priority]
        return give_way(peers, attrgetter("id"))

    @property
    def _share(self) -> int:
        """How many choices a caller or a request can claim by preemption, and a request is sure to keep."""
        return min(max(len(self.running) // 8, 1), MAX_SHARE)

    def _error_ratio(self, request: EngineRequest) -> int:
        """0 for one that runs less than a share, and for all while there is room."""
        return max(request.running - self._share + 1, 0) if self.crowded and request.running else 0

    def _longest_waiting(self, line: _Line) -> EngineRequest:
        """One that runs its share is not starving, and would hold up the line until there was room for it."""
        return next(_lightest_first(line.by_turn, self._error_ratio))

    def _in_order(self, line: _Line) -> Iterator[EngineRequest]:
        if line.passes >= MAX_PASSES:
            yield self._longest_waiting(line)
        for _, peers in itertools.groupby(line.by_rank, _priority):
            yield from _lightest_first(peers, self._error_ratio)

    def _last_of(self, choices: Iterable[Choice], held: Counter[bytes]) -> Choice | None:
        """Of the caller that holds the most, the least urgent and largest request's newest choice."""
        eldest, share = min(self.running, key=_arrival), self._share

        def order(choice: Choice) -> tuple[int, int, int, tuple[int, int]]:
            request = choice.request
            return held[request.caller], request.priority, max(request.running, share), _arrival(choice)

        return max((choice for choice in choices if choice is not eldest), key=order, default=None)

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
            line = self._lines[request.caller]
            line.leave(request)
            if not line.by_turn:
                del self._lines[request.caller]


def _lightest_first(items: Iterable[_Item], load: Callable[[_Item], int]) -> Iterator[_Item]:
    """A stable sort. It is lazy, as thousands may wait, and only those that also run have a load."""
    loaded = []
    for item in items:
        if load(item):
            loaded.append(item)
        else:
            yield item
    yield from sorted(loaded, key=load)
