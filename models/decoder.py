"""The one decoder: a pre-norm transformer, written in the operations of gpu/device.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..gpu.batch import Batch
from ..gpu.device import (
    Array,
    Capacity,
    Device,
    Epilogue,
    MatmulUse,
    Matrix,
    Norm,
    Normed,
    upload,
    upload_format,
)
from ..gpu.kv_cache import KvFormat, LayerCache, record_type
from ..gpu.tables import Tables
from .config import ModelConfig
from .rope import rope_table
from .weights import LayerWeights, ModelWeights

# Up to this many rows a matmul can norm its own input, which makes a layer five launches.
FUSED_NORM_ROWS = 8


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm[Array]
    qkv: Matrix
    o: Matrix
    mlp_norm: Norm[Array]
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True)
class Context:
    """What attention needs beyond the step: it is sized last, from the memory that is left."""

    caches: Sequence[LayerCache[Array]]
    rope: Array  # float32 [session_len][head_size / 2][2]


class Decoder:
    def __init__(
        self, device: Device, config: ModelConfig, weights: ModelWeights, capacity: Capacity
    ) -> None:
        self.device, self.config, self.capacity = device, config, capacity
        self.embedding = device.load_matrix([weights.embedding()])
        indices = tqdm(
            range(config.layers), "Loading weights", unit="layer", delay=2, leave=False, disable=None
        )
        self._layers = [self._load_layer(weights.layer(index)) for index in indices]
        self._final_norm = self._load_norm(weights.final_norm())
        head = weights.head()
        self._head = self.embedding if head is None else device.load_matrix([head])

        rows, first = capacity.rows, self._layers[0]
        self._residual = device.empty((rows, config.hidden), np.float32)
        self._partial = device.empty((rows, config.hidden), np.float32)
        self._normed = device.empty((rows, config.hidden), device.dtype)
        self._qkv = device.empty((rows, first.qkv.outputs), device.dtype)
        self._attended = device.empty((rows, first.o.inputs), device.dtype)
        self._gated = device.empty((rows, first.down.inputs), device.dtype)
        self._logits = device.empty((capacity.picks, config.vocab_size + config.vocab_size % 2), np.float32)

    def forward(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        context: Context,
        observe: Callable[[int, NDArray[Any]], None] | None = None,
    ) -> None:
        """Enqueue the step's rows through every layer, leaving their final residual for `logits`.

        `observe` is for calibration: it is given each layer's index and qkv, which means waiting for them.
        """
        device, rows = self.device, len(batch.rows)
        residual, qkv = self._residual[:rows], self._qkv[:rows]
        attended, gated = self._attended[:rows], self._gated[:rows]

        device.gather(batch, tables, self.embedding, residual)
        x = Normed(residual, self._layers[0].attention_norm)
        for index, (layer, cache) in enumerate(zip(self._layers, context.caches, strict=True)):
            device.matmul(x, layer.qkv, qkv, Epilogue.ACTIVATION)
            if observe:
                observe(index, device.read(qkv))
            device.attend(batch, tables, qkv, context.rope, cache, attended)
            x = self._add_and_norm(attended, layer.o, layer.mlp_norm)
            device.matmul(x, layer.gate_up, gated, Epilogue.SWIGLU)
            if index + 1 < len(self._layers):
                x = self._add_and_norm(gated, layer.down, self._layers[index + 1].attention_norm)
            else:  # the final norm is for the picked rows alone
                device.matmul(gated, layer.down, residual, Epilogue.RESIDUAL)

    def logits(self, batch: Batch[Array]) -> Array:
        """Enqueue the output head for the step's picks."""
        logits = self._logits[: len(batch.picked)]
        self.device.matmul(
            Normed(self._residual, self._final_norm, batch.picked), self._head, logits, Epilogue.FLOAT
        )
        return logits

    def _add_and_norm(self, x: Array, matrix: Matrix, norm: Norm[Array]) -> Array | Normed[Array]:
        """Add x @ matrix.T to the residual, and return the residual normed for the next matmul."""
        rows = len(x)
        residual = self._residual[:rows]
        if rows <= FUSED_NORM_ROWS:
            self.device.matmul(x, matrix, residual, Epilogue.RESIDUAL)
            return Normed(residual, norm)
        partial, normed = self._partial[:rows], self._normed[:rows]
        self.device.matmul(x, matrix, partial, Epilogue.PARTIAL)
        self.device.add_norm(partial, matrix.bias, residual, norm, normed)
        return normed

    def read_logits(self, picks: int) -> NDArray[np.float32]:
        """Wait for the last step, and return the logits of its picks."""
        return self.device.read(self._logits[:picks])[:, : self.config.vocab_size]

    def page_bytes(self, kv_bits: Sequence[int]) -> int:
        """Of one page, over layers with these formats."""
        return self.config.kv_heads * sum(map(self._record_bytes, kv_bits))

    def new_context(
        self, pages: int, session_len: int, formats: Sequence[KvFormat[NDArray[Any]]] | None = None
    ) -> Context:
        """With no `formats`, no layer is packed."""
        device, caches = self.device, []
        for format in formats or [KvFormat() for _ in self._layers]:
            pool = device.empty((pages, self.config.kv_heads, self._record_bytes(format.bits)), np.uint8)
            caches.append(LayerCache(pool, upload_format(device, format)))
        return Context(caches, upload(device, rope_table(self.config, session_len)))

    def _record_bytes(self, bits: int) -> int:
        return record_type(bits, self.config.head_size, self.device.dtype).itemsize

    def matmul_uses(self, weights: ModelWeights) -> Iterator[MatmulUse]:
        """For the self-check: one layer of each kind, and the head."""
        rows, added = len(self._residual), (Epilogue.RESIDUAL, Epilogue.PARTIAL)
        kinds = [(each.qkv.shape, each.o.shape, each.gate_up.shape, each.down.shape) for each in self._layers]
        for index in map(kinds.index, dict.fromkeys(kinds)):
            layer, source = self._layers[index], weights.layer(index)
            yield MatmulUse(
                layer.qkv, (source.q, source.k, source.v), (Epilogue.ACTIVATION,), rows, normed=True
            )
            yield MatmulUse(layer.o, (source.o,), added, rows)
            yield MatmulUse(layer.gate_up, (source.gate, source.up), (Epilogue.SWIGLU,), rows, normed=True)
            yield MatmulUse(layer.down, (source.down,), added, rows)
        head = weights.head() or weights.embedding()
        yield MatmulUse(self._head, (head,), (Epilogue.FLOAT,), len(self._logits), normed=True)

    def _load_norm(self, gain: NDArray[np.float32]) -> Norm[Array]:
        return Norm(upload(self.device, gain), self.config.norm_eps)

    def _load_layer(self, weights: LayerWeights) -> Layer:
        load = self.device.load_matrix
        return Layer(
            attention_norm=self._load_norm(weights.attention_norm),
            qkv=load([weights.q, weights.k, weights.v]),
            o=load([weights.o]),
            mlp_norm=self._load_norm(weights.mlp_norm),
            gate_up=load([weights.gate, weights.up], gated=True),
            down=load([weights.down]),
        )
