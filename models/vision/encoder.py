"""A vision model's encoder, written in the operations of gpu/device.py and gpu/vision.py."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Device, MatmulUse
from ..config import ModelConfig
from ..roles import ModelWeights
from .connectors import CONNECTORS
from .loader import Loader
from .tower import Tower


class Encoder:
    """All its memory is taken here. It is never split: every rank of a model holds and runs the whole."""

    def __init__(self, device: Device, config: ModelConfig, weights: ModelWeights) -> None:
        assert config.vision, "the model takes no pictures"
        self.config = vision = config.vision
        self._loader = load = Loader(device, weights.encoder_tensors())
        self._tower, self._connect = Tower(load, vision), CONNECTORS[vision.family](load, vision)
        self._embeddings = load.sums(vision.tokens, vision.hidden)

    def encode(self, pixels: NDArray[np.uint8]) -> Array:
        """Enqueue one view, RGB [height][width][3]. Its float32 [tokens][hidden] last until the next call."""
        rows, columns = self.config.grid(*pixels.shape[:2])
        self._connect(self._tower.run(pixels, rows * columns), (rows, columns), self._embeddings)
        return self._embeddings

    def matmul_uses(self) -> list[MatmulUse]:
        return list(self._loader.matmul_uses())
