"""What the host tells the device about a step, in one buffer. Mirrored in cuda_src/common/batch.cuh."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, repeat
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .spans import MAX_DRAFTS, PAGE_TOKENS, VERIFY_ROWS, Limits, Span, pages_for
from .splits import split_contexts

if TYPE_CHECKING:  # a TypeVar has a default only from Python 3.13
    import typing_extensions

    A = typing_extensions.TypeVar("A", default=Any)
else:
    A = TypeVar("A")  # a device's array type

PREFILL_QUERIES = 128  # in one prefill item, unless a shape has its own number
MAX_DECODE_GROUP = 16  # the same for a decode item
MAX_DECODE_TOKENS = 2 * MAX_DRAFTS + 1  # in a span that decodes: accepted drafts, a token, and new drafts
CHUNK_TOKENS = 32  # the chunked delta net cuts a span at the positions that are multiples of this
ANY_LENGTH = 1 << 30


def _integers(fields: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int32) for name in fields.split()])


COUNTS = _integers(
    "rows page_writes decode_items prefill_items samples drafts recurrent_items chunked_items chunks"
)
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
STATE_ITEM = _integers("row start tokens kept source slot snapshot snapshot_tokens")
CHUNK = _integers("item first tokens")
_COUNT_FIELDS, _STATE_FIELDS = COUNTS.itemsize // 4, STATE_ITEM.itemsize // 4


@dataclass(frozen=True, slots=True)
class Batch(Generic[A]):
    """Views of the buffer. Their lengths size the launches, and `counts` says how much of each is live."""

    counts: A  # a COUNTS for each shape of attention. They differ only in its items.
    row_indices: A  # the row of each sample
    drafts: A  # int32, for the first rows: the draft that each reads, or -1 for its slot's token
    page_writes: A
    decode_items: tuple[A, ...]  # for each shape
    prefill_items: tuple[A, ...]
    recurrent_items: A  # a STATE_ITEM for each span that the delta net takes token by token
    chunked_items: A  # and for each that it takes chunk by chunk
    chunks: A
    rows: A


@dataclass(slots=True)  # not frozen, which would cost each step a microsecond
class Extent:
    """How much of each table a step uses, or how much a graph allows for."""

    rows: int
    decode_items: tuple[int, ...]
    prefill_items: tuple[int, ...]
    samples: int
    drafts: int = 0
    recurrent_items: int = 0
    chunked_items: int = 0
    chunks: int = 0

    @property
    def mixed(self) -> bool:
        """Whether it has prefill items. All shapes have some, or none has."""
        return self.prefill_items[0] > 0

    def without_prefill(self) -> Extent:
        return replace(self, prefill_items=(0,) * len(self.prefill_items))

    def of(self, batch: Batch) -> Batch:
        mixed = self.mixed  # a span that is chunked is too long for decode attention
        return replace(
            batch,
            rows=batch.rows[: self.rows],
            decode_items=_first(batch.decode_items, self.decode_items),
            prefill_items=_first(batch.prefill_items, self.prefill_items),
            row_indices=batch.row_indices[: self.samples],
            drafts=batch.drafts[: self.drafts],
            recurrent_items=batch.recurrent_items[: self.recurrent_items],
            chunked_items=batch.chunked_items[: self.chunked_items * mixed],
            chunks=batch.chunks[: self.chunks * mixed],
        )


@dataclass(frozen=True, slots=True)
class ShapeWork:
    """How spans become the work items of one shape of attention. An item is a block's, for each KV head."""

    group: int  # query heads for each KV head
    wave: int  # the decode items that would just fill the card; with 1, no context is split
    prefill_wave: int = 1  # the same for prefill items
    widest_wave: int = 1  # of any work that may take this one's place, in the same buffers and graphs
    decode_queries: int = MAX_DECODE_GROUP  # in an item
    prefill_queries: int = PREFILL_QUERIES
    window: int | None = None  # items leave out the pages that lie behind it
    decodes: bool = True  # whether the shape has a decode kernel

    def __str__(self) -> str:
        return f"waves of {self.wave} decode and {self.prefill_wave} prefill items"

    def decode_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Each span comes with its first row. A tuple has DECODE_ITEM's fields, with its int16 in pairs."""
        whole: list[tuple[int, ...]] = []
        window, lone = self.window, self.group <= self.decode_queries
        for row, span in spans:
            start = span.start
            first = max(start - span.slack + 1 - window, 0) // PAGE_TOKENS if window else 0
            if span.stop == start + 1 and lone:
                whole.append((row, span.slot, start, first, start // PAGE_TOKENS + 1, 0, WHOLE, 1))
                continue
            tokens, pages = span.stop - start, pages_for(span.stop)
            for query in range(0, tokens * self.group, self.decode_queries):
                whole.append((row, span.slot, start, first, pages, 0, WHOLE, tokens | query << 16))
        lengths = [item[4] - item[3] for item in whole] if window else [item[4] for item in whole]
        order, cut = split_contexts(tuple(lengths), self.wave)
        items = [whole[context] for context in order]
        for index, first, stop, before, split, splits in cut:
            row, slot, start, behind, _, _, _, queries = items[index]
            first, stop = behind + first, behind + stop
            items[index] = (row, slot, start, first, stop, before, split | splits << 16, queries)
        return items

    def prefill_items(self, spans: Sequence[tuple[int, Span]]) -> list[tuple[int, ...]]:
        """Each span comes with its first row. A tile's context ends with the last of its own tokens."""
        whole: list[tuple[int, ...]] = []
        window, group, queries = self.window, self.group, self.prefill_queries
        for row, span in spans:
            start, tokens = span.start, span.stop - span.start
            for query in range(0, tokens * group, queries):
                earliest = start - span.slack + query // group
                first = max(earliest + 1 - window, 0) // PAGE_TOKENS if window else 0
                pages = (start + min((query + queries - 1) // group, tokens - 1)) // PAGE_TOKENS + 1
                whole.append((row, span.slot, start, tokens, query, first, pages, 0, 0, 1))
        order, cut = split_contexts(tuple([item[6] - item[5] for item in whole]), self.prefill_wave)
        items = [whole[context] for context in order]
        for index, first, stop, before, split, splits in cut:
            item = items[index]
            items[index] = (*item[:5], item[5] + first, item[5] + stop, before, split, splits)
        return items

    def most(self, rows: int, spans: int, verified: int) -> tuple[int, int]:
        """Decode and prefill items. No step with drafts has more rows than `verified`."""
        cuts = max(self.wave, self.prefill_wave, self.widest_wave) - 1  # each adds an item
        # However its queries fall into tiles, a span with drafts has no more items than its rows would alone.
        decode_items = max(spans, verified) * -(-self.group // self.decode_queries)
        return decode_items + cuts, spans + rows * self.group // self.prefill_queries + cuts


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """How spans become work items. A span goes to the same kind of kernel in every shape."""

    shapes: tuple[ShapeWork, ...]  # as in `Capacity.attention`
    use_decode: bool = True  # the prefill kernel is slower for one token, but takes any span
    recurrent_tokens: int = 0  # the delta net chunks a longer span; 0 if the model has no recurrent state
    decodes: bool = field(init=False)  # whether a span of one token, with any drafts, is for a decode kernel

    def __post_init__(self) -> None:
        object.__setattr__(self, "decodes", self.use_decode and all(each.decodes for each in self.shapes))

    def __str__(self) -> str:
        return "; ".join(map(str, self.shapes))

    def with_waves(self, **changes: Any) -> AttentionWork:
        """With these fields of every shape's work replaced."""
        return replace(self, shapes=tuple(replace(each, **changes) for each in self.shapes))

    def whole_prefills(self) -> AttentionWork:
        """Every span goes to the prefill kernel, and none is split."""
        return replace(self, use_decode=False).with_waves(prefill_wave=1)

    def most(self, rows: int, slots: int, samples: int, *, drafts: bool = True) -> Extent:
        """Room for any step of this size, or for any that has no drafts."""
        spans, verified = min(rows, slots), min(rows, VERIFY_ROWS) if drafts else 0
        decode, prefill = zip(*(each.most(rows, spans, verified) for each in self.shapes), strict=True)
        extent = Extent(rows, decode if self.decodes else (0,) * len(decode), prefill, samples, verified)
        if not self.recurrent_tokens:
            return extent
        chunked = min(spans, rows // (self.recurrent_tokens + 1))
        chunks = rows // CHUNK_TOKENS + 2 * chunked if chunked else 0  # a span's first and last may be short
        return replace(extent, recurrent_items=spans, chunked_items=chunked, chunks=chunks)

    def state_items(self, spans: Sequence[Span]) -> tuple[list[int], list[int], list[int]]:
        """The recurrent items, the chunked items and their chunks, each with its fields laid end to end."""
        recurrent: list[int] = []
        chunked: list[int] = []
        chunks: list[int] = []
        row = 0
        for span in spans:
            start, tokens = span.start, span.stop - span.start
            source = -1 if start == 0 else span.slot if span.restore < 0 else span.restore
            kept, early = tokens - len(span.drafts), 0 if span.snapshot < 0 else span.snapshot_at - start
            item = (row, start, tokens, kept, source, span.slot, span.snapshot, early)
            row += tokens
            if tokens <= self.recurrent_tokens or span.drafts or span.slack:
                recurrent += item
                continue
            cuts = range(CHUNK_TOKENS - start % CHUNK_TOKENS, tokens, CHUNK_TOKENS)
            for first, stop in pairwise((0, *cuts, tokens)):
                chunks += (len(chunked) // _STATE_FIELDS, first, stop - first)
            chunked += item
        return recurrent, chunked, chunks


class BatchWriter:
    """Lays out steps in a host buffer, for one copy to the device."""

    def __init__(
        self, room: Extent, slot_pages: int, limits: Limits | None = None, *, recomputes: bool = False
    ) -> None:
        """It needs the `limits` only if they have a window pool. A drafter `recomputes` accepted drafts."""
        self._recomputes = recomputes
        self._windows = limits if limits and limits.window else None
        self._slot_pages, self._verify_rows = slot_pages, room.drafts
        self._sections: list[tuple[int, int, np.dtype[Any]]] = []
        self._shapes = len(room.decode_items)
        spans, end = room.decode_items[0] or room.prefill_items[0], 0  # each span has an item
        for count, dtype in (
            (self._shapes, COUNTS),
            (room.samples, np.dtype(np.int32)),
            (room.drafts, np.dtype(np.int32)),
            (min(room.rows, spans + room.rows // PAGE_TOKENS) * (2 if self._windows else 1), PAGE_WRITE),
            *((count, DECODE_ITEM) for count in room.decode_items),
            *((count, PREFILL_ITEM) for count in room.prefill_items),
            (room.recurrent_items, STATE_ITEM),
            (room.chunked_items, STATE_ITEM),
            (room.chunks, CHUNK),
            (room.rows, ROW),
        ):
            start = -(-end // 16) * 16
            end = start + count * dtype.itemsize
            self._sections.append((start, end, dtype))
        self.buffer = np.zeros(end, np.uint8)
        self._host = self._tables([self.buffer[start:stop].data for start, stop, _ in self._sections])

    def views(self, buffer: Any) -> Batch:
        """The tables within this buffer, or within its copy on a device."""
        return self._tables([buffer[start:stop].view(dtype) for start, stop, dtype in self._sections])

    def _tables(self, sections: list[Any]) -> Batch:
        middle, stop = 4 + self._shapes, 4 + 2 * self._shapes
        return Batch(
            *[*sections[:4], tuple(sections[4:middle]), tuple(sections[middle:stop]), *sections[stop:]]
        )

    def write(self, spans: Sequence[Span], work: AttentionWork) -> tuple[Extent, NDArray[np.uint8]]:
        """What the step uses, and the part of the buffer that must be sent."""
        rows: list[int] = []  # like `writes`, pairs laid end to end
        row_indices: list[int] = []
        writes: list[int] = []
        drafts: list[int] = []
        short: list[tuple[int, Span]] = []
        long: list[tuple[int, Span]] = []
        row, decodes = 0, work.decodes
        # A recurrent model recomputes accepted drafts. In a step as small as one with drafts, they decode.
        recomputes = self._recomputes or work.recurrent_tokens
        verifies = recomputes and sum(span.stop - span.start for span in spans) <= self._verify_rows
        longest = MAX_DECODE_TOKENS if verifies else 1
        for span in spans:
            length = span.stop - span.start
            (short if decodes and (length <= longest or length == 1 + len(span.drafts)) else long).append(
                (row, span)
            )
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
                if limits := self._windows:
                    pages = span.new_window_pages or limits.ring(span.new_pages)
                    writes += chain.from_iterable(enumerate(pages, first + limits.slots * self._slot_pages))

        host, recurrent_items, chunked_items, chunk_count = self._host, 0, 0, 0
        if work.recurrent_tokens:
            recurrent, chunked, chunks = work.state_items(spans)
            recurrent_items = _put(host.recurrent_items, recurrent) // _STATE_FIELDS
            chunked_items = _put(host.chunked_items, chunked) // _STATE_FIELDS
            chunk_count = _put(host.chunks, chunks) // 3
        _put(host.rows, rows)
        page_writes, samples = _put(host.page_writes, writes) // 2, _put(host.row_indices, row_indices)
        rest = (samples, _put(host.drafts, drafts), recurrent_items, chunked_items, chunk_count)

        counts: list[int] = []
        for shape, own in enumerate(work.shapes):
            decode = _put_items(host.decode_items[shape], own.decode_items(short)) if short else 0
            prefill = _put_items(host.prefill_items[shape], own.prefill_items(long)) if long else 0
            counts += (row, page_writes, decode, prefill, *rest)
        _put(host.counts, counts)
        extent = Extent(row, tuple(counts[2::_COUNT_FIELDS]), tuple(counts[3::_COUNT_FIELDS]), *rest)
        return extent, self.buffer[: self._sections[-1][0] + row * ROW.itemsize]


def _put(table: memoryview, values: list[int]) -> int:
    if values:
        struct.pack_into(f"{len(values)}i", table, 0, *values)
    return len(values)


def _put_items(table: memoryview, items: list[tuple[int, ...]]) -> int:
    values: list[int] = []
    for item in items:  # twice as fast as itertools.chain
        values += item
    _put(table, values)
    return len(items)


def _first(tables: tuple[Any, ...], counts: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(table[:count] for table, count in zip(tables, counts, strict=True))
