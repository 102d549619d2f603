"""An embedding model's output: each prompt's final hidden states, pooled. It takes the place of sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ...gpu.spans import Span
from ...models.decoder import Decoder


class Pooler:
    """The device adds up each span's rows, and the host the spans of a prompt that was chunked.

    Only the direction of an embedding matters, so a mean is left as a sum. It needs every position, so it
    cannot go with the prefix cache.
    """

    def __init__(self, decoder: Decoder, slots: int) -> None:
        self._decoder, self._mean = decoder, decoder.config.pooling == "mean"
        shape = (slots, decoder.config.hidden)
        self._ranges = decoder.device.empty((slots, 2), np.int32)
        self._pooled = decoder.device.empty(shape, np.float32)
        self._sums = np.zeros(shape, np.float32)  # of each slot's prompt so far

    def pool(self, spans: Sequence[Span]) -> Callable[[], NDArray[np.float32]]:
        """After the forward pass. The result waits for it, and has a row for each span with a sample."""
        device, count = self._decoder.device, len(spans)
        lengths = [span.stop - span.start for span in spans]
        ends = zip(lengths, accumulate(lengths), strict=True)
        ranges = [(end - (length if self._mean else 1), end) for length, end in ends]
        device.write(self._ranges[:count], np.array(ranges, np.int32))
        self._decoder.pool(self._ranges[:count], self._pooled[:count])
        read = device.start_read(self._pooled[:count])

        def result() -> NDArray[np.float32]:
            for span, pooled in zip(spans, read(), strict=True):
                earlier = self._sums[span.slot] if self._mean and span.start else 0
                self._sums[span.slot] = earlier + pooled
            return self._sums[[span.slot for span in spans if span.samples]]

        return result
