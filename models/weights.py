"""A model's weights by their role in the decoder, and the reader that finds them in a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .. import NybbleError
from ..gpu.weights import DenseWeight, Int4Weight, Weight
from .config import ModelConfig
from .families import FAMILIES
from .inventory import FLOATS, WORDS, Inventory
from .quantization import count_groups
from .tensor_files import StoredTensor

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LayerWeights:
    attention_norm: NDArray[np.float32]
    q: Weight
    k: Weight
    v: Weight
    o: Weight
    mlp_norm: NDArray[np.float32]
    gate: Weight
    up: Weight
    down: Weight


class ModelWeights(Protocol):
    def embedding(self) -> DenseWeight: ...

    def head(self) -> Weight | None:
        """None if the embedding serves as the head."""

    def final_norm(self) -> NDArray[np.float32]: ...

    def layer(self, index: int) -> LayerWeights: ...


def open_weights(folder: Path, config: ModelConfig) -> ModelWeights:
    """Check every tensor against the config from the headers alone, so that a fault shows before loading."""
    return _Checkpoint(folder, config)


class _Checkpoint:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        names = FAMILIES[config.family].names
        self._config = config
        self._stock = stock = Inventory(folder, names)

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

    def embedding(self) -> DenseWeight:
        return DenseWeight(self._embedding.name, self._embedding.array())

    def head(self) -> Weight | None:
        return self._head() if self._head and not self._head_is_a_copy else None

    def final_norm(self) -> NDArray[np.float32]:
        return _read_vector(self._final_norm)

    def layer(self, index: int) -> LayerWeights:
        norms = self._norms[index]
        return LayerWeights(
            attention_norm=_read_vector(norms["attention_norm"]),
            mlp_norm=_read_vector(norms["mlp_norm"]),
            **{role: read() for role, read in self._linears[index].items()},
        )

    @cached_property
    def _head_is_a_copy(self) -> bool:
        """Tied models often store the head as well. If tuning has changed it, transformers 5 unties them."""
        if not (self._head and self._config.tied_embeddings):
            return False
        head, table = self._head(), self._embedding.array()
        if isinstance(head, DenseWeight) and head.bias is None:
            blocks = (slice(row, row + 1024) for row in range(0, len(table), 1024))
            if all(np.array_equal(head.values[rows].astype(table.dtype), table[rows]) for rows in blocks):
                return True
        log.warning("tie_word_embeddings is true, but %s differs from the embedding: using both", head.name)
        return False

    def _norm(self, name: str) -> StoredTensor:
        return self._stock.take(f"{name}.weight", FLOATS, (self._config.hidden,))

    def _linear(self, name: str, outputs: int, inputs: int, *, biased: bool) -> Callable[[], Weight]:
        """Claim a layer's tensors now, and read them when the result is called.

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
            return lambda: DenseWeight(name, values.array(), _read_bias(bias, biased))

        groups = count_groups(name, outputs, inputs, group_size)
        codes = stock.take(f"{name}.qweight", WORDS, (inputs, outputs // 8))
        zeros = stock.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        scales = stock.take(f"{name}.scales", FLOATS, (groups, outputs))
        return lambda: Int4Weight(
            name,
            codes.array().view(np.uint32),
            zeros.array().view(np.uint32),
            _read_scales(scales),
            _read_bias(bias, biased),
        )


def _read_vector(tensor: StoredTensor) -> NDArray[np.float32]:
    values = tensor.array().astype(np.float32)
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


def _read_scales(tensor: StoredTensor) -> NDArray[np.float16]:
    """Wider scales are narrowed, if that moves none by more than bfloat16 would move the largest."""
    exact = _read_vector(tensor)
    with np.errstate(over="ignore"):
        scales = tensor.array().astype(np.float16, copy=False)
    if tensor.dtype != "F16":
        error = np.abs(scales.astype(np.float32) - exact)
        if error.max() > np.abs(exact).max() / 256:
            worst = error.argmax()
            raise NybbleError(
                f"{tensor.path}: {tensor.name} holds {exact.flat[worst]:g}, which is {scales.flat[worst]:g} "
                "in float16, the type of AWQ's scales"
            )
    return scales
