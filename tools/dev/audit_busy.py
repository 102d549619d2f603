"""How evenly attention's work items load the SMs, at every size of step. The plans alone decide it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapreplace
from math import ceil
from random import Random
from typing import NamedTuple

import msgspec

from ...gpu.batch import DECODE_ITEM, PREFILL_ITEM, PREFILL_QUERIES, ShapeWork
from ...gpu.spans import PAGE_TOKENS, Span

MIN_BUSY = 0.9
COUNTS = range(1, 257)  # of new tokens, or of requests
CONTEXTS = tuple(1024 << doublings for doublings in range(8))
# A turn or a batch of equal decodes is tried at every length while its contexts have up to so many pages in
# all. Past that, a page more or less is 3% of an H100's place, and samples will do.
FEW_PAGES = 1024


class Load(NamedTuple):
    """Of one step."""

    mean: float  # pages, for an SM
    most: int  # on the busiest SM
    working: float  # the share of SMs that have any

    @property
    def busy(self) -> float:
        return self.mean / self.most


class BusyRow(msgspec.Struct):
    """A sweep over steps, and its worst one."""

    name: str
    context: int  # the sweep has contexts from this length to under twice it
    steps: int
    coarse: int  # steps under MIN_BUSY, where no cuts between pages could do better
    uneven: int  # the other steps under it
    busy: float
    worst: str
    working: float  # the least of any step

    @property
    def label(self) -> str:
        return f"{self.name} from {self.context}"

    def misses(self) -> list[str]:
        missed = {"90% of the SMs busy": self.uneven, "90% of the SMs with work": self.working < MIN_BUSY}
        return [target for target, is_missed in missed.items() if is_missed]

    def cells(self) -> dict[str, str]:
        return {
            "sweep": self.name,
            "worst step": self.worst,
            "busy": f"{self.busy:.0%}",
            "SMs with work": f"{self.working:.0%}",
            "steps": str(self.steps),
            "under 90%": str(self.coarse + self.uneven),
            "targets": "MISSED" if self.misses() else "MISSED: too few pages" if self.coarse else "met",
        }


@dataclass(frozen=True, slots=True)
class Balance:
    """A card, and the items that a model's steps make for it."""

    work: ShapeWork
    kv_heads: int
    sms: int
    decode_blocks: int  # that an SM holds at once
    prefill_blocks: int

    def of_decodes(self, contexts: Sequence[int]) -> Load:
        """One new token after each context."""
        spans = [(slot, Span(slot, start, start + 1, 0)) for slot, start in enumerate(contexts)]
        return self._deal(self.work.decode_items(spans), DECODE_ITEM.names, self.decode_blocks)

    def of_turn(self, prefix: int, tokens: int) -> Load:
        """New tokens of one request. A page counts alike however few queries read it."""
        if tokens == 1:
            return self.of_decodes([prefix])
        items = self.work.prefill_items([(0, Span(0, prefix, prefix + tokens, 0))])
        return self._deal(items, PREFILL_ITEM.names, self.prefill_blocks)

    def _deal(self, items: list[tuple[int, ...]], fields: Sequence[str] | None, blocks: int) -> Load:
        """Blocks start in the grid's order: round the SMs until all are full, and then wherever one ends."""
        first = list(fields or ()).index("first_page")
        places, loads = [(0, place) for place in range(blocks * self.sms)], [0] * self.sms
        for item in items:
            pages = item[first + 1] - item[first]
            for _ in range(self.kv_heads):
                free_at, place = places[0]
                heapreplace(places, (free_at + pages, place))
                loads[place % self.sms] += pages
        return Load(sum(loads) / self.sms, max(loads), sum(map(bool, loads)) / self.sms)


def busy_rows(balance: Balance, only: str, contexts: Sequence[int] = CONTEXTS) -> Iterator[BusyRow]:
    for name, sweep in (("busy turns", _turns), ("busy decodes", _decodes)):
        if only in f"attention {name}":
            yield from (_row(name, context, sweep(balance, context)) for context in contexts)


def _turns(balance: Balance, context: int) -> Iterator[tuple[str, Load]]:
    """A plan changes only where a tile begins, or where its last token enters another page. So the first and
    last token of each tile, on prefixes just past each multiple of a tile, make all the plans that there are.
    """
    tile = PREFILL_QUERIES // balance.work.group
    for tokens in (count for count in COUNTS if count == 2 or count % tile <= 1):
        every = range(context + 1, min(2 * context, FEW_PAGES // ceil(tokens / tile) * PAGE_TOKENS), tile)
        for prefix in sorted({*every, *range(context, 2 * context, context // 16 + 5)}):
            yield f"{tokens} new on {prefix}", balance.of_turn(prefix, tokens)


def _decodes(balance: Balance, context: int) -> Iterator[tuple[str, Load]]:
    rng = Random(context)
    for requests in COUNTS:
        every = range(context, min(2 * context, FEW_PAGES // requests * PAGE_TOKENS), PAGE_TOKENS)
        for length in sorted({*every, context - 1, context, context * 3 // 2}):
            yield f"{requests} at {length}", balance.of_decodes([length] * requests)
        for _ in range(max(len(every), 1)):
            ragged = [rng.randrange(context, 2 * context) for _ in range(requests)]
            yield f"{requests} ragged, from {context}", balance.of_decodes(ragged)


def _row(name: str, context: int, sweep: Iterable[tuple[str, Load]]) -> BusyRow:
    steps = list(sweep)
    under = [load for _, load in steps if load.busy < MIN_BUSY]
    coarse = sum(load.most == ceil(load.mean) for load in under)
    worst, least = min(steps, key=lambda step: step[1].busy)
    working = min(load.working for _, load in steps)
    return BusyRow(name, context, len(steps), coarse, len(under) - coarse, least.busy, worst, working)
