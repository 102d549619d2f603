"""What the host tells the device about a step, in one buffer. Mirrored in cuda_src/common/batch.cuh."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .spans import PAGE_TOKENS, VERIFY_ROWS, Span, pages_for

if TYPE_CHECKING:  # a TypeVar has a default only from Python 3.13
    import typing_extensions

    A = typing_extensions.TypeVar("A", default=Any)
else:
    A = TypeVar("A")  # a device's array type

PREFILL_QUERIES = 128  # in one prefill item
MAX_DECODE_GROUP = 16  # the query heads of one KV head that decode attention takes


def _integers(fields: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int32) for name in fields.split()])


COUNTS = _integers("rows page_writes decode_items prefill_items samples drafts")
ROW = _integers("slot position")
PAGE_WRITE = _integers("index page")
DECODE_ITEM = np.dtype(
    [
        *_integers("row slot position first_page stop_page split splits").descr,
        *((name, np.int16) for name in ("tokens", "first_query")),  # written as one int32
    ]
)
PREFILL_ITEM = _integers("row slot start tokens first_query padding0 padding1 padding2")


@dataclass(frozen=True, slots=True)
class Batch(Generic[A]):
    """Views of the buffer. Their lengths size the launches, and `counts` says how much of each is live."""

    counts: A
    row_indices: A  # the row of each sample
    drafts: A  # int32, for the first rows: the draft that each reads, or -1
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
    samples: int
    drafts: int = 0

    def of(self, batch: Batch) -> Batch:
        return replace(
            batch,
            rows=batch.rows[: self.rows],
            decode_items=batch.decode_items[: self.decode_items],
            prefill_items=batch.prefill_items[: self.prefill_items],
            row_indices=batch.row_indices[: self.samples],
            drafts=batch.drafts[: self.drafts],
        )


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """How spans become attention's work items. An item is one block's work, for each KV head."""

    group: int  # query heads for each KV head
    wave: int  # the decode items that would just fill the card
    use_decode: bool = True  # the prefill kernel is slower for one token, but takes any span

    @property
    def decodes(self) -> bool:
        """Whether a span of one token, with any drafts after it, is for the decode kernel."""
        return self.use_decode and self.group <= MAX_DECODE_GROUP

    def decode_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Split-KV: cut the contexts into runs of pages, just short enough for a batch to fill the card.

        Each span comes with its first row. A tuple has DECODE_ITEM's fields, the last two in one integer.
        """
        whole: list[tuple[int, ...]] = []
        for row, span in spans:
            if not span.drafts:
                whole.append((row, span.slot, span.start, 0, span.start // PAGE_TOKENS + 1, 0, 1, 1))
                continue
            tokens, pages = span.stop - span.start, pages_for(span.stop)
            for query in range(0, tokens * self.group, MAX_DECODE_GROUP):
                whole.append((row, span.slot, span.start, 0, pages, 0, 1, tokens | query << 16))
        lengths = [item[4] for item in whole]
        run = -(-sum(lengths) // self.wave)
        if max(lengths, default=0) <= run:
            return whole
        if len(lengths) < self.wave:  # a few items past the wave would run on an empty card
            longer = range(run, 2 * run)
            index = bisect_left(
                longer, True, key=lambda size: sum(-(-n // size) for n in lengths) <= self.wave
            )
            run = longer[index] if index < len(longer) else run
        items: list[tuple[int, ...]] = []  # under two waves, which is all that has room for partial sums
        for row, slot, position, _, pages, _, _, queries in (item for item in whole if item[4] > run):
            splits = -(-pages // run)
            for split in range(splits):
                first, stop = pages * split // splits, pages * (split + 1) // splits
                items.append((row, slot, position, first, stop, split, splits, queries))
        return items + [item for item in whole if item[4] <= run]

    def prefill_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """The tiles that see the most keys come first, so that none of them is left to run alone."""
        items = [
            (row, span.slot, span.start, span.stop - span.start, first_query, 0, 0, 0)
            for row, span in spans
            for first_query in range(0, (span.stop - span.start) * self.group, PREFILL_QUERIES)
        ]
        return sorted(items, key=lambda item: -(item[2] + item[4] // self.group))

    def most(self, rows: int, slots: int, samples: int, *, drafts: bool = True) -> Extent:
        """Room for any step of this size, or for any that has no drafts."""
        spans, verified = min(rows, slots), min(rows, VERIFY_ROWS) if drafts else 0
        prefill_items = spans + rows * self.group // PREFILL_QUERIES
        decode_items = max(spans, verified) + self.wave if self.decodes else 0
        return Extent(rows, decode_items, prefill_items, samples, verified)


class BatchWriter:
    """Lays out steps in a host buffer, for one copy to the device."""

    def __init__(self, room: Extent, slot_pages: int) -> None:
        self._slot_pages = slot_pages
        self._sections: list[tuple[int, int, np.dtype[Any]]] = []
        spans, end = room.decode_items or room.prefill_items, 0  # each span has an item
        for count, dtype in (
            (1, COUNTS),
            (room.samples, np.dtype(np.int32)),
            (room.drafts, np.dtype(np.int32)),
            (min(room.rows, spans + room.rows // PAGE_TOKENS), PAGE_WRITE),
            (room.decode_items, DECODE_ITEM),
            (room.prefill_items, PREFILL_ITEM),
            (room.rows, ROW),
        ):
            start = -(-end // 16) * 16
            end = start + count * dtype.itemsize
            self._sections.append((start, end, dtype))
        self.buffer = np.zeros(end, np.uint8)
        self._host = [self.buffer[start:stop].data for start, stop, _ in self._sections]

    def views(self, buffer: Any) -> Batch:
        """The tables within this buffer, or within its copy on a device."""
        return Batch(*(buffer[start:stop].view(dtype) for start, stop, dtype in self._sections))

    def write(self, spans: Sequence[Span], work: AttentionWork) -> tuple[Extent, NDArray[np.uint8]]:
        """What the step uses, and the part of the buffer that must be sent."""
        rows: list[int] = []  # like `writes`, pairs laid end to end
        row_indices: list[int] = []
        writes: list[int] = []
        drafts: list[int] = []
        short: list[tuple[int, Span]] = []
        long: list[tuple[int, Span]] = []
        row, decodes = 0, work.decodes
        for span in spans:
            length = span.stop - span.start
            (short if decodes and length == 1 + len(span.drafts) else long).append((row, span))
            if length == span.samples == 1:
                rows += (span.slot, span.start)
                row_indices.append(row)
            else:
                rows += chain.from_iterable(zip(repeat(span.slot), range(span.start, span.stop)))
                row_indices += range(row + length - span.samples, row + length)
            row += length
            if span.drafts:
                drafts += (*repeat(-1, row - len(span.drafts) - len(drafts)), *span.drafts)
            if span.new_pages:
                first = span.slot * self._slot_pages + pages_for(span.stop) - len(span.new_pages)
                writes += chain.from_iterable(enumerate(span.new_pages, first))
        decode, prefill = work.decode_items(short), work.prefill_items(long)

        counts = [row, len(writes) // 2, len(decode), len(prefill), len(row_indices), len(drafts)]
        items = (list(chain.from_iterable(each)) for each in (decode, prefill))
        tables = (counts, row_indices, drafts, writes, *items, rows)
        for section, values in zip(self._host, tables, strict=True):
            if values:
                struct.pack_into(f"{len(values)}i", section, 0, *values)
        extent = Extent(row, len(decode), len(prefill), len(row_indices), len(drafts))
        return extent, self.buffer[: self._sections[-1][0] + row * ROW.itemsize]
