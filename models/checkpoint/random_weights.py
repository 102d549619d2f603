"""Weights of any shape with no files, for benchmarks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Cut, Weight
from ...gpu.formats.dense import DenseFormat, DenseWeight
from ..config import ModelConfig
from ..weights import ModelWeights
from .locations import GainLocation, MatrixLocation
from .metadata import WeightMetadata, usually_stored
from .quantization import count_groups


class RandomWeights(ModelWeights):
    """Each matrix keeps the size of what it multiplies, so the residual grows only as a random walk does.

    Row r of a matrix is a window that starts at element r of one short random run. A 70B model then takes
    a few megabytes here, though a device that loads it still stores and reads every weight.
    """

    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        if config.quantization:  # rows that overlap in memory cannot be sorted
            config = replace(config, quantization=replace(config.quantization, act_order=False))
        self.config, self._seed = config, seed

    def metadata(self) -> WeightMetadata:
        return WeightMetadata(self.config, self.config.tied_embeddings)

    def encoder_tensors(self) -> dict[str, NDArray[Any]]:
        shapes = {name: tensor.shape for name, tensor in self.metadata().encoder_tensors().items()}
        return {
            name: self._dense(name, shape[0], math.prod(shape[1:])).values.reshape(shape)
            for name, shape in shapes.items()
        }

    def _embedding(self) -> DenseWeight:
        return self._dense(self.config.names.embedding, self.config.vocab_size, self.config.hidden)

    def _head(self, cut: Cut) -> Weight | None:
        head = self._dense(self.config.names.head, self.config.vocab_size, self.config.hidden)
        return None if self.config.tied_embeddings else head.cut(cut)

    def _gain(self, location: GainLocation) -> NDArray[np.float32]:
        return np.ones(location.size, np.float32)

    def _parameter(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._generator(name).normal(0, 0.5, shape).astype(np.float32)

    def _matrix(self, location: MatrixLocation, cut: Cut) -> Weight:
        (outputs, inputs), stored = location.shape, usually_stored(location)
        name = location.module + ("" if location.shape == location.module_shape else f".{location.role}")
        if stored.format.group_size:
            count_groups(name, outputs, inputs, stored.group)
        rng = self._generator(name)
        weight = stored.format.random_compact(rng, name, outputs, inputs)
        bias = rng.normal(0, 0.1, outputs).astype(np.float32) if stored.biased else None
        return replace(weight, bias=bias).cut(cut)

    def _dense(self, name: str, outputs: int, inputs: int) -> DenseWeight:
        return DenseFormat(self.config.dtype).random_compact(self._generator(name), name, outputs, inputs)

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, *name.encode()])
