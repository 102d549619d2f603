"""What the host tells the device about a step, in one buffer. Mirrored in cuda_src/batch.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .spans import PAGE_TOKENS, Span, pages_for

A = TypeVar("A")  # a device's array type

PREFILL_QUERIES = 128  # in one prefill item
MAX_DECODE_GROUP = 16  # the query heads of one KV head that decode attention takes
MIN_SPLIT_PAGES = 2  # below this, merging a split costs more than the split saves


def _integers(fields: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int32) for name in fields.split()])


COUNTS = _integers("rows page_writes decode_items prefill_items picks")
ROW = _integers("slot position")
PAGE_WRITE = _integers("index page")
DECODE_ITEM = _integers("row slot position first_page stop_page split splits padding")
PREFILL_ITEM = _integers("row slot start tokens first_query padding0 padding1 padding2")


@dataclass(frozen=True, slots=True)
class Batch(Generic[A]):
    """Views of the buffer. Their lengths size the launches, and `counts` says how much of each is live."""

    counts: A
    picked: A  # the row of each pick
    page_writes: A
    decode_items: A
    prefill_items: A
    rows: A


@dataclass(frozen=True, slots=True)
class Extent:
    """How much of each table a step uses, or how much a graph allows for."""

    rows: int
    decode_items: int
    prefill_items: int
    picks: int

    def of(self, batch: Batch[Any]) -> Batch[Any]:
        return replace(
            batch,
            rows=batch.rows[: self.rows],
            decode_items=batch.decode_items[: self.decode_items],
            prefill_items=batch.prefill_items[: self.prefill_items],
            picked=batch.picked[: self.picks],
        )


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """How spans become attention's items."""

    group: int  # query heads for each KV head
    wave: int  # the decode items that would just fill the card
    use_decode: bool = True  # the prefill kernel is slower for one token, but takes any span

    def is_decode(self, span: Span) -> bool:
        return span.stop - span.start == 1 and self.use_decode and self.group <= MAX_DECODE_GROUP

    def decode_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Cut the contexts into runs of pages, just short enough that a small batch still fills the card."""
        run = max(MIN_SPLIT_PAGES, -(-sum(pages_for(span.stop) for _, span in spans) // self.wave))
        items: list[tuple[int, ...]] = []
        for row, span in spans:
            pages = pages_for(span.stop)
            splits = -(-pages // run)
            for split in range(splits):
                first, stop = pages * split // splits, pages * (split + 1) // splits
                items.append((row, span.slot, span.start, first, stop, split, splits, 0))
        return items

    def prefill_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """The tiles that see the most keys come first, so that none of them is left to run alone."""
        items = [
            (row, span.slot, span.start, span.stop - span.start, first_query, 0, 0, 0)
            for row, span in spans
            for first_query in range(0, (span.stop - span.start) * self.group, PREFILL_QUERIES)
        ]
        return sorted(items, key=lambda item: -(item[2] + item[4] // self.group))

    def most(self, rows: int, slots: int, picks: int) -> Extent:
        """Room for any step of this size."""
        spans = min(rows, slots)
        return Extent(rows, spans + self.wave, spans + rows * self.group // PREFILL_QUERIES, picks)


class BatchWriter:
    """Lays out steps in a host buffer, for one copy to the device."""

    def __init__(self, room: Extent, slot_pages: int) -> None:
        self._slot_pages = slot_pages
        self._sections: list[tuple[int, int, np.dtype[Any]]] = []
        end = 0
        for count, dtype in (
            (1, COUNTS),
            (room.picks, np.dtype(np.int32)),
            (min(room.rows, room.decode_items + room.rows // PAGE_TOKENS), PAGE_WRITE),
            (room.decode_items, DECODE_ITEM),
            (room.prefill_items, PREFILL_ITEM),
            (room.rows, ROW),
        ):
            start = -(-end // 16) * 16
            end = start + count * dtype.itemsize
            self._sections.append((start, end, dtype))
        self.buffer = np.zeros(end, np.uint8)
        self._host = self.views(self.buffer)

    def views(self, buffer: Any) -> Batch[Any]:
        """The tables within this buffer, or within its copy on a device."""
        return Batch(*(buffer[start:stop].view(dtype) for start, stop, dtype in self._sections))

    def write(self, spans: Sequence[Span], work: AttentionWork) -> tuple[Extent, NDArray[np.uint8]]:
        """What the step uses, and the part of the buffer that must be sent."""
        rows: list[tuple[int, int]] = []
        picked: list[int] = []
        writes: list[tuple[int, int]] = []
        short: list[tuple[int, Span]] = []
        long: list[tuple[int, Span]] = []
        for span in spans:
            (short if work.is_decode(span) else long).append((len(rows), span))
            rows.extend((span.slot, position) for position in range(span.start, span.stop))
            picked.extend(range(len(rows) - span.picks, len(rows)))
            if span.new_pages:
                first = span.slot * self._slot_pages + pages_for(span.stop) - len(span.new_pages)
                writes.extend(enumerate(span.new_pages, first))
        decode, prefill = work.decode_items(short), work.prefill_items(long)

        host = self._host
        host.counts[0] = (len(rows), len(writes), len(decode), len(prefill), len(picked))
        host.picked[: len(picked)] = picked
        host.page_writes[: len(writes)] = writes
        host.decode_items[: len(decode)] = decode
        host.prefill_items[: len(prefill)] = prefill
        host.rows[: len(rows)] = rows
        unused = (len(host.rows) - len(rows)) * ROW.itemsize
        extent = Extent(len(rows), len(decode), len(prefill), len(picked))
        return extent, self.buffer[: len(self.buffer) - unused]
