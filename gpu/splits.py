"""Split-KV: where to cut attention's contexts, so that all the blocks on a card end together.

A card has places for a `wave` of work items, and starts the items in order, each as soon as a place is free.
So we play that through, the longest context first (Graham, 1969), and cut one only where it would run past
its place's even share of the pages. What is left of it then waits its turn, like any other context.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from functools import lru_cache
from heapq import heapreplace
from typing import NamedTuple

OVERRUN = 24  # a place may pass its share by one part in this many, since a cut costs a merge


class Schedule(NamedTuple):
    """Most contexts of a large step stay whole, so only the others' items are described."""

    order: list[int]  # the context of each item, in the order to start them
    # An item's index in `order`, and then its fields in cuda_src/common/batch.cuh:
    # first_page, stop_page, splits_before, split and splits.
    splits: list[tuple[int, int, int, int, int, int]]


def most_splits(wave: int) -> int:
    """The items that may have partial results. A cut fills a place, and makes at most two more of them."""
    return 2 * (wave - 1)


@lru_cache(maxsize=8)  # a context gains a page only once in 64 steps
def split_contexts(pages: tuple[int, ...], wave: int) -> Schedule:
    """Items that cover contexts of so many `pages`, with fewer than `wave` cuts."""
    share, extra = divmod(sum(pages), wave)
    # An SM has up to two places. Once some SM has an extra page in each, all may as well, with fewer cuts.
    if 2 * extra > wave:
        share, extra = share + 1, 0
    places = [-share - 1] * extra + [-share] * (wave - extra)  # a heap of the pages that each lacks, negated
    left, overrun = list(pages), share // OVERRUN
    waiting = sorted(range(len(pages)), key=left.__getitem__)
    order: list[int] = []
    runs: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # of each context that is cut
    while waiting:
        context = waiting.pop()
        excess = places[0] + left[context]
        if excess > overrun:  # the place takes the last pages, and is full
            runs[context].append((len(order), excess, left[context]))
            left[context], excess = excess, 0
            insort(waiting, context, key=left.__getitem__)
        elif context in runs:
            runs[context].append((len(order), 0, left[context]))
        heapreplace(places, excess)
        order.append(context)

    splits: list[tuple[int, int, int, int, int, int]] = []
    for own in runs.values():
        before, count = len(splits), len(own)
        splits += [(item, first, stop, before, split, count) for split, (item, first, stop) in enumerate(own)]
    return Schedule(order, splits)
