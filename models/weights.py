"""A model's weights on the host, wherever they come from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from ..gpu.formats.base import Floats, Weight
from ..gpu.formats.dense import DenseWeight
from .blocks.block import BlockWeights
from .sharding import Shard


class ModelWeights(Protocol):
    """Given a shard, a method reads and returns only that rank's part."""

    def metadata(self) -> ModelWeights:
        """The same shapes and formats, with nothing read."""

    def embedding(self, shard: Shard | None = None) -> DenseWeight: ...

    def head(self, shard: Shard | None = None) -> Weight | None:
        """None if the embedding serves as the head."""

    def final_norm(self) -> Floats: ...

    def layer(self, index: int, shard: Shard | None = None) -> list[BlockWeights]: ...

    def encoder_tensors(self) -> Mapping[str, NDArray[Any]]:
        """Of a vision model, by name and as they are stored. A text-only model has none."""
