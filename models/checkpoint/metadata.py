"""Weights that have shapes and no content, for planning memory before anything is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Cut, Weight, blank
from ...gpu.formats.dense import DTYPES, FLOAT32, DenseFormat
from ..config import ModelConfig
from ..sharding import whole
from ..weights import ModelWeights
from .locations import GainLocation, MatrixLocation, OuterLocation
from .methods.rules import Place
from .quantization import count_groups
from .stored_matrix import StoredMatrix


@dataclass
class WeightMetadata(ModelWeights):
    """What the headers have not said is taken from the config."""

    config: ModelConfig
    tied: bool
    stored: Mapping[str, StoredMatrix] = field(default_factory=dict)  # by module name
    encoder: Mapping[str, NDArray[Any]] | None = None  # blanks

    def metadata(self) -> WeightMetadata:
        return self

    def _embedding(self) -> Weight:
        return self._table("embedding", whole(self.config).vocab_cut)

    def _head(self, cut: Cut) -> Weight | None:
        return None if self.tied else self._table("head", cut)

    def _table(self, place: Place, cut: Cut) -> Weight:
        name = getattr(self.config.names, place)
        stored = self.stored.get(name) or table_as_declared(self.config, place)
        stored = StoredMatrix(FLOAT32, stored.inputs, stored.biased) if stored.ordered else stored
        return _blank_matrix(name, stored, cut)

    def _outer(self, location: OuterLocation, cut: Cut) -> Weight:
        stored = self.stored.get(location.module)
        if not stored or stored.ordered:
            stored = StoredMatrix(DenseFormat(self.config.dtype), location.shape[1], False)
        return _blank_matrix(location.module, stored, cut)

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
    scheme = how.scheme_of(location.module) if how else None
    # Most 4-bit copies leave a draft layer in 16 bits, and not all of their configs say so.
    left_alone = config.drafts_after and scheme and scheme.kind in ("int4", "nvfp4", "mxfp4")
    if location.matrix.dense or (how and not scheme) or left_alone:
        return StoredMatrix(DenseFormat(config.dtype), inputs, biased)
    if config.group_size and (scheme is None or scheme.packing == "awq"):
        count_groups(location.module, outputs, inputs, config.group_size)
    if scheme is None:
        return StoredMatrix(config.weight_format, inputs, biased)
    return scheme.stored(location.module_shape, biased, fed_in_order=location.role == "down")


def table_as_declared(config: ModelConfig, place: Place) -> StoredMatrix:
    """The same of the embedding or the head."""
    how, shape = config.quantization, (config.vocab_size, config.hidden)
    scheme = how.scheme_of(getattr(config.names, place), place) if how else None
    return scheme.stored(shape) if scheme else StoredMatrix(DenseFormat(config.dtype), config.hidden, False)


def _blank_matrix(name: str, stored: StoredMatrix, cut: Cut) -> Weight:
    (outputs, inputs), format = cut.shape, stored.format_of(cut)
    rows = stored.rows_of(cut) if format.group_size else inputs
    order = np.arange(rows, dtype=np.int32) % inputs if stored.ordered and format.group_size else None
    bias = blank((outputs,), np.float32) if stored.biased else None
    return replace(format.blank(name, outputs, rows), bias=bias, order=order)
