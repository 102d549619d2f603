"""A model's weights by their role in the decoder, wherever they come from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..gpu.weights import DenseWeight, Weight
from .sharding import Shard


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: NDArray[np.float32]
    q: Weight
    k: Weight
    v: Weight
    o: Weight
    mlp_norm: NDArray[np.float32]
    gate: Weight
    up: Weight
    down: Weight


class ModelWeights(Protocol):
    """Given a shard, a method reads and returns only that rank's part."""

    def outline(self) -> ModelWeights:
        """The same shapes and formats, with nothing read."""

    def embedding(self, shard: Shard | None = None) -> DenseWeight: ...

    def head(self, shard: Shard | None = None) -> Weight | None:
        """None if the embedding serves as the head."""

    def final_norm(self) -> NDArray[np.float32]: ...

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights: ...
