"""Weights that have shapes and no content, for planning memory before anything is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..gpu.weights import Cut, DenseWeight, Int4Weight, Weight, blank
from .config import DTYPES, ModelConfig
from .families import FAMILIES
from .quantization import count_groups
from .roles import LayerWeights
from .sharding import Shard, whole


@dataclass(frozen=True, slots=True)
class Stored:
    """How a checkpoint holds one matrix."""

    group: int | None
    biased: bool


@dataclass(frozen=True, slots=True)
class Outline:
    """Implements `ModelWeights`. What the headers have not said is taken from the config."""

    config: ModelConfig
    tied: bool
    stored: Mapping[str, Stored] = field(default_factory=dict)  # by module name
    embedding_dtype: str | None = None

    def outline(self) -> Outline:
        return self

    def embedding(self, shard: Shard | None = None) -> DenseWeight:
        cut = (shard or whole(self.config)).cut("table")
        return DenseWeight("", blank(cut.shape, DTYPES[self.embedding_dtype or self.config.dtype]))

    def head(self, shard: Shard | None = None) -> Weight | None:
        config = self.config
        name, cut = FAMILIES[config.family].names.head, (shard or whole(config)).cut("table")
        shape = (config.vocab_size, config.hidden)
        return None if self.tied else self._linear(name, shape, Stored(None, biased=False), cut)

    def final_norm(self) -> NDArray[np.float32]:
        return blank((self.config.hidden,), np.float32)

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights:
        config, shard = self.config, shard or whole(self.config)
        names = FAMILIES[config.family].names
        linears = {
            role: self._linear(
                names.of(index, role),
                shape,
                Stored(config.group_size, role in config.biases),
                shard.cut(role),
            )
            for role, shape in config.linear_shapes.items()
        }
        return LayerWeights(attention_norm=self.final_norm(), mlp_norm=self.final_norm(), **linears)

    def _linear(self, name: str, shape: tuple[int, int], usual: Stored, cut: Cut) -> Weight:
        stored, (outputs, inputs) = self.stored.get(name, usual), cut.shape
        bias = blank((outputs,), np.float32) if stored.biased else None
        if stored.group:
            count_groups(name, *shape, stored.group)
        if not (group := cut.group_within(stored.group)):
            return DenseWeight(name, blank(cut.shape, np.float16), bias)
        codes, zeros = (blank((rows, outputs // 8), np.uint32) for rows in (inputs, inputs // group))
        return Int4Weight(name, codes, zeros, blank((inputs // group, outputs), np.float16), bias)
