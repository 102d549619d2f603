"""Whether launches may overlap on this card (programmatic dependent launch): only if a thousand replays of
the forward pass give the bits that it gives without.

The trial runs one rank's own kernels and no collective, so ranks cannot hang each other in it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from itertools import cycle, islice, product

import numpy as np
from msgspec.structs import replace

from ....gpu.device import upload_batch, upload_tables
from ....gpu.driver import DeviceError
from ....gpu.lora import BASE
from ....gpu.selfcheck.attention import random_format_for
from ....gpu.selfcheck.result_cache import SelfCheckResult
from ....gpu.spans import PAGE_TOKENS, Span
from ....gpu.trace import TracedCall
from ....models.adapters.pool import AdapterPool
from ....models.blocks.attention import Attention
from ....models.blocks.latent_attention import LatentAttention
from ....models.blocks.step import StepAdapters
from ....models.decoder import Decoder

log = logging.getLogger(__name__)

REPLAYS = 1000  # of each of STEPS. Larger steps get fewer.
EDGE_ROWS = 64  # compared at each end of a step: the first blocks start early, and the last end late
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
    decoder: Decoder,
    kv_bits: Sequence[int],
    more_rows: Callable[[], Sequence[int]] = list,
    pool: AdapterPool | None = None,
) -> bool:
    """Overlap is left off, for the caller to set. `more_rows` lists steps with kernels that STEPS lack."""
    device = decoder.device
    if not device.set_overlap(True):
        return False
    device.set_overlap(False)
    decoder = decoder.abridged()
    claim = f"overlap of {launches_of(decoder)} with {sorted(kv_bits)}"
    if pool:
        claim += f" and {sorted({(each.a.shape, each.widths) for each in pool.for_step(1).loras.values()})}"
    result = SelfCheckResult(device, claim)
    if result.passed_before():
        return True
    finding = _first_finding(decoder, kv_bits, more_rows, pool)
    device.set_overlap(False)
    if finding:
        message = "WARNING: on %s, overlapped launches %s. Serving without them, which is slower. %s"
        log.warning(message, device.description, finding, "Please report this; --no-pdl skips the trial.")
        return False
    result.record_pass()
    return True


def most_states(rows: int) -> int:
    """The entries in a pool of recurrent states that a trial needs, if a step has at most so many rows."""
    return 1 + max(map(len, (*STEPS, _prompts(rows))))


def _prompts(rows: int) -> list[Span]:
    most = PAGES * PAGE_TOKENS
    return [Span(slot, 0, min(rows - first, most), 0) for slot, first in enumerate(range(0, rows, most))]


def _first_finding(
    decoder: Decoder, kv_bits: Sequence[int], more_rows: Callable[[], Sequence[int]], pool: AdapterPool | None
) -> str | None:
    """Only the fewest bits are tuned, so the further steps take those."""
    with decoder.device.scratch():
        try:
            sizes = more_rows()
        except DeviceError as error:
            return f"cannot be run ({error})"
    trials = [(spans, bits, REPLAYS) for spans, bits in zip(STEPS, cycle(sorted(kv_bits)))]
    trials += [(_prompts(rows), min(kv_bits), max(REPLAYS // max(rows // 8, 4), 2)) for rows in sizes]
    for (spans, bits, replays), own in product(trials, [None, pool] if pool else [None]):
        if (rows := sum(span.stop - span.start for span in spans)) > decoder.capacity.rows:
            continue
        adapters = _mixed_adapters(decoder, own, rows) if own else None
        with decoder.device.scratch():
            try:
                finding = _Trial(decoder, spans, bits, replays, adapters).finding()
            except DeviceError as error:  # caught here, so that the scratch memory is returned
                finding = f"cannot be run ({error})"
        if finding:
            return finding
    return None


def _mixed_adapters(decoder: Decoder, pool: AdapterPool, rows: int) -> StepAdapters:
    """The rows take each slot, and the base, in turn. The layers that are adapted need not be those that
    the trial runs, so each of its matrices borrows the adapters of one like it.
    """
    assert decoder.capacity.lora
    pool.begin_step([(slot, 1) for slot in islice(cycle([*range(decoder.capacity.lora.slots), BASE]), rows)])
    step, blocks = pool.for_step(rows), (block for layer in decoder.loaded.layers for block in layer)
    kinds = {id(matrix): (name, matrix.shape) for block in blocks for name, matrix in block.matrices.items()}
    alike = {kinds[matrix]: lora for matrix, lora in step.loras.items()}
    return step._replace(loras={matrix: alike[kind] for matrix, kind in kinds.items() if kind in alike})


class _Trial:
    """Two inputs take turns. With one, a kernel that read too early would find equal values.

    Every replay restores recurrent states from an entry that none writes, so that all start alike.
    """

    def __init__(
        self, decoder: Decoder, spans: Sequence[Span], bits: int, replays: int, adapters: StepAdapters | None
    ) -> None:
        self._device = device = decoder.device
        self._replays = replays
        length = PAGES * PAGE_TOKENS
        shape, vocab = (2, len(spans), length), decoder.loaded.embedding.outputs
        self._tokens = np.random.default_rng(0).integers(vocab, size=shape, dtype=np.int32)
        pages = np.arange(len(spans) * PAGES).reshape(len(spans), PAGES)
        self._tables = upload_tables(device, self._tokens[0], pages)
        restoring = [replace(span, restore=len(spans)) for span in spans]
        batch = upload_batch(device, restoring, device.attention_work, PAGES)
        caches = [
            block.config.shape
            for block in decoder.blocks
            if isinstance(block, Attention | LatentAttention) and not block.config.shares_kv
        ]
        formats = [random_format_for(each, bits, PAGES) for each in caches]
        states = decoder.new_states(pages.size, length, formats, len(spans) + 1)
        self._calls: list[TracedCall] = []
        self._hidden = decoder.traced(self._calls.append).forward(
            batch, self._tables, states, adapters=adapters
        )
        pools = [call.arguments[-2].pool for call in self._calls if call.operation.startswith("attend")]
        pools += [call.arguments[-2][-1:] for call in self._calls if call.operation == "delta_net"]
        for pool in pools:
            device.write(pool, np.zeros(pool.shape, pool.dtype))

    def finding(self) -> str | None:
        device = self._device
        device.set_overlap(False)
        wanted = [self._run(turn, self._enqueue) for turn in range(2)]
        if wanted[0] == wanted[1]:
            return "cannot be tried, as two inputs give one result"
        device.set_overlap(True)
        graph = device.capture(self._enqueue)
        for turn in range(self._replays):
            if self._run(turn, graph.replay) != wanted[turn % 2]:
                return f"gave other bits in replay {turn + 1} of a step of {len(self._hidden)} tokens"
        return None

    def _run(self, turn: int, enqueue: Callable[[], None]) -> bytes:
        self._device.write(self._tables.tokens, self._tokens[turn % 2])
        enqueue()
        ends = self._hidden[:EDGE_ROWS], self._hidden[EDGE_ROWS:][-EDGE_ROWS:]
        return b"".join(self._device.read(rows).tobytes() for rows in ends)

    def _enqueue(self) -> None:
        for call in self._calls:
            call.enqueue()
