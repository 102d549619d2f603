"""The one decoder: the embedding, the layers and the output head, whole or as one rank's share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..gpu.batch import Batch
from ..gpu.device import Array, Capacity, Device, Epilogue, MatmulUse, Matrix, Normed, upload, upload_format
from ..gpu.kv_cache import KvFormat, LayerCache, record_type
from ..gpu.tables import Tables
from .config import ModelConfig
from .experts import expert_uses
from .layers import Activations, Input, load_layer, load_norm, matrices
from .rope import rope_table
from .sharding import Shard
from .tensor_parallel import Rank, TensorParallel
from .weights import ModelWeights


@dataclass(frozen=True, slots=True)
class Context:
    """What attention needs beyond the step: it is sized last, from the memory that is left."""

    caches: Sequence[LayerCache[Array]]
    rope: Array  # float32 [rope_tables * session_len][stored_head_size / 2][cos, sin]


class Loaded:
    """A model's weights on a device. A step reads few rows of the embedding, so the host can keep that."""

    def __init__(
        self,
        device: Device,
        config: ModelConfig,
        weights: ModelWeights,
        shard: Shard | None = None,
        *,
        embedding_on_host: bool = False,
    ) -> None:
        self.embedding = device.load_matrix([weights.embedding(shard)], on_host=embedding_on_host)
        quiet = True if shard and shard.heads.start else None  # only rank 0 shows a bar, on a terminal
        indices = tqdm(
            range(config.layers), "Loading weights", unit="layer", delay=2, leave=False, disable=quiet
        )
        self.layers = [load_layer(device, config, weights.layer(index, shard)) for index in indices]
        self.final_norm = load_norm(device, config, weights.final_norm())
        head = weights.head(shard)
        self.head: Matrix = self.embedding if head is None else device.load_matrix([head])


class Decoder:
    """`config` is the whole model's. As one of several ranks, `self.config` counts only this rank's heads."""

    def __init__(
        self,
        device: Device,
        config: ModelConfig,
        weights: ModelWeights | Loaded,
        capacity: Capacity,
        rank: Rank | None = None,
    ) -> None:
        self.device, self.capacity, self.shard = device, capacity, rank.shard if rank else None
        self.config = self.shard.config if self.shard else config
        self.is_sampler = rank is None or rank.index == 0
        self.loaded = weights if isinstance(weights, Loaded) else Loaded(device, config, weights, self.shard)
        self._exchange = TensorParallel(device, rank, capacity) if rank else None
        add_up = self._exchange.add_up if self._exchange else None
        self._activations = Activations(
            device,
            self.config,
            capacity.rows,
            add_up,
            self.loaded.layers,
            batch_invariant=capacity.batch_invariant,
        )
        self._logits = device.empty((capacity.samples, config.vocab_size + config.vocab_size % 2), np.float32)

    def forward(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        context: Context,
        observe: Callable[[int, str, Input], None] = lambda layer, name, value: None,
        place: Callable[[Array], None] | None = None,
    ) -> None:
        """Enqueue the step's rows through every layer, leaving their final residual for `logits`.

        `observe` is an `Observer` of layers.py that is also told the layer's index. `place` may write over
        some rows' embeddings, as an image does.
        """
        layers, residual = self.loaded.layers, self._activations.residual[: len(batch.rows)]
        embed = self._exchange.embed if self._exchange else self.device.gather
        embed(batch, tables, self.loaded.embedding, residual)
        if place:
            place(residual)
        x = None
        for index, (layer, cache) in enumerate(zip(layers, context.caches, strict=True)):
            # The final norm is for the sampled rows alone.
            next_norm = layers[index + 1].attention_norm if index + 1 < len(layers) else None
            x = self._activations.run(
                layer,
                batch,
                tables,
                context.rope,
                cache,
                x=x,
                next_norm=next_norm,
                observe=partial(observe, index),
            )

    def logits(self, batch: Batch[Array]) -> Array:
        """Enqueue the output head for the step's samples. Only the rank that samples gets the result."""
        logits = self._logits[: len(batch.row_indices)]
        own = self._exchange.own_logits[: len(logits)] if self._exchange else logits
        x = Normed(self._activations.residual, self.loaded.final_norm, batch.row_indices)
        self.device.matmul(x, self.loaded.head, own, Epilogue.FLOAT)
        if self._exchange:
            self._exchange.join(logits)
        return logits

    def read_logits(self, samples: int) -> NDArray[np.float32]:
        """Wait for the last step, and return the logits of its samples."""
        return self.device.read(self._logits[:samples])[:, : self.config.vocab_size]

    def page_bytes(self, kv_bits: Sequence[int]) -> int:
        """Of one page, over layers with these formats."""
        return self.config.kv_heads * sum(map(self._record_bytes, kv_bits))

    def new_context(
        self, pages: int, session_len: int, formats: Sequence[KvFormat[NDArray[Any]]] | None = None
    ) -> Context:
        """With no `formats`, no layer is packed."""
        device, caches = self.device, []
        for index, format in enumerate(formats or [KvFormat() for _ in self.loaded.layers]):
            pool = device.empty((pages, self.config.kv_heads, self._record_bytes(format.bits)), np.uint8)
            caches.append(LayerCache(pool, upload_format(device, format), self.config.windows[index]))
        return Context(caches, upload(device, self._rope_table(session_len)))

    def matmul_uses(self, weights: ModelWeights) -> Iterator[MatmulUse]:
        """For the self-check: one layer of each kind, and the head."""
        layers, rows, added = self.loaded.layers, self.capacity.rows, (Epilogue.RESIDUAL, Epilogue.PARTIAL)
        kinds = [(it.qkv.shape, it.o.shape, it.gate_up.shape, it.down.shape, not it.router) for it in layers]
        for index in map(kinds.index, dict.fromkeys(kinds)):
            layer, own = layers[index], weights.layer(index, self.shard)
            parts = matrices(own)
            yield MatmulUse(layer.qkv, parts["qkv"], (Epilogue.ACTIVATION,), rows, "qkv" not in layer.orders)
            yield MatmulUse(layer.o, parts["o"], added, rows)
            if layer.router:
                yield from expert_uses(own, layer.router, layer.gate_up, layer.down, rows)
                continue
            normed = "gate_up" not in layer.orders
            yield MatmulUse(layer.gate_up, parts["gate_up"], (Epilogue.SWIGLU,), rows, normed)
            yield MatmulUse(layer.down, parts["down"], added, rows)
        head = weights.head(self.shard) or weights.embedding(self.shard)
        yield MatmulUse(self.loaded.head, (head,), (Epilogue.FLOAT,), len(self._logits), normed=True)

    def _record_bytes(self, bits: int) -> int:
        return record_type(bits, self.config.stored_head_size, self.device.kv_dtype).itemsize

    def _rope_table(self, session_len: int) -> NDArray[np.float32]:
        """A method, so that the memory plan can put a blank in its place."""
        return rope_table(self.config, session_len)
