"""Weights of any shape with no files, for benchmarks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ...gpu.weights import DenseWeight, Int4Weight, Int8Weight, Weight
from ..config import DTYPES, ModelConfig
from ..sharding import Shard, whole
from ..weights import LayerWeights, assemble_layer
from .locations import MatrixLocation
from .metadata import WeightMetadata, usually_stored
from .quantization import count_groups

CODE_DEVIATION = 4.64  # of a uniform code less a zero of 7 or 8
BYTE_DEVIATION = 73.6  # of a uniform byte, from -127 to 127


class RandomWeights:
    """Each matrix keeps the size of what it multiplies, so the residual grows only as a random walk does.

    Row r of a matrix is a window that starts at element r of one short random run. A 70B model then takes
    a few megabytes here, though a device that loads it still stores and reads every weight.
    """

    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        if config.quantization:  # rows that overlap in memory cannot be sorted
            config = replace(config, quantization=replace(config.quantization, act_order=False))
        self._config = config
        self._seed = seed
        self._names = config.names

    def metadata(self) -> WeightMetadata:
        return WeightMetadata(self._config, self._config.tied_embeddings)

    def embedding(self, shard: Shard | None = None) -> DenseWeight:
        return self._table(self._names.embedding, shard)

    def head(self, shard: Shard | None = None) -> Weight | None:
        return None if self._config.tied_embeddings else self._table(self._names.head, shard)

    def final_norm(self) -> NDArray[np.float32]:
        return np.ones(self._config.hidden, np.float32)

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights:
        return assemble_layer(
            self._config,
            index,
            shard,
            matrix=lambda place, cut: self._linear(place).cut(cut),
            norm=lambda _, size: np.ones(size, np.float32),
            router=lambda name, *shape: self._dense(name, *shape, biased=False),
        )

    def encoder_tensors(self) -> dict[str, NDArray[Any]]:
        shapes = {name: tensor.shape for name, tensor in self.metadata().encoder_tensors().items()}
        return {
            name: self._dense(name, shape[0], math.prod(shape[1:]), biased=False).values.reshape(shape)
            for name, shape in shapes.items()
        }

    def _table(self, name: str, shard: Shard | None) -> DenseWeight:
        config = self._config
        table = self._dense(name, config.vocab_size, config.hidden, biased=False)
        return table.cut((shard or whole(config)).cut("table"))

    def _linear(self, place: MatrixLocation) -> Weight:
        (outputs, inputs), stored = place.shape, usually_stored(place)
        name = place.module if place.shape == place.module_shape else f"{place.module}.{place.role}"
        biased, rng = stored.biased, self._generator(name)
        if stored.bits == 16:
            return self._dense(name, outputs, inputs, biased=biased)
        if stored.bits == 8:
            run = rng.integers(-127, 128, outputs + inputs, dtype=np.int8)
            steps = (rng.uniform(0.8, 1.2, outputs) / (BYTE_DEVIATION * inputs**0.5)).astype(np.float32)
            return Int8Weight(name, _windows(run, inputs), steps, _bias(rng, outputs) if biased else None)
        groups, words = count_groups(name, outputs, inputs, stored.group), outputs // 8
        codes = rng.integers(1 << 32, size=inputs + words, dtype=np.uint32)
        zeros = 0x77777777 + (rng.integers(1 << 32, size=groups + words, dtype=np.uint32) & 0x11111111)
        scales = rng.uniform(0.8, 1.2, groups + outputs) / (CODE_DEVIATION * inputs**0.5)
        return Int4Weight(
            name,
            _windows(codes, words),
            _windows(zeros, words),
            _windows(scales.astype(np.float16), outputs),
            _bias(rng, outputs) if biased else None,
        )

    def _dense(self, name: str, outputs: int, inputs: int, *, biased: bool) -> DenseWeight:
        rng = self._generator(name)
        run = (rng.standard_normal(outputs + inputs) / inputs**0.5).astype(DTYPES[self._config.dtype])
        return DenseWeight(name, _windows(run, inputs), _bias(rng, outputs) if biased else None)

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, *name.encode()])


def _windows(run: NDArray[Any], columns: int) -> NDArray[Any]:
    """A read-only matrix of len(run) - columns rows, which overlap in memory."""
    return sliding_window_view(run, columns)[:-1]


def _bias(rng: np.random.Generator, outputs: int) -> NDArray[np.float32]:
    return rng.normal(0, 0.1, outputs).astype(np.float32)
