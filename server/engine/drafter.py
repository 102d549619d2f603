"""Runs the passes of a draft model, or of a draft layer (MTP: DeepSeek-AI, 2024, arXiv:2412.19437).

A pass is a small step: one copy in and two graphs, with no copy out. It samples with the request's own
settings and noise, so its draw is the target's wherever their logits are close. The sampler stores that token
in the slot, where the next pass and then the target find it. draft_planner.py plans the passes.

A draft layer's row i reads token i + 1 and the target's hidden state at i, and drafts token i + 2. The hidden
states are paged like the KV cache. Past the target's last, each pass stores its own for the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...gpu.batch import Batch, BatchWriter, Extent
from ...gpu.device import Array, Device, upload
from ...gpu.kv_cache import KvFormat
from ...gpu.sampling import SAMPLE
from ...gpu.spans import PAGE_TOKENS, VERIFY_ROWS, Limits, Span, pages_for
from ...gpu.tables import Tables
from ...models.decoder import Decoder
from .graphs import Graphs, capture


class Draft(NamedTuple):
    """A draft model or a draft layer. Its KV cache never uses a window pool."""

    decoder: Decoder
    formats: Sequence[KvFormat]
    is_layer: bool


class Drafter:
    """Its KV cache has the target's pages, so the two share a page table and a prefix cache."""

    def __init__(
        self,
        device: Device,
        draft: Draft,
        limits: Limits,
        known: int,
        tables: Tables[Array],
        next_tokens: Array,
        rejected: Array,
    ) -> None:
        """`next_tokens` is the table of tokens from its second on, and `rejected` is `Device.accept`'s."""
        self._device, self._decoder, self._limits, self._rejected = device, draft.decoder, limits, rejected
        config = draft.decoder.config
        self._known = min(known, config.vocab_size)
        self._states = draft.decoder.new_states(limits.pages, limits.session_len, draft.formats)
        # The slots' offsets serve it only to pick one of RoPE's two tables. It knows nothing of images.
        same_rope = 0 < limits.short_prompt == config.short_prompt
        rope_starts = tables.rope_starts if same_rope else None
        self._tables = replace(tables, mask_of=None, masks=None, window_pages=None, rope_starts=rope_starts)
        self._layer_tables = replace(self._tables, tokens=next_tokens)
        samples = min(limits.step_samples, VERIFY_ROWS)
        room = self._max_extent(limits.step_tokens, samples)
        self._writer = BatchWriter(room, pages_for(limits.session_len), recomputes=True)
        self._buffer = upload(device, self._writer.buffer)
        self._batch = self._writer.views(self._buffer)
        self._samples = device.empty((samples,), SAMPLE)
        self._pool: Array | None = None  # of hidden states
        if draft.is_layer:
            dtype = np.float32 if device.kv_dtype == np.float32 else ml_dtypes.bfloat16
            self._pool = device.empty((limits.pages, PAGE_TOKENS, config.hidden), dtype)
            self._hidden = device.empty((limits.step_tokens, config.hidden), np.float32)
            self._one_ahead = upload(device, np.full(limits.slots, -1, np.int32))
        self._pads = draft.is_layer or config.is_recurrent  # its first pass: see `_forward`
        self._forward_graphs: Graphs = {}  # by whether it is such a pass
        self._sample_graphs: Graphs = {}  # by whether all the samples are plain

    def admit(self, slot: int) -> None:
        self._device.write(self._rejected[slot : slot + 1], np.zeros(1, np.int32))

    def keep(self, batch: Batch[Array], hidden: Array) -> None:
        """Enqueue a copy of the target's hidden states, if they will be needed."""
        if self._pool is not None:
            self._device.hidden_states(batch, self._tables, hidden, self._pool, storing=True)

    def run(
        self,
        passes: Sequence[Sequence[Span]],
        spans: Sequence[Span],
        all_plain: Callable[[Sequence[Span]], bool],
    ) -> None:
        """Enqueue the passes before a step, whose `spans` bring the pages that they need."""
        if not any(span.slack for span in spans):  # the counts are those of an earlier step
            self._device.write(self._rejected, np.zeros(len(self._rejected), np.int32))
        for span in spans:
            if span.new_pages:
                own = self._tables.pages[span.slot][: pages_for(span.stop)][-len(span.new_pages) :]
                self._device.write(own, np.array(span.new_pages, np.int32))
        first = True
        for each in passes:
            self._run_pass(each, first=first, plain=all_plain(each))
            first = not each[0].samples

    def capture_graphs(self) -> None:
        limits, own = self._limits, partial(capture, self._device)
        rows = min(limits.step_tokens, limits.graph_rows, VERIFY_ROWS)
        self._forward_graphs = own(self._forward_padded, sorted({False, self._pads}), rows)
        self._sample_graphs = own(self._sample, (True, False), min(rows, len(self._samples)))

    def drop_graphs(self) -> None:
        self._forward_graphs, self._sample_graphs = {}, {}

    def _run_pass(self, spans: Sequence[Span], *, first: bool, plain: bool) -> None:
        """The `first` that samples in a step, and any before it, read no drafts."""
        extent, message = self._writer.write(spans, self._decoder.device.attention_work)
        self._device.write(self._buffer[: len(message)], message)
        first = first and self._pads
        # A pass that only catches up may have prefill items, which the graphs lack.
        if extent.samples and (graph := self._forward_graphs.get((first, extent.rows))):
            graph.replay()
        else:
            self._forward(extent, first)
        if graph := self._sample_graphs.get((plain, extent.samples)):
            graph.replay()
        elif extent.samples:
            self._sample(extent.samples, plain)

    def _max_extent(self, rows: int, samples: int = 0) -> Extent:
        return self._decoder.device.attention_work.most(rows, self._limits.slots, samples)

    def _forward_padded(self, rows: int, first: bool) -> None:
        extent = self._max_extent(rows)
        self._forward(extent.without_prefill() if extent.decode_items[0] else extent, first)

    def _forward(self, extent: Extent, first: bool) -> None:
        # A padded pass starts where its last step's ended, and takes as many rows as were accepted.
        self._device.rewind(self._batch, self._rejected, padded=first)
        batch = extent.of(self._batch)
        if self._pool is None:
            self._decoder.forward(batch, self._tables, self._states)
            return
        hidden = self._hidden[: extent.rows]
        self._device.hidden_states(batch, self._tables, hidden, self._pool, storing=False)
        self._decoder.forward(batch, self._layer_tables, self._states, hidden=hidden, own=not first)

    def _sample(self, samples: int, plain: bool) -> None:
        batch, decoder = replace(self._batch, row_indices=self._batch.row_indices[:samples]), self._decoder
        logits = decoder.logits(batch)
        if self._pool is not None:  # its row i stands for the target's i + 1
            self._device.rewind(batch, self._one_ahead, padded=False)
            self._device.hidden_states(
                batch, self._tables, decoder.residual, self._pool, storing=True, sampled=True
            )
        if decoder.is_sampler:
            decoder.device.sample(batch, self._tables, logits, self._samples, known=self._known, plain=plain)
