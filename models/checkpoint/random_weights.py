"""Weights of any shape with no files, for benchmarks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Cut, Weight
from ...gpu.formats.dense import DenseFormat, DenseWeight
from ...gpu.formats.int4 import Int4Format
from ..config import ModelConfig
from ..weights import ModelWeights
from .locations import GainLocation, MatrixLocation, OuterLocation
from .metadata import WeightMetadata, table_as_declared, usually_stored
from .stored_matrix import StoredMatrix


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

    def _embedding(self) -> Weight:
        stored = table_as_declared(self.config, "embedding")
        return self._random(self.config.names.embedding, self.config.vocab_size, stored)

    def _head(self, cut: Cut) -> Weight | None:
        stored = table_as_declared(self.config, "head")
        head = self._random(self.config.names.head, self.config.vocab_size, stored)
        return None if self.config.tied_embeddings else head.cut(cut)

    def _outer(self, location: OuterLocation, cut: Cut) -> Weight:
        return self._dense(location.module, *location.shape).cut(cut)

    def _gain(self, location: GainLocation) -> NDArray[np.float32]:
        return np.ones(location.size, np.float32)

    def _parameter(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._generator(name).normal(0, 0.5, shape).astype(np.float32)

    def _matrix(self, location: MatrixLocation, cut: Cut) -> Weight:
        name = location.module + ("" if location.shape == location.module_shape else f".{location.role}")
        return self._random(name, location.shape[0], usually_stored(location)).cut(cut)

    def _random(self, name: str, outputs: int, stored: StoredMatrix) -> Weight:
        rng, format = self._generator(name), stored.format
        if isinstance(format, Int4Format):  # in groups that the kernels take
            format = stored.format_of(Cut(range(outputs), range(stored.inputs)))
        weight = stored.in_own_groups(format.random_compact(rng, name, outputs, stored.inputs))
        return replace(weight, bias=rng.normal(0, 0.1, outputs).astype(np.float32) if stored.biased else None)

    def _dense(self, name: str, outputs: int, inputs: int) -> DenseWeight:
        return DenseFormat(self.config.dtype).random_compact(self._generator(name), name, outputs, inputs)

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, *name.encode()])
