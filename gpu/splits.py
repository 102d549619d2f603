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
    if 2 * extra > wave:  # both places of some SM get an extra page, so all may as well, and need fewer cuts
        share, extra = share + 1, 0
    places = [-share - 1] * extra + [-share] * (wave - extra)  # a heap of the pages that each lacks, negated
    left, overrun = list(pages), share // OVERRUN
    waiting = sorted(range(len(pages)), key=left.__getitem__)
    runs: list[Run] = []
    cut: dict[int, list[int]] = {}  # where in `runs` each context that is split has its own
    while waiting:
        context = waiting.pop()
        stop, room = left[context], -places[0]
        if stop > room + overrun:
            first = left[context] = stop - room
            insort(waiting, context, key=left.__getitem__)
            cut.setdefault(context, [])
        else:
            first = 0
        if context in cut:
            cut[context].append(len(runs))
        heapreplace(places, stop - first - room)
        runs.append((context, first, stop, 0, 0, 1))

    before = 0
    for indices in cut.values():
        for split, index in enumerate(indices):
            runs[index] = (*runs[index][:3], before, split, len(indices))
        before += len(indices)
    return tuple(runs)
