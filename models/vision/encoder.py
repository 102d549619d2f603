"""A vision model's encoder, written in the operations of gpu/device.py and gpu/vision.py."""

from __future__ import annotations

import logging

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Device, MatmulUse
from ...gpu.driver import DeviceError, Graph
from ..config import ModelConfig
from ..weights import ModelWeights
from .connectors import CONNECTORS
from .loader import EncoderLoader
from .tower import Tower

log = logging.getLogger(__name__)


class Encoder:
    """All its memory is taken here. It is never split: every rank of a model holds and runs the whole."""

    def __init__(self, device: Device, config: ModelConfig, weights: ModelWeights) -> None:
        assert config.vision, "the model takes no images"
        self.config = vision = config.vision
        self._loader = load = EncoderLoader(device, weights.encoder_tensors())
        self._tower, self._connect = Tower(load, vision), CONNECTORS[vision.family](load, vision)
        self._embeddings = load.sums(vision.tokens, vision.hidden)
        self._device = device
        self._graph: Graph | None = None

    def encode(self, pixels: NDArray[np.uint8]) -> Array:
        """Enqueue one tile, RGB [height][width][3]. The next call reuses the float32 [tokens][hidden]."""
        rows, columns = self.config.grid(*pixels.shape[:2])
        self._tower.load_tile(pixels, rows * columns)
        if self._graph:
            self._graph.replay()
        else:
            self._run(rows, columns, range(self.config.layers))
        return self._embeddings_of(rows, columns)

    def encode_part(self, pixels: NDArray[np.uint8], layers: range) -> Array:
        """As `encode`, a few layers at a time and in order. The embeddings come with the last layer."""
        rows, columns = self.config.grid(*pixels.shape[:2])
        if not layers.start:
            self._tower.load_tile(pixels, rows * columns)
        self._run(rows, columns, layers)
        return self._embeddings_of(rows, columns)

    def capture(self, *, checked: bool) -> bool:
        """Where all tiles have one size, a graph takes the place of their launches. False if it fails.

        If `checked`, the graph is kept only if it gives the same bits as the launches.
        """
        if not self.config.square_tiles:
            return True
        side = self.config.table_side
        eager = self._trial() if checked else []
        try:
            self._graph = self._device.capture(lambda: self._run(side, side, range(self.config.layers)))
        except DeviceError as error:
            self._do_without_graph(f"cannot be captured ({error})")
        if checked and self._graph and self._trial() != eager:
            self._do_without_graph("disagrees with its launches; please report this")
        return self._graph is not None

    def matmul_uses(self) -> list[MatmulUse]:
        return self._loader.matmul_uses()

    def _run(self, rows: int, columns: int, layers: range) -> None:
        patches = self._tower.run(rows * columns, layers)
        if layers.stop == self.config.layers:
            self._connect(patches, (rows, columns), self._embeddings_of(rows, columns))

    def _embeddings_of(self, rows: int, columns: int) -> Array:
        vision = self.config
        return self._embeddings[: rows * columns // vision.fold**2] if vision.dynamic else self._embeddings

    def _trial(self) -> list[bytes]:
        """Two tiles, so that what the last one left cannot pass for a result."""
        side = self.config.side
        tiles = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8)
        return [self._device.read(self.encode(tile)).tobytes() for tile in tiles]

    def _do_without_graph(self, reason: str) -> None:
        self._graph = None
        message = "WARNING: on %s, the encoder's graph %s. Images will be slower."
        log.warning(message, self._device.description, reason)
