"""Replaces placeholder tokens with image embeddings, in the step that reads them.

Nothing is stored for a request but its pixels. So chunked prefill, preemption and prefix hits need no
special case: a tile is encoded whenever a span overlaps it. The scheduler may have a large one begun
in the steps before that, a few layers in each.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Device
from ...gpu.spans import Span
from ...models.config import ModelConfig
from ...models.vision.encoder import Encoder
from ...models.weights import ModelWeights
from .ipc.messages import ImageTile, tiles_in

TilePlacement = tuple[ImageTile, slice, slice]  # a tile, some of its embeddings, and their rows in the step


class ImageEmbedder:
    def __init__(self, device: Device, config: ModelConfig, weights: ModelWeights) -> None:
        self._device, self.encoder = device, Encoder(device, config, weights)
        self._unread: dict[int, Sequence[ImageTile]] = {}  # by slot
        self._last: tuple[bytes, Array] | None = None  # so a tile that two steps share is encoded once
        self._begun: dict[bytes, int] = {}  # for the one tile that the tower holds, its layers so far

    def admit(self, slot: int, tiles: Sequence[ImageTile]) -> None:
        self._unread.pop(slot, None)
        if tiles:
            self._unread[slot] = tiles

    def take(self, spans: Sequence[Span]) -> list[TilePlacement]:
        """Where a step needs embeddings. The tiles that it finishes are dropped."""
        placements, row = [], 0
        for span in spans if self._unread else ():
            if tiles := self._unread.get(span.slot):
                for tile in tiles_in(tiles, span.start, span.stop):
                    start, stop = max(tile.start, span.start), min(tile.stop, span.stop)
                    rows = slice(row + start - span.start, row + stop - span.start)
                    placements.append((tile, slice(start - tile.start, stop - tile.start), rows))
                self.admit(span.slot, [tile for tile in tiles if tile.stop > span.stop])
            row += span.stop - span.start
        return placements

    def encode_ahead(self, slot: int, share: float) -> None:
        """Take the slot's next tile through this share of the tower's layers, but never the last."""
        tile, layers = self._unread[slot][0], self.encoder.config.layers
        done, stop = self._begun.get(tile.digest, 0), min(int(share * layers), layers - 1)
        if done < stop and not (self._last and self._last[0] == tile.digest):
            self.encoder.encode_part(_pixels(tile), range(done, stop))
            self._begun = {tile.digest: stop}

    def place(self, placements: Sequence[TilePlacement], residual: Array) -> None:
        for tile, embeddings, rows in placements:
            self._device.copy(self._encode(tile)[embeddings], residual[rows])

    def _encode(self, tile: ImageTile) -> Array:
        if self._last is None or self._last[0] != tile.digest:
            if done := self._begun.get(tile.digest):
                embeddings = self.encoder.encode_part(_pixels(tile), range(done, self.encoder.config.layers))
            else:
                embeddings = self.encoder.encode(_pixels(tile))
            self._last, self._begun = (tile.digest, embeddings), {}
        return self._last[1]


def _pixels(tile: ImageTile) -> NDArray[np.uint8]:
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
