"""The reader that finds a model's weights in a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import NybbleError
from ..gpu.weights import Cut, DenseWeight, Int4Weight, Weight
from .config import ModelConfig
from .families import FAMILIES
from .inventory import FLOATS, WORDS, Inventory
from .outline import Outline, Stored
from .quantization import count_groups
from .roles import LayerWeights
from .roles import ModelWeights as ModelWeights
from .sharding import Shard, whole
from .tensor_files import DTYPES, StoredTensor

log = logging.getLogger(__name__)


def open_weights(folder: Path, config: ModelConfig) -> ModelWeights:
    """Check every tensor against the config from the headers alone, so that a fault shows before loading."""
    return _Checkpoint(folder, config)


class _Checkpoint:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        names = FAMILIES[config.family].names
        self._config = config
        self._stock = stock = Inventory(folder, names)
        self._stored: dict[str, Stored] = {}

        table = (config.vocab_size, config.hidden)
        embedding, head = f"{names.embedding}.weight", f"{names.head}.weight"
        if config.tied_embeddings and embedding not in stock and head in stock:
            embedding = head  # savers keep one of two tied tensors, and not all keep the same one
        self._embedding = stock.take(embedding, FLOATS, table)
        has_head = head in stock or f"{names.head}.qweight" in stock
        if not has_head and not config.tied_embeddings:
            raise NybbleError(
                f"{folder}: {head} is missing, expected because tie_word_embeddings is not true"
            )
        self._head = self._linear(names.head, *table, biased=False) if has_head else None

        self._norms, self._linears = [], []
        for index in range(config.layers):
            self._norms.append(
                {role: self._norm(names.of(index, role)) for role in ("attention_norm", "mlp_norm")}
            )
            self._linears.append(
                {
                    role: self._linear(names.of(index, role), *shape, biased=role in config.biases)
                    for role, shape in config.linear_shapes.items()
                }
            )
        self._final_norm = self._norm(names.final_norm)
        stock.refuse_the_rest(config.layers)

    def outline(self) -> Outline:
        tied = self._head is None or self._head_is_a_copy
        return Outline(self._config, tied, self._stored, DTYPES[self._embedding.dtype].name)

    def embedding(self, shard: Shard | None = None) -> DenseWeight:
        table = DenseWeight(self._embedding.name, self._embedding.array())
        return table.cut((shard or whole(self._config)).cut("table"))

    def head(self, shard: Shard | None = None) -> Weight | None:
        if self._head is None or self._head_is_a_copy:
            return None
        return self._head((shard or whole(self._config)).cut("table"))

    def final_norm(self) -> NDArray[np.float32]:
        return _read_vector(self._final_norm)

    def layer(self, index: int, shard: Shard | None = None) -> LayerWeights:
        norms, shard = self._norms[index], shard or whole(self._config)
        return LayerWeights(
            attention_norm=_read_vector(norms["attention_norm"]),
            mlp_norm=_read_vector(norms["mlp_norm"]),
            **{role: read(shard.cut(role)) for role, read in self._linears[index].items()},
        )

    @cached_property
    def _head_is_a_copy(self) -> bool:
        """Tied models often store the head as well. If tuning has changed it, transformers 5 unties them."""
        if not (self._head and self._config.tied_embeddings):
            return False
        head, table = self._head(whole(self._config).cut("table")), self._embedding.array()
        if isinstance(head, DenseWeight) and head.bias is None:
            blocks = (slice(row, row + 1024) for row in range(0, len(table), 1024))
            if all(np.array_equal(head.values[rows].astype(table.dtype), table[rows]) for rows in blocks):
                return True
        log.warning("tie_word_embeddings is true, but %s differs from the embedding: using both", head.name)
        return False

    def _norm(self, name: str) -> StoredTensor:
        return self._stock.take(f"{name}.weight", FLOATS, (self._config.hidden,))

    def _linear(self, name: str, outputs: int, inputs: int, *, biased: bool) -> Callable[[Cut], Weight]:
        """Claim a layer's tensors now, and read a part of them when the result is called.

        Its own tensors say whether a layer is quantized: tools leave some as they were.
        """
        stock, group_size = self._stock, self._config.group_size
        has_bias = biased or f"{name}.bias" in stock
        bias = stock.take(f"{name}.bias", FLOATS, (outputs,)) if has_bias else None

        if group_size is None and f"{name}.qweight" in stock:
            raise NybbleError(
                f"{stock.folder}: {name} is quantized, but config.json has no quantization_config"
            )
        if group_size is None or f"{name}.weight" in stock:
            values = stock.take(f"{name}.weight", FLOATS, (outputs, inputs))
            self._stored[name] = Stored(None, has_bias)
            return lambda cut: DenseWeight(name, values.array(), _read_bias(bias, biased)).cut(cut)

        groups = count_groups(name, outputs, inputs, group_size)
        codes = stock.take(f"{name}.qweight", WORDS, (inputs, outputs // 8))
        zeros = stock.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        scales = stock.take(f"{name}.scales", FLOATS, (groups, outputs))
        self._stored[name] = Stored(group_size, has_bias)

        def read(cut: Cut) -> Weight:
            words = (tensor.array().view(np.uint32) for tensor in (codes, zeros))
            part = Int4Weight(name, next(words), next(words), scales.array(), _read_bias(bias, biased)).cut(
                cut
            )
            if isinstance(part, DenseWeight):
                return part
            return replace(part, scales=_checked_scales(scales, part.scales))

        return read


def _read_vector(tensor: StoredTensor, part: NDArray[Any] | None = None) -> NDArray[np.float32]:
    values = (tensor.array() if part is None else part).astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        raise NybbleError(f"{tensor.path}: {tensor.name} holds {values[~finite][0]}, expected finite numbers")
    return values


def _read_bias(tensor: StoredTensor | None, declared: bool) -> NDArray[np.float32] | None:
    """Some quantizers write a bias of zeros for a layer that has none."""
    if tensor is None:
        return None
    bias = _read_vector(tensor)
    if declared:
        return bias
    if not bias.any():
        return None
    log.warning("applying %s, although config.json declares no such bias", tensor.name)
    return bias


def _checked_scales(tensor: StoredTensor, part: NDArray[Any]) -> NDArray[np.float16]:
    """Wider scales are narrowed, if that moves none by more than bfloat16 would move the largest."""
    exact = _read_vector(tensor, part)
    with np.errstate(over="ignore"):
        scales = part.astype(np.float16, copy=False)
    if tensor.dtype != "F16":
        error = np.abs(scales.astype(np.float32) - exact)
        if error.max() > np.abs(exact).max() / 256:
            worst = error.argmax()
            raise NybbleError(
                f"{tensor.path}: {tensor.name} holds {exact.flat[worst]:g}, which is {scales.flat[worst]:g} "
                "in float16, the type of AWQ's scales"
            )
    return scales
