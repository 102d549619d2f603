"""Puts pictures' embeddings in the place of their placeholder tokens, in the step that reads them.

Nothing is stored for a request but its pixels. So chunks, preemption and prefix hits need no thought here: a
view is encoded whenever a span covers some of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...gpu.device import Array, Device
from ...gpu.spans import Span
from ...models.config import ModelConfig
from ...models.vision.encoder import Encoder
from ...models.weights import ModelWeights
from .ipc.messages import View, views_in


@dataclass(frozen=True, slots=True)
class Placing:
    view: View
    embeddings: slice  # of the view
    rows: slice  # of the step


class Pictures:
    def __init__(self, device: Device, config: ModelConfig, weights: ModelWeights) -> None:
        self._device, self.encoder = device, Encoder(device, config, weights)
        self._unread: dict[int, Sequence[View]] = {}  # by slot
        self._last: tuple[bytes, Array] | None = None  # so a view that a step cut in two is encoded once

    def admit(self, slot: int, views: Sequence[View]) -> None:
        self._unread.pop(slot, None)
        if views:
            self._unread[slot] = views

    def take(self, spans: Sequence[Span]) -> list[Placing]:
        """What a step needs. The views that it finishes are forgotten."""
        placings, row = [], 0
        for span in spans if self._unread else ():
            if views := self._unread.get(span.slot):
                for view in views_in(views, span.start, span.stop):
                    start, stop = max(view.start, span.start), min(view.stop, span.stop)
                    rows = slice(row + start - span.start, row + stop - span.start)
                    placings.append(Placing(view, slice(start - view.start, stop - view.start), rows))
                self.admit(span.slot, [view for view in views if view.stop > span.stop])
            row += span.stop - span.start
        return placings

    def place(self, placings: Sequence[Placing], residual: Array) -> None:
        for placing in placings:
            self._device.copy(self._encode(placing.view)[placing.embeddings], residual[placing.rows])

    def _encode(self, view: View) -> Array:
        if self._last is None or self._last[0] != view.digest:
            pixels = np.frombuffer(view.pixels, np.uint8).reshape(view.height, view.width, 3)
            self._last = view.digest, self.encoder.encode(pixels)
        return self._last[1]
