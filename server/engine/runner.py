"""The model runner. It turns a step's spans into work on a device: one copy in, two graphs, one copy out.

The graphs (CUDA graphs, on a GPU) are the forward pass and sampling. Grammar masks take one more copy,
between them. A step that reads an image launches its forward pass eagerly, with the image encoder in it.
A draft model or layer has its passes before the step (drafter.py), and verifier.py accepts drafts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.batch import BatchWriter, Extent
from ...gpu.device import upload
from ...gpu.kv_cache import KvFormat
from ...gpu.sampling import NO_BIAS, SAMPLE, Bias, Masks, Sampling
from ...gpu.spans import VERIFY_ROWS, DrafterCosts, Limits, Span, pages_for
from ...gpu.tables import BIAS, SETTINGS, MaskWriter, Tables, bias_row, is_plain, settings_row
from ...models.blocks.step import StepAdapters
from ...models.decoder import Decoder
from .drafter import Draft, Drafter
from .graphs import Graphs, buckets, capture
from .ipc.messages import ImageTile
from .pooling import Pooler
from .verifier import Verifier

if TYPE_CHECKING:
    from .adapters import ResidentAdapters
    from .images import ImageEmbedder
    from .positions import ImagePositions
    from .request import SlottedAdapter


@dataclass(frozen=True, slots=True)
class Pending:
    """A step in flight."""

    result: Callable[[], NDArray[Any]]  # waits for the step, and gives a SAMPLE for each sample in span order


class Runner:
    """Implements `StepRunner` for one rank. Its buffers are all allocated here, before any step."""

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        known_tokens: int,
        formats: Sequence[KvFormat],
        images: ImageEmbedder | None = None,
        adapters: ResidentAdapters | None = None,
        draft: Draft | None = None,
    ) -> None:
        self.decoder, self._images, self._adapters, self.draft = decoder, images, adapters, draft
        longrope = decoder.config.attention_blocks[0].rope.kind == "longrope"
        costs = DrafterCosts(draft.is_layer) if draft else None
        self.limits = replace(limits, recurrent=decoder.config.is_recurrent, longrope=longrope, drafter=costs)
        self.limits = replace(
            self.limits, recurrent_drafter=bool(draft and draft.decoder.config.is_recurrent)
        )
        self._device = device = decoder.device
        self._known_tokens = known_tokens
        entries = limits.slots + limits.snapshots
        self._states = decoder.new_states(
            limits.pages, limits.session_len, formats, entries, limits.window_pages
        )
        self.kv_bits = [format.bits for format in formats]
        slot_pages = pages_for(limits.session_len)
        self._masks = MaskWriter(limits.step_samples, decoder.capacity.vocab_size)
        self._mask_buffer = device.empty((self._masks.size,), np.int32)
        self._positions = _image_positions(decoder, limits)
        rope_starts = upload(device, np.zeros(limits.slots, np.int32)) if limits.short_prompt else None
        pages = device.empty((limits.slots * (2 if limits.window else 1), slot_pages), np.int32)
        # With a drafter, padding rows read past a slot's tokens, and a draft layer reads one token ahead.
        shape, size = (limits.slots, limits.session_len), limits.slots * limits.session_len
        tokens = device.zeros((size + 1,), np.int32) if draft else device.empty((size,), np.int32)
        self._tables = Tables(
            tokens[:size].reshape(*shape),
            pages,
            device.empty((limits.slots,), SETTINGS),
            device.empty((limits.slots,), BIAS),
            *self._masks.views(self._mask_buffer),
            rope_starts=self._positions.rope_starts if self._positions else rope_starts,
            window_pages=pages[limits.slots :] if limits.window else None,
        )
        self._write_masks(None)
        self._filtering: set[int] = set()  # slots that are not plain: they need top-k, top-p or top tokens
        room = self._max_extent(limits.step_tokens, limits.step_samples)
        self._writer = BatchWriter(room, slot_pages, limits)
        self._buffer = upload(device, self._writer.buffer)
        self._batch = self._writer.views(self._buffer)
        self._samples = device.empty((limits.step_samples,), SAMPLE)
        self._pooler = Pooler(decoder, limits.slots) if decoder.config.pooling else None
        self.verifier: Verifier | None = None
        self._drafter: Drafter | None = None
        if limits.drafts:
            self.verifier = Verifier(decoder, self.limits, self._batch, self._tables, self._samples)
        if draft and self.verifier:
            shared = self._tables, tokens[1:].reshape(*shape), self.verifier.rejected
            self._drafter = Drafter(device, draft, limits, known_tokens, *shared)
        self._to_sample = 0, True, False  # the last `forward`'s samples, if all are plain, if it has drafts
        self._forward_graphs: Graphs = {}  # by whether the step has prefill items, and its rows
        self._adapted_graphs: Graphs = {}  # the same, for steps in which some row has a LoRA adapter
        self._sample_graphs: Graphs = {}  # by whether all its samples are plain, and their number

    def admit(
        self,
        slot: int,
        tokens: Sequence[int],
        prompt_len: int,
        pages: Sequence[int],
        sampling: Sampling,
        bias: Bias = NO_BIAS,
        tiles: Sequence[ImageTile] = (),
        window_pages: Sequence[int] = (),
        adapter: SlottedAdapter | None = None,
    ) -> None:
        """Fill a slot with a request's tokens so far, and the pages that it found in the prefix cache.

        Its `window_pages` are for the same positions as the last of its `pages`.
        """
        write, tables, bias = self._device.write, self._tables, bias.within(self._known_tokens)
        write(tables.tokens[slot][: len(tokens)], np.array(tokens, np.int32))
        write(tables.pages[slot][: len(pages)], np.array(pages, np.int32))
        if tables.window_pages is not None:
            last = np.array(window_pages or self.limits.ring(pages), np.int32)
            write(tables.window_pages[slot][len(pages) - len(last) : len(pages)], last)
        write(tables.settings[slot : slot + 1], settings_row(sampling, prompt_len, bias))
        if tables.biases is not None and (bias.added or bias.banned):
            write(tables.biases[slot : slot + 1], bias_row(bias))
        if self._positions:
            self._positions.admit(slot, tiles)
        elif tables.rope_starts is not None:
            start = self.limits.rope_table_for(prompt_len, len(tokens)) * self.limits.session_len
            write(tables.rope_starts[slot : slot + 1], np.array([start], np.int32))
        if is_plain(sampling):
            self._filtering.discard(slot)
        else:
            self._filtering.add(slot)
        if self._drafter:
            self._drafter.admit(slot)
        if self._adapters:
            self._adapters.admit(slot, adapter)
        if self._images:
            self._images.admit(slot, [tile for tile in tiles if tile.pixels])
        elif tiles:
            raise ValueError("this model has no encoder for images")

    def encode_ahead(self, slot: int, share: float) -> None:
        """Enqueue the encoder's work on a slot's next tile, up to this share of it."""
        assert self._images
        self._images.encode_ahead(slot, share)

    def run_drafter(self, passes: Sequence[Sequence[Span]], spans: Sequence[Span]) -> None:
        """Enqueue the passes that store the drafts of these spans in their slots."""
        assert self._drafter
        self._drafter.run(passes, spans, self._all_plain)

    def submit(self, spans: Sequence[Span]) -> Pending:
        """Enqueue a step, and return without waiting. Two steps may be pending."""
        self.forward(spans)
        return self.sample(None)

    def embed(self, spans: Sequence[Span]) -> Pending:
        """As `submit`, but each sample is its prompt's embedding, as a row of float32."""
        assert self._pooler
        self.forward(spans)
        return Pending(self._pooler.pool(spans) if self.decoder.is_sampler else partial(np.empty, 0))

    def forward(self, spans: Sequence[Span]) -> None:
        """Enqueue a step's forward pass. `sample` must be the next call."""
        self._run_forward(spans, self._write_batch(spans))

    def forward_and_read(self, spans: Sequence[Span]) -> Pending:
        """`forward`, for a step small enough to have drafts. The result is each row's token."""
        assert self.verifier
        extent = self._write_batch(spans)
        read = self._device.start_read(self.verifier.read_tokens()[: extent.rows])
        self._run_forward(spans, extent)
        return Pending(read)

    def sample(self, masks: Masks | None) -> Pending:
        samples, plain, verifies = self._to_sample
        if masks or self._masks.in_use:
            self._write_masks(masks)
        if verifies and self.verifier:
            self.verifier.run(self._sample, samples, plain)
        elif graph := self._sample_graphs.get((plain, samples)):
            graph.replay()
        elif samples:
            self._sample(samples, plain)
        return Pending(self._device.start_read(self._samples[: samples if self.decoder.is_sampler else 0]))

    def read_logits(self, samples: int) -> NDArray[np.float32]:
        """Wait for the last step, and return the logits of its samples."""
        return self.decoder.read_logits(samples if self.decoder.is_sampler else 0)

    def capture_graphs(self) -> None:
        limits = self.limits

        def own(enqueue: Callable[[int, bool], None], kinds: Sequence[bool], top: int) -> Graphs:
            return capture(self._device, enqueue, kinds, min(top, limits.graph_rows))

        # Ranks may differ on whether a step has prefill items, and must still pad it to the same size.
        rows = max(limits.slots, VERIFY_ROWS if limits.drafts else 0)
        decode_rows = next((size for size in buckets(limits.step_tokens) if size >= rows), limits.step_tokens)
        decodes = self._device.attention_work.decodes

        def capture_forward(adapted: bool) -> Graphs:
            enqueue = partial(self._forward_padded, adapted=adapted)
            graphs = own(enqueue, [False], decode_rows) if decodes else {}
            return graphs | own(enqueue, [True], limits.step_tokens)

        self._forward_graphs = capture_forward(adapted=False)
        self._adapted_graphs = capture_forward(adapted=True) if self._adapters else {}
        self._sample_graphs = own(self._sample, (True, False), limits.step_samples)
        if self.verifier:
            self.verifier.capture_graphs(self._sample)
        if self._drafter:
            self._drafter.capture_graphs()

    def drop_graphs(self) -> None:
        self._forward_graphs, self._adapted_graphs, self._sample_graphs = {}, {}, {}
        if self.verifier:
            self.verifier.drop_graphs()
        if self._drafter:
            self._drafter.drop_graphs()

    def _write_batch(self, spans: Sequence[Span]) -> Extent:
        extent, message = self._writer.write(spans, self._device.attention_work)
        self._device.write(self._buffer[: len(message)], message)
        if self.verifier:
            self.verifier.rewind(spans)
        return extent

    def _run_forward(self, spans: Sequence[Span], extent: Extent) -> None:
        if self._positions:
            self._positions.advance(spans)
        adapted = self._adapters is not None and self._adapters.begin_step(spans)
        graphs = self._adapted_graphs if adapted else self._forward_graphs
        if self._images and (placements := self._images.take(spans)):
            tables, states, place = self._tables, self._states, partial(self._images.place, placements)
            if self._positions:
                moved = self.verifier.rewound(spans) if self.verifier else spans
                tables, states = self._positions.for_step(moved, tables, states)
            self._forward(extent, adapted, tables, states, place)
        elif graph := graphs.get((extent.mixed, extent.rows)):
            graph.replay()
        else:
            self._forward(extent, adapted)
        self._to_sample = extent.samples, self._all_plain(spans), extent.drafts > 0

    def _max_extent(self, rows: int, samples: int = 0) -> Extent:
        """The largest extent of a step with so many rows."""
        work, limits = self._device.attention_work, self.limits
        return work.most(rows, limits.slots, samples, drafts=limits.drafts > 0)

    def _write_masks(self, masks: Masks | None) -> None:
        message = self._masks.write(masks)
        self._device.write(self._mask_buffer[: len(message)], message)

    def _lora(self, extent: Extent, adapted: bool) -> StepAdapters | None:
        return self._adapters.pool.for_step(extent.rows) if self._adapters and adapted else None

    def _forward(self, extent: Extent, adapted: bool, *given: Any) -> None:
        """A step with images is `given` its own tables and states, and what places their embeddings."""
        batch, (tables, states, place) = extent.of(self._batch), given or (self._tables, self._states, None)
        hidden = self.decoder.forward(batch, tables, states, place, self._lora(extent, adapted))
        if self._drafter:
            self._drafter.keep(batch, hidden)

    def _all_plain(self, spans: Sequence[Span]) -> bool:
        filtering = self._filtering
        return not (filtering and any(span.slot in filtering for span in spans if span.samples))

    def _forward_padded(self, rows: int, mixed: bool, *, adapted: bool) -> None:
        extent = self._max_extent(rows)
        self._forward(extent if mixed else extent.without_prefill(), adapted)

    def _sample(self, samples: int, plain: bool) -> None:
        batch = replace(self._batch, row_indices=self._batch.row_indices[:samples])
        logits = self.decoder.logits(batch)
        if self.decoder.is_sampler:
            self.decoder.device.sample(  # not `_device`, so that a traced decoder records it
                batch, self._tables, logits, self._samples, known=self._known_tokens, plain=plain
            )


def _image_positions(decoder: Decoder, limits: Limits) -> ImagePositions | None:
    if not (decoder.config.vision and decoder.config.vision.dynamic):
        return None
    from .positions import ImagePositions

    return ImagePositions(decoder.device, decoder.config, limits)
