"""The reader that finds a model's weights in a checkpoint."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.formats.base import Cut, Weight, blank
from ...gpu.formats.dense import DenseFormat, as_dense
from ...gpu.host import host_bytes
from ..config import ModelConfig
from ..families.table import FAMILIES
from ..sharding import whole
from ..weights import ModelWeights
from .folded import ChannelScales, read_scales
from .inventory import FLOATS, Inventory
from .locations import (
    GainLocation,
    MatrixLocation,
    OuterLocation,
    draft_input_locations,
    gain_locations,
    matrix_locations,
    parameter_shapes,
    per_layer_locations,
)
from .metadata import WeightMetadata
from .read_ahead import ReadAhead
from .readers.base import finite
from .readers.linear import LinearReader, has_matrix
from .readers.stacks import is_stacked, unstack
from .stored_tensor import DTYPES, StoredTensor

log = logging.getLogger(__name__)

READ_AHEAD_SHARE = 8  # at most one part in so many of the host's memory is read and not yet loaded


def open_weights(folder: Path, config: ModelConfig) -> ModelWeights:
    """Check every tensor against the config from the headers alone, so that a fault shows before loading."""
    return _Checkpoint(folder, config)


class _Checkpoint(ModelWeights):
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.config, self._names = config, (names := config.names)
        self.folder = folder
        self._inventory = inventory = Inventory(folder, names, drafts=bool(config.drafts_after))
        self._vectors: dict[str, StoredTensor] = {}  # gains and parameters, by tensor name
        self._linears: dict[str, LinearReader] = {}  # by module name
        self._claimed_counts: dict[str, int] = {}  # of the tensors up to each module's last

        table, how = (config.vocab_size, config.hidden), config.quantization
        # Savers keep one of two tied tensors, and not all keep the same one.
        kept = [name for name in (names.embedding, names.head) if has_matrix(inventory, name)]
        embedding = kept[0] if kept and config.tied_embeddings else names.embedding
        self._table = LinearReader(inventory, embedding, table, how, place="embedding")
        if has_matrix(inventory, names.head):
            self._linears[names.head] = LinearReader(inventory, names.head, table, how, place="head")
        elif not config.tied_embeddings:
            raise NybbleError(
                f"{folder}: {names.head}.weight is missing, expected because tie_word_embeddings is not true"
            )

        if draft := draft_input_locations(config):
            self._claim_draft_input(*draft)
        for index in range(len(config.layers)):
            self._claim_layer(index)
        self._claim_vector(f"{names.final_norm}.weight", (config.hidden,))
        self._encoder: dict[str, StoredTensor] = {}
        if config.vision:
            from ..vision.tensors import claim_tensors

            self._encoder = claim_tensors(inventory, config.vision)
        self._read_ahead = ReadAhead(list(inventory.claimed))
        if found := per_layer_locations(config):  # not read ahead, as the table may be larger than the layers
            for each in found[:2]:
                self._linears[each.module] = LinearReader(inventory, each.module, each.shape, how)
            self._claim_vector(f"{found[2].module}.weight", (found[2].size,))
        if draft:  # the rest is the model's. Some files repeat its embedding and head within the draft layer.
            own = names.of(0, "mlp_norm").rpartition(".")[0]
            inventory.refuse_under(f"{own}.", but=(f"{own}.embed_tokens.", f"{own}.shared_head.head."))
            return
        for name, tensor in inventory.under(*names.skipped).items():  # claimed, and never read
            inventory.take(name, (tensor.dtype,), tensor.shape)
        inventory.refuse_the_rest(len(config.layers))

    def read_ahead(self) -> AbstractContextManager[None]:
        return self._read_ahead.running(host_bytes() // READ_AHEAD_SHARE)

    def metadata(self) -> WeightMetadata:
        stored = {name: linear.module.stored for name, linear in self._linears.items()}
        stored[self._names.embedding] = self._table.module.stored
        floats = {name: tensor for name, tensor in self._encoder.items() if tensor.dtype in FLOATS}
        encoder = {name: blank(tensor.shape, DTYPES[tensor.dtype]) for name, tensor in floats.items()}
        return WeightMetadata(self.config, self.tied, stored, encoder)

    def _embedding(self) -> Weight:
        return _read_table(self._table, whole(self.config).vocab_cut)

    def _head(self, cut: Cut) -> Weight | None:
        return None if self.tied else _read_table(self._linears[self._names.head], cut)

    def _outer(self, location: OuterLocation, cut: Cut) -> Weight:
        return _read_table(self._linears[location.module], cut)

    def _gain(self, location: GainLocation) -> NDArray[np.float32]:
        return location.gain(finite(self._vectors[f"{location.module}.weight"]))

    def _parameter(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return finite(self._vectors[name])

    def encoder_tensors(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.array() for name, tensor in self._encoder.items()}

    def folded_scales(self, layer: int) -> dict[str, ChannelScales] | None:
        norm, blocks = next(iter(gain_locations(self.config, layer).values())), self.config.layers[layer]
        return read_scales(self._vectors[f"{norm.module}.weight"].path, layer, blocks)

    def channel_order(self, location: MatrixLocation) -> NDArray[np.intp] | None:
        """The MLP's channels may go in any order, so they go in down's."""
        if location.role not in ("gate", "up", "down"):
            return None
        return self._linears[location.sibling("down").module].module.sorted_inputs()

    def _matrix(self, location: MatrixLocation, cut: Cut) -> Weight:
        self._read_ahead.reach(self._claimed_counts[location.module])
        rows, first = location.rows(), location.same_input()[0]
        if location.role != "down" and (order := self.channel_order(location)) is not None:
            rows = rows[order]
        if first.role != location.role:
            self._require_one_order(first.module, location.module)
        linear = self._linears[location.module]
        if location.matrix.dense:  # a rank's few rows may be less than a packed word
            return as_dense(linear.read(location.matrix.cut, rows)).cut(cut)
        return linear.read(cut, rows)

    def _require_one_order(self, *names: str) -> None:
        """Matrices that read the same input run as one. Quantizers sort that input once for all of them."""
        one, other = (self._linears[name].module.sorted_inputs() for name in names)
        if (one is None) != (other is None) or np.any(one != other):
            raise NybbleError(
                f"{self._inventory.folder}: {' and '.join(names)} read one input, but differ in act-order"
            )

    @cached_property
    def tied(self) -> bool:
        """Tied models often store the head as well. If tuning has changed it, transformers 5 unties them."""
        stored = self._linears.get(self._names.head)
        if stored is None or not self.config.tied_embeddings:
            return stored is None
        formats = {stored.module.stored.format, self._table.module.stored.format}
        if len(formats) > 1 and not all(isinstance(format, DenseFormat) for format in formats):
            return False  # a quantizer has made its own copy
        head, table = _read_table(stored, whole(self.config).vocab_cut), self._embedding()
        blocks = (
            (each.dequantize_rows(row, row + 1024) for each in (head, table))
            for row in range(0, table.outputs, 1024)
        )
        if head.bias is None and all(np.array_equal(own.astype(rows.dtype), rows) for own, rows in blocks):
            return True
        log.warning("tie_word_embeddings is true, but %s differs from the embedding: using both", head.name)
        return False

    def _claim_vector(self, name: str, shape: tuple[int, ...]) -> None:
        self._vectors[name] = self._inventory.take(name, FLOATS, shape)

    def _claim_draft_input(self, projection: OuterLocation, *gains: GainLocation) -> None:
        inventory, name = self._inventory, projection.module
        if not has_matrix(inventory, name):
            raise NybbleError(
                f"{inventory.folder}: --speculate mtp needs the draft layer, and {name} is missing. Many "
                "quantizers and trainers drop that layer: choose a copy that has it, or --speculate ngram"
            )
        self._linears[name] = LinearReader(inventory, name, projection.shape, self.config.quantization)
        for gain in gains:
            self._claim_vector(f"{gain.module}.weight", (gain.size,))

    def _claim_layer(self, index: int) -> None:
        config, names = self.config, self._names
        interleaved = FAMILIES[config.family].interleaved_stacks
        for gain in gain_locations(config, index).values():
            self._claim_vector(f"{gain.module}.weight", (gain.size,))
        for name, shape in parameter_shapes(config, index).items():
            self._claim_vector(name, shape)
        for experts in (block.experts for block in config.layers[index] if block.experts):
            for projection, parts in experts[0].projections.items():
                if is_stacked(self._inventory, stack := names.stack(index, projection)):
                    modules = [[names.of(index, role, n) for role in parts] for n in range(len(experts))]
                    shape = next(iter(parts.values())).cut.shape
                    unstack(
                        self._inventory, stack, modules, shape, config.quantization, interleaved=interleaved
                    )
        for location in matrix_locations(config, index):
            if (name := location.module) not in self._linears:
                self._linears[name] = LinearReader(
                    self._inventory,
                    name,
                    location.module_shape,
                    config.quantization,
                    biased=location.matrix.biased,
                    fed_in_order=location.role == "down",
                )
                self._claimed_counts[name] = len(self._inventory.claimed)


def _read_table(linear: LinearReader, cut: Cut) -> Weight:
    """A matrix outside the layers. Only layers reorder their inputs."""
    weight = linear.read(cut)
    return as_dense(weight) if linear.module.stored.ordered else weight
