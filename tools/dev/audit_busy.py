"""How evenly attention's work items load the SMs, at every size of step. The plans alone decide it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heapreplace
from math import ceil
from random import Random

import msgspec

from ...gpu.batch import DECODE_ITEM, PREFILL_ITEM, AttentionWork
from ...gpu.spans import Span

MIN_BUSY = 0.9
COUNTS = range(1, 257)  # of new tokens, or of requests
CONTEXTS = tuple(1024 << doublings for doublings in range(8))


class BusyRow(msgspec.Struct):
    """A sweep over steps, and its worst one."""

    name: str
    context: int  # the sweep has contexts from this length to under twice it
    steps: int
    coarse: int  # steps under MIN_BUSY, where no cuts between pages could do better
    uneven: int  # the other steps under it
    busy: float
    worst: str

    @property
    def label(self) -> str:
        return f"{self.name} from {self.context}"

    def misses(self) -> list[str]:
        return ["90% of the SMs busy"] if self.uneven else []

    def cells(self) -> dict[str, str]:
        return {
            "sweep": self.name,
            "worst step": self.worst,
            "busy": f"{self.busy:.0%}",
            "steps": str(self.steps),
            "under 90%": str(self.coarse + self.uneven),
            "targets": "MISSED" if self.uneven else "too few pages" if self.coarse else "met",
        }


@dataclass(frozen=True, slots=True)
class Balance:
    """A card, and the items that a model's steps make for it."""

    work: AttentionWork
    kv_heads: int
    sms: int
    decode_blocks: int  # that an SM holds at once
    prefill_blocks: int

    def of_decodes(self, contexts: Sequence[int]) -> tuple[float, int]:
        """The mean SM's pages and the busiest one's, for one new token after each context."""
        spans = [(slot, Span(slot, start, start + 1, 0)) for slot, start in enumerate(contexts)]
        return self._deal(self.work.decode_items(spans), DECODE_ITEM.names, self.decode_blocks)

    def of_turn(self, prefix: int, tokens: int) -> tuple[float, int]:
        """The same for new tokens of one request. A page counts alike however few queries read it."""
        if tokens == 1:
            return self.of_decodes([prefix])
        items = self.work.prefill_items([(0, Span(0, prefix, prefix + tokens, 0))])
        return self._deal(items, PREFILL_ITEM.names, self.prefill_blocks)

    def _deal(
        self, items: list[tuple[int, ...]], fields: Sequence[str] | None, blocks: int
    ) -> tuple[float, int]:
        """Blocks start in the grid's order: round the SMs until all are full, and then wherever one ends."""
        first = list(fields or ()).index("first_page")
        places, loads = [(0, place) for place in range(blocks * self.sms)], [0] * self.sms
        for item in items:
            pages = item[first + 1] - item[first]
            for _ in range(self.kv_heads):
                free_at, place = places[0]
                heapreplace(places, (free_at + pages, place))
                loads[place % self.sms] += pages
        return sum(loads) / self.sms, max(loads)


def busy_rows(balance: Balance, only: str, contexts: Sequence[int] = CONTEXTS) -> Iterator[BusyRow]:
    for name, sweep in (("busy turns", _turns), ("busy decodes", _decodes)):
        if only in f"attention {name}":
            yield from (_row(name, context, sweep(balance, context)) for context in contexts)


def _turns(balance: Balance, context: int) -> Iterator[tuple[str, float, int]]:
    for prefix in range(context, 2 * context, context // 16 + 5):
        for tokens in COUNTS:
            yield f"{tokens} new on {prefix}", *balance.of_turn(prefix, tokens)


def _decodes(balance: Balance, context: int) -> Iterator[tuple[str, float, int]]:
    rng = Random(context)
    for requests in COUNTS:
        for length in (context - 1, context, context * 3 // 2):
            yield f"{requests} at {length}", *balance.of_decodes([length] * requests)
        ragged = [rng.randrange(context, 2 * context) for _ in range(requests)]
        yield f"{requests} ragged, from {context}", *balance.of_decodes(ragged)


def _row(name: str, context: int, sweep: Iterable[tuple[str, float, int]]) -> BusyRow:
    steps = [(mean / most, step, most == ceil(mean)) for step, mean, most in sweep]
    under = [is_best for busy, _, is_best in steps if busy < MIN_BUSY]
    busy, worst, _ = min(steps, key=lambda step: step[0])
    return BusyRow(name, context, len(steps), sum(under), len(under) - sum(under), busy, worst)
