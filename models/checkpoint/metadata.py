"""Weights that have shapes and no content, for planning memory before anything is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.weights import Cut, DenseWeight, Int4Weight, Int8Weight, Weight, blank
from ..config import DTYPES, ModelConfig
from ..sharding import Shard, whole
from ..weights import LayerWeights, assemble_layer
from .locations import MatrixLocation
from .quantization import count_groups
from .stored import Stored


@dataclass(frozen=True, slots=True)
class WeightMetadata:
    """Implements `ModelWeights`. What the headers have not said is taken from the config."""

    config: ModelConfig
    tied: bool
    stored: Mapping[str, Stored] = field(default_factory=dict)  # by module name
    embedding_dtype: str | None = None
    encoder: Mapping[str, NDArray[Any]] | None = None  # blanks

    def metadata(self) -> WeightMetadata:
        return self

    def embedding(self, shard: Shard | None = None) -> DenseWeight:
        cut = (shard or whole(self.config)).cut("table")
        return DenseWeight("", blank(cut.shape, DTYPES[self.embedding_dtype or self.config.dtype]))

    def head(self, shard: Shard | None = None) -> Weight | None:
        config = self.config
        name, cut = config.names.head, (shard or whole(config)).cut("table")
        stored = self.stored.get(name) or Stored(16, config.hidden, biased=False, dtype=config.dtype)
        stored = Stored(16, config.hidden, stored.biased) if stored.ordered else stored
        return None if self.tied else _blank_matrix(name, stored, cut)

    def final_norm(self) -> NDArray[np.float32]:
        return blank((self.config.hidden,), np.float32)

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights:
        return assemble_layer(
            self.config,
            index,
            shard,
            matrix=lambda place, cut: _blank_matrix(
                place.module, self.stored.get(place.module) or usually_stored(place), cut
            ),
            norm=lambda _, size: blank((size,), np.float32),
            router=lambda name, *shape: DenseWeight(name, blank(shape, self._dtype_of(name))),
        )

    def encoder_tensors(self) -> Mapping[str, NDArray[Any]]:
        if not self.config.vision:
            return {}
        from ..vision.tensors import blank_tensors

        return self.encoder or blank_tensors(self.config.vision, DTYPES[self.config.dtype])

    def _dtype_of(self, module: str) -> Any:
        return DTYPES[self.stored[module].dtype if module in self.stored else self.config.dtype]


def usually_stored(place: MatrixLocation) -> Stored:
    """As the config alone describes a matrix."""
    config, how = place.config, place.config.quantization
    (outputs, inputs), biased = place.shape, place.role in config.biases
    if not config.group_size:
        in_bytes = how and how.bits == 8
        return Stored(8, inputs, biased) if in_bytes else Stored(16, inputs, biased, dtype=config.dtype)
    if how is None or how.method == "awq":
        count_groups(place.module, outputs, inputs, config.group_size)
    if how and how.group and how.act_order and place.role != "down":
        return Stored(4, inputs, biased, how.group, ordered=True)
    return Stored(4, inputs, biased, config.group_size)


def _blank_matrix(name: str, stored: Stored, cut: Cut) -> Weight:
    outputs, inputs = cut.shape
    bias = blank((outputs,), np.float32) if stored.biased else None
    if stored.bits == 8:
        return Int8Weight(name, blank(cut.shape, np.int8), blank((outputs,), np.float32), bias)
    if stored.bits == 16 or not (group := stored.group_of(cut)):
        return DenseWeight(name, blank(cut.shape, DTYPES[stored.dtype]), bias)
    rows = stored.rows_of(cut)
    codes, zeros = (blank((count, outputs // 8), np.uint32) for count in (rows, rows // group))
    weight = Int4Weight(name, codes, zeros, blank((rows // group, outputs), np.float16), bias)
    return replace(weight, order=np.arange(rows, dtype=np.int32) % inputs) if stored.ordered else weight
