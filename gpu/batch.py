"""What the host tells the device about a step, in one buffer. Mirrored in cuda_src/common/batch.cuh."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .spans import PAGE_TOKENS, VERIFY_ROWS, Span, pages_for
from .splits import split_contexts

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
        *_integers("row slot position first_page stop_page splits_before").descr,
        *((name, np.int16) for name in ("split", "splits", "tokens", "first_query")),
    ]
)
WHOLE = 0 | 1 << 16  # split 0 of 1, as a decode item's pair of int16
PREFILL_ITEM = _integers("row slot start tokens first_query first_page stop_page splits_before split splits")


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
    wave: int  # the decode items that would just fill the card; with 1, no context is split
    use_decode: bool = True  # the prefill kernel is slower for one token, but takes any span
    prefill_wave: int = 1  # the same for prefill items
    widest_wave: int = 1  # of any work that may take this one's place, in the same buffers and graphs

    def __str__(self) -> str:
        return f"waves of {self.wave} decode and {self.prefill_wave} prefill items"

    @property
    def decodes(self) -> bool:
        """Whether a span of one token, with any drafts after it, is for the decode kernel."""
        return self.use_decode and self.group <= MAX_DECODE_GROUP

    def decode_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Each span comes with its first row. A tuple has DECODE_ITEM's fields, with its int16 in pairs."""
        whole: list[tuple[int, ...]] = []
        for row, span in spans:
            start = span.start
            if not span.drafts:
                whole.append((row, span.slot, start, 0, start // PAGE_TOKENS + 1, 0, WHOLE, 1))
                continue
            tokens, pages = span.stop - start, pages_for(span.stop)
            for query in range(0, tokens * self.group, MAX_DECODE_GROUP):
                whole.append((row, span.slot, start, 0, pages, 0, WHOLE, tokens | query << 16))
        order, cut = split_contexts(tuple([item[4] for item in whole]), self.wave)  # by stop_page
        items = [whole[context] for context in order]
        for index, first, stop, before, split, splits in cut:
            row, slot, start, _, _, _, _, queries = items[index]
            items[index] = (row, slot, start, first, stop, before, split | splits << 16, queries)
        return items

    def prefill_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Each span comes with its first row. A tile's context ends with the last of its own tokens."""
        whole: list[tuple[int, ...]] = []
        for row, span in spans:
            tokens = span.stop - span.start
            for query in range(0, tokens * self.group, PREFILL_QUERIES):
                last = min((query + PREFILL_QUERIES - 1) // self.group, tokens - 1)
                pages = (span.start + last) // PAGE_TOKENS + 1
                whole.append((row, span.slot, span.start, tokens, query, 0, pages, 0, 0, 1))
        order, cut = split_contexts(tuple([item[6] for item in whole]), self.prefill_wave)  # by stop_page
        items = [whole[context] for context in order]
        for index, *run in cut:
            items[index] = (*items[index][:5], *run)
        return items

    def most(self, rows: int, slots: int, samples: int, *, drafts: bool = True) -> Extent:
        """Room for any step of this size, or for any that has no drafts."""
        spans, verified = min(rows, slots), min(rows, VERIFY_ROWS) if drafts else 0
        cuts = max(self.wave, self.prefill_wave, self.widest_wave) - 1  # each adds an item
        prefill_items = spans + rows * self.group // PREFILL_QUERIES + cuts
        # However its queries fall into tiles, a span with drafts has at most an item for each row.
        decode_items = max(spans, verified) + cuts if self.decodes else 0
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
        decode = work.decode_items(short) if short else []
        prefill = work.prefill_items(long) if long else []

        counts = [row, len(writes) // 2, len(decode), len(prefill), len(row_indices), len(drafts)]
        tables = (counts, row_indices, drafts, writes, _joined(decode), _joined(prefill), rows)
        for section, values in zip(self._host, tables, strict=True):
            if values:
                struct.pack_into(f"{len(values)}i", section, 0, *values)
        extent = Extent(row, len(decode), len(prefill), len(row_indices), len(drafts))
        return extent, self.buffer[: self._sections[-1][0] + row * ROW.itemsize]


def _joined(items: list[tuple[int, ...]]) -> list[int]:
    values: list[int] = []
    for item in items:  # twice as fast as itertools.chain
        values += item
    return values
