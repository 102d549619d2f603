"""The runner's part of speculation: it verifies drafts on the device, wherever they came from.

Each slot's count of rejected drafts stays there. So the host can submit the next step as if there were none,
and the device moves that step's spans back (see `Span.slack`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from ...gpu.batch import Batch
from ...gpu.device import Array
from ...gpu.spans import VERIFY_ROWS, Limits, Span
from ...gpu.tables import Tables
from ...models.decoder import Decoder
from .graphs import Graphs, capture

Sample = Callable[[int, bool], None]  # enqueues the head and the sampler: so many samples, all plain or not


class Verifier:
    def __init__(
        self, decoder: Decoder, limits: Limits, batch: Batch[Array], tables: Tables[Array], samples: Array
    ) -> None:
        self._decoder, self._device, self._limits = decoder, decoder.device, limits
        self._batch, self._tables, self._samples = batch, tables, samples
        self._read = self._device.empty((len(batch.drafts),), np.int32)
        self.rejected = self._device.zeros((limits.slots,), np.int32)
        self._graphs: Graphs = {}  # by whether all the samples are plain

    def rewind(self, spans: Sequence[Span]) -> None:
        """Once their batch is written."""
        if any(span.slack for span in spans):
            self._device.rewind(self._batch, self.rejected, padded=self._limits.recurrent)

    def rewound(self, spans: Sequence[Span]) -> Sequence[Span]:
        """Where the device has moved them. It waits, if any may have moved."""
        if self._limits.recurrent or not any(span.slack for span in spans):
            return spans
        back = self._device.read(self.rejected).tolist()
        return [
            structs.replace(it, start=it.start - back[it.slot], stop=it.stop - back[it.slot]) for it in spans
        ]

    def read_tokens(self) -> Array:
        """Enqueue a copy of each row's token, since sampling writes over the drafts."""
        batch = replace(self._batch, rows=self._batch.rows[: len(self._read)])
        self._device.row_tokens(batch, self._tables, self._read)
        return self._read

    def run(self, sample: Sample, samples: int, plain: bool) -> None:
        """In place of `sample`, for a step with drafts."""
        if graph := self._graphs.get((plain, samples)):
            graph.replay()
        else:
            self._enqueue(sample, samples, plain)

    def capture_graphs(self, sample: Sample) -> None:
        top = min(self._limits.step_samples, self._limits.graph_rows, VERIFY_ROWS)
        self._graphs = capture(self._device, partial(self._enqueue, sample), (True, False), top)

    def drop_graphs(self) -> None:
        self._graphs = {}

    def _enqueue(self, sample: Sample, samples: int, plain: bool) -> None:
        read = self.read_tokens()
        sample(samples, plain)
        if self._decoder.is_sampler:
            self._device.accept(self._batch, read, self._samples, self.rejected)
        if self._limits.drafter:  # the host waits for its own drafts, so with those no rank rewinds
            self._decoder.broadcast(self.rejected)
