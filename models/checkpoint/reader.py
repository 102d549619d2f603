"""The reader that finds a model's weights in a checkpoint."""

from __future__ import annotations

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.formats.base import Cut, Weight, blank
from ...gpu.formats.dense import DenseWeight, as_dense
from ..config import ModelConfig
from ..families import STACKS
from ..sharding import Shard, whole
from ..weights import LayerWeights, ModelWeights, assemble_layer
from .inventory import FLOATS, Inventory
from .locations import MatrixLocation, matrix_locations, norm_sizes
from .metadata import WeightMetadata
from .packings.linear import MATRICES, LinearReader
from .packings.module import finite
from .stored_tensor import DTYPES, StoredTensor

log = logging.getLogger(__name__)


def open_weights(folder: Path, config: ModelConfig) -> ModelWeights:
    """Check every tensor against the config from the headers alone, so that a fault shows before loading."""
    return _Checkpoint(folder, config)


class _Checkpoint:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._config, self._names = config, (names := config.names)
        self._stock = stock = Inventory(folder, names)
        self._norms: dict[str, StoredTensor] = {}  # both by module name
        self._linears: dict[str, LinearReader] = {}

        table = (config.vocab_size, config.hidden)
        embedding, head = f"{names.embedding}.weight", f"{names.head}.weight"
        if config.tied_embeddings and embedding not in stock and head in stock:
            embedding = head  # savers keep one of two tied tensors, and not all keep the same one
        self._embedding = stock.take(embedding, FLOATS, table)
        if any(f"{names.head}.{matrix}" in stock for matrix in MATRICES):
            self._linears[names.head] = LinearReader(stock, names.head, table, config.quantization)
        elif not config.tied_embeddings:
            raise NybbleError(
                f"{folder}: {head} is missing, expected because tie_word_embeddings is not true"
            )

        for index in range(config.layers):
            self._claim_layer(index)
        self._claim_norm(names.final_norm, config.hidden)
        self._encoder: dict[str, StoredTensor] = {}
        if config.vision:
            from ..vision.tensors import claim_tensors

            self._encoder = claim_tensors(stock, config.vision)
        stock.refuse_the_rest(config.layers)

    def metadata(self) -> WeightMetadata:
        stored = {name: linear.module.stored for name, linear in self._linears.items()}
        encoder = {
            n: blank(it.shape, DTYPES[it.dtype]) for n, it in self._encoder.items() if it.dtype in FLOATS
        }
        return WeightMetadata(self._config, self._tied, stored, DTYPES[self._embedding.dtype].name, encoder)

    def embedding(self, shard: Shard | None = None) -> DenseWeight:
        table = DenseWeight(self._embedding.name, self._embedding.array())
        return table.cut((shard or whole(self._config)).cut("table"))

    def head(self, shard: Shard | None = None) -> Weight | None:
        if self._tied:
            return None
        linear = self._linears[self._names.head]
        head = linear.read((shard or whole(self._config)).cut("table"))
        return as_dense(head) if linear.module.stored.ordered else head  # only layers reorder their inputs

    def final_norm(self) -> NDArray[np.float32]:
        return finite(self._norms[self._names.final_norm])

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights:
        return assemble_layer(
            self._config,
            index,
            shard,
            matrix=self._read_matrix,
            norm=lambda name, _: finite(self._norms[name]),
            router=lambda name, *shape: as_dense(self._linears[name].read(Cut(*map(range, shape)))),
        )

    def encoder_tensors(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.array() for name, tensor in self._encoder.items()}

    def _read_matrix(self, place: MatrixLocation, cut: Cut) -> Weight:
        linear, rows = self._linears[place.module], place.rows()
        if place.role in ("gate", "up"):  # the MLP's channels may go in any order, so they go in down's
            order = self._linears[place.sibling("down").module].module.sorted_inputs()
            rows = rows if order is None else rows[order]
        if first := {"k": "q", "v": "q", "up": "gate"}.get(place.role):
            self._require_one_order(place.sibling(first).module, place.module)
        return linear.read(cut, rows)

    def _require_one_order(self, *names: str) -> None:
        """Matrices that read the same input run as one. Quantizers sort that input once for all of them."""
        one, other = (self._linears[name].module.sorted_inputs() for name in names)
        if (one is None) != (other is None) or np.any(one != other):
            raise NybbleError(
                f"{self._stock.folder}: {' and '.join(names)} read one input, but differ in act-order"
            )

    @cached_property
    def _tied(self) -> bool:
        """Tied models often store the head as well. If tuning has changed it, transformers 5 unties them."""
        stored = self._linears.get(self._names.head)
        if stored is None or not self._config.tied_embeddings:
            return stored is None
        head, table = stored.read(whole(self._config).cut("table")), self._embedding.array()
        if isinstance(head, DenseWeight) and head.bias is None:
            blocks = (slice(row, row + 1024) for row in range(0, len(table), 1024))
            if all(np.array_equal(head.values[rows].astype(table.dtype), table[rows]) for rows in blocks):
                return True
        log.warning("tie_word_embeddings is true, but %s differs from the embedding: using both", head.name)
        return False

    def _claim_norm(self, name: str, size: int) -> None:
        self._norms[name] = self._stock.take(f"{name}.weight", FLOATS, (size,))

    def _claim_layer(self, index: int) -> None:
        config, stock, how = self._config, self._stock, self._config.quantization
        for role, size in norm_sizes(config).items():
            self._claim_norm(self._names.of(index, role), size)
        if experts := config.experts_in(index):
            router = self._names.of(index, "router")
            self._linears[router] = LinearReader(stock, router, (experts, config.hidden), how)
            self._unstack_experts(index, experts)
        for place in matrix_locations(config, index):
            if (name := place.module) not in self._linears:
                biased, fed_in_order = place.role in config.biases, place.role == "down"
                self._linears[name] = LinearReader(
                    stock, name, place.module_shape, how, biased=biased, fed_in_order=fed_in_order
                )

    def _unstack_experts(self, index: int, count: int) -> None:
        names = self._names
        for stack, roles in STACKS.items():
            if (name := names.stack(index, stack)) in self._stock:
                modules = [[names.of(index, role, expert) for role in roles] for expert in range(count)]
                self._stock.unstack(name, modules, self._config.linear_shapes[roles[0]])
