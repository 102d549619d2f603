"""Whether launches may overlap on this card (programmatic dependent launch): only if a thousand replays of
the forward pass give the bits that it gives without.

The trial runs one rank's own kernels and no collective, so ranks cannot hang each other in it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ....gpu.device import upload_batch, upload_tables
from ....gpu.driver import DeviceError
from ....gpu.selfcheck.attention import random_format
from ....gpu.selfcheck.result_cache import SelfCheckResult
from ....gpu.spans import PAGE_TOKENS, Span
from ....gpu.trace import TracedCall
from ....models.decoder import Decoder

log = logging.getLogger(__name__)

REPLAYS, FULL_ROWS = 1000, 24  # of each step with up to so many tokens; a larger one gets fewer
PAGES = 3  # of each request
# One token; eight, with drafts, where the smallest GEMM may join the GEMVs; GEMMs, add_norm and prefill.
STEPS = (
    [Span(0, 130, 131, 0)],
    [Span(0, 60, 67, 0, drafts=(0,) * 6), Span(1, 130, 131, 0)],
    [Span(0, 130, 131, 0), Span(1, 50, 73, 0)],
)


def launches_of(decoder: Decoder) -> list[tuple[object, ...]]:
    """What a step does, as a key for what is cached about it."""
    return [(name, *(getattr(each, "shape", 0) for each in given)) for name, given, _ in decoder.trace(1)]


def overlap_is_safe(
    decoder: Decoder, kv_bits: Sequence[int], more_rows: Callable[[], Sequence[int]] = list
) -> bool:
    """Overlap is left off, for the caller to set. `more_rows` lists steps with kernels that STEPS lack."""
    device = decoder.device
    if not device.set_overlap(True):
        return False
    device.set_overlap(False)
    decoder = decoder.abridged()
    result = SelfCheckResult(device, f"overlap of {launches_of(decoder)} with {sorted(kv_bits)}")
    if result.passed_before():
        return True
    finding = _first_finding(decoder, kv_bits, [*STEPS, *map(_prompts, more_rows())])
    device.set_overlap(False)
    if finding:
        message = "WARNING: on %s, overlapped launches %s. Serving without them, which is slower. %s"
        log.warning(message, device.description, finding, "Please report this; --no-pdl skips the trial.")
        return False
    result.record_pass()
    return True


def _prompts(rows: int) -> list[Span]:
    most = PAGES * PAGE_TOKENS
    return [Span(slot, 0, min(rows - first, most), 0) for slot, first in enumerate(range(0, rows, most))]


def _first_finding(decoder: Decoder, kv_bits: Sequence[int], steps: Sequence[Sequence[Span]]) -> str | None:
    for index, spans in enumerate(steps):
        if sum(span.stop - span.start for span in spans) > decoder.capacity.rows:
            continue
        bits = sorted(kv_bits)[index % len(kv_bits) if index < len(STEPS) else 0]  # the fewest are tuned
        with decoder.device.scratch():
            try:
                finding = _Trial(decoder, spans, bits).finding()
            except DeviceError as error:  # caught here, so that the scratch memory is returned
                finding = f"cannot be run ({error})"
        if finding:
            return finding
    return None


class _Trial:
    """Two inputs take turns. With one, a kernel that read too early would find equal values."""

    def __init__(self, decoder: Decoder, spans: Sequence[Span], bits: int) -> None:
        self._device = device = decoder.device
        sizes, length = device.capacity, PAGES * PAGE_TOKENS
        shape, vocab = (2, len(spans), length), decoder.loaded.embedding.outputs
        self._tokens = np.random.default_rng(0).integers(vocab, size=shape, dtype=np.int32)
        pages = np.arange(len(spans) * PAGES).reshape(len(spans), PAGES)
        self._tables = upload_tables(device, self._tokens[0], pages)
        batch = upload_batch(device, spans, device.attention_work, PAGES)
        formats = [random_format(bits, sizes.kv_heads, sizes.head_size, PAGES)] * len(decoder.blocks)
        states = decoder.new_states(pages.size, length, formats)
        self._calls: list[TracedCall] = []
        self._hidden = decoder.traced(self._calls.append).forward(batch, self._tables, states)
        for *_, cache, _ in (call.arguments for call in self._calls if call.operation == "attend"):
            device.write(cache.pool, np.zeros(cache.pool.shape, cache.pool.dtype))

    def finding(self) -> str | None:
        device = self._device
        device.set_overlap(False)
        wanted = [self._run(turn, self._enqueue) for turn in range(2)]
        if wanted[0] == wanted[1]:
            return "cannot be tried, as two inputs give one result"
        device.set_overlap(True)
        graph = device.capture(self._enqueue)
        rows = len(self._hidden)
        for turn in range(REPLAYS if rows <= FULL_ROWS else max(REPLAYS * 8 // rows, 2)):
            if self._run(turn, graph.replay) != wanted[turn % 2]:
                return f"gave other bits in replay {turn + 1} of a step of {rows} tokens"
        return None

    def _run(self, turn: int, enqueue: Callable[[], None]) -> bytes:
        self._device.write(self._tables.tokens, self._tokens[turn % 2])
        enqueue()
        return self._device.read(self._hidden).tobytes()

    def _enqueue(self) -> None:
        for call in self._calls:
            call.enqueue()
