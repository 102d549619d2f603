"""Weights that have shapes and no content, for planning memory before anything is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Cut, Weight, blank
from ...gpu.formats.dense import DTYPES, FLOAT32, DenseFormat, DenseWeight
from ..config import ModelConfig
from ..weights import ModelWeights
from .locations import GainLocation, MatrixLocation
from .quantization import count_groups
from .stored_matrix import StoredMatrix


@dataclass
class WeightMetadata(ModelWeights):
    """What the headers have not said is taken from the config."""

    config: ModelConfig
    tied: bool
    stored: Mapping[str, StoredMatrix] = field(default_factory=dict)  # by module name
    embedding_dtype: str | None = None
    encoder: Mapping[str, NDArray[Any]] | None = None  # blanks

    def metadata(self) -> WeightMetadata:
        return self

    def _embedding(self) -> DenseWeight:
        format = DenseFormat(self.embedding_dtype or self.config.dtype)
        return format.blank("", self.config.vocab_size, self.config.hidden)

    def _head(self, cut: Cut) -> Weight | None:
        config, name = self.config, self.config.names.head
        stored = self.stored.get(name) or StoredMatrix(DenseFormat(config.dtype), config.hidden, biased=False)
        stored = StoredMatrix(FLOAT32, config.hidden, stored.biased) if stored.ordered else stored
        return None if self.tied else _blank_matrix(name, stored, cut)

    def _gain(self, location: GainLocation) -> NDArray[np.float32]:
        return blank((location.size,), np.float32)

    def _parameter(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return blank(shape, np.float32)

    def encoder_tensors(self) -> Mapping[str, NDArray[Any]]:
        if not self.config.vision:
            return {}
        from ..vision.tensors import blank_tensors

        return self.encoder or blank_tensors(self.config.vision, DTYPES[self.config.dtype])

    def _matrix(self, location: MatrixLocation, cut: Cut) -> Weight:
        stored = self.stored.get(location.module) or usually_stored(location)
        if location.matrix.dense and not isinstance(stored.format, DenseFormat):
            stored = StoredMatrix(FLOAT32, stored.inputs, stored.biased)
        return _blank_matrix(location.module, stored, cut)


def usually_stored(location: MatrixLocation) -> StoredMatrix:
    """As the config alone describes a matrix."""
    config, how = location.config, location.config.quantization
    (outputs, inputs), biased = location.shape, location.matrix.biased
    if location.matrix.dense:
        return StoredMatrix(DenseFormat(config.dtype), inputs, biased)
    if config.group_size and (how is None or how.method == "awq"):
        count_groups(location.module, outputs, inputs, config.group_size)
    if how and how.group and how.act_order and location.role != "down":
        return StoredMatrix(how.format, inputs, biased, ordered=True)
    return StoredMatrix(config.weight_format, inputs, biased)


def _blank_matrix(name: str, stored: StoredMatrix, cut: Cut) -> Weight:
    (outputs, inputs), format = cut.shape, stored.format_of(cut)
    rows = stored.rows_of(cut) if format.group_size else inputs
    order = np.arange(rows, dtype=np.int32) % inputs if stored.ordered and format.group_size else None
    bias = blank((outputs,), np.float32) if stored.biased else None
    return replace(format.blank(name, outputs, rows), bias=bias, order=order)
