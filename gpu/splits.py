"""Split-KV: where to cut attention's contexts, so that all the blocks on a card end together.

A card starts blocks in order, each as soon as a place is free. So we play that through, the longest context
first, and cut one only where it would run past its place's even share of the pages.
"""

from __future__ import annotations

from bisect import insort
from functools import lru_cache
from heapq import heapreplace

OVERRUN = 24  # a place may pass its share by one part in this many, since a cut costs a merge

# The index of a context; its first and stop pages here; the splits of earlier contexts, which is where its
# partial results begin; which of its splits this is; and how many it has.
Run = tuple[int, int, int, int, int, int]


def most_splits(wave: int) -> int:
    """The runs that may have partial results. A cut fills a place, and makes at most two more of them."""
    return 2 * (wave - 1)


@lru_cache(maxsize=4)  # a context gains a page only once in 64 steps
def split_contexts(pages: tuple[int, ...], wave: int) -> tuple[Run, ...]:
    """Runs that cover contexts of so many `pages`, in the order to start them on `wave` places.

    There are fewer than `wave` cuts.
    """
    share, extra = divmod(sum(pages), wave)
    places = [-share - 1] * extra + [-share] * (wave - extra)  # a heap of the pages that each lacks, negated
    waiting, overrun = sorted(zip(pages, range(len(pages)), strict=True)), share // OVERRUN
    runs: list[Run] = []
    cut: dict[int, list[int]] = {}  # where in `runs` each context that is split has its own
    while waiting:
        stop, context = waiting.pop()
        first = stop + places[0]
        if first > overrun:
            insort(waiting, (first, context))
            cut.setdefault(context, [])
        else:
            first = 0
        if context in cut:
            cut[context].append(len(runs))
        heapreplace(places, places[0] + stop - first)
        runs.append((context, first, stop, 0, 0, 1))

    before = 0
    for indices in cut.values():
        for split, index in enumerate(indices):
            runs[index] = (*runs[index][:3], before, split, len(indices))
        before += len(indices)
    return tuple(runs)
