"""The decoder: the embedding, the layers' blocks and the output head, whole or as one rank's shard."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ..gpu.batch import Batch
from ..gpu.device import Array, Capacity, Device, Epilogue, Matrix, Norm, Normed, upload
from ..gpu.formats.base import blank
from ..gpu.kv_cache import KvFormat
from ..gpu.mixture import unfused
from ..gpu.routing import Router
from ..gpu.tables import Tables
from ..gpu.trace import TracedCall, Tracer
from .blocks.branches import BranchesConfig
from .blocks.moe import MoeConfig
from .blocks.per_layer import PerLayerInputs
from .blocks.residual import Activations
from .blocks.state import StateAllocator
from .blocks.step import StepAdapters
from .config import ModelConfig
from .draft_layer import DraftInput, each_row
from .rope import rope_table
from .sharding import Shard
from .tensor_parallel import Rank, TensorParallel
from .weights import ModelWeights


class LoadedModel:
    """A shard's weights on a device. A step reads few rows of the embedding, so the host can keep that.

    A draft layer has the embedding and the head of the `target` that it drafts for.
    """

    def __init__(
        self,
        device: Device,
        weights: ModelWeights,
        shard: Shard,
        *,
        embedding_on_host: bool = False,
        target: LoadedModel | None = None,
    ) -> None:
        self.shard, lender = shard, target if shard.config.drafts_after else None
        self.embedding: Matrix = (
            lender.embedding
            if lender
            else device.load_matrix([weights.embedding(shard)], on_host=embedding_on_host)
        )
        self.per_layer: PerLayerInputs | None = None
        if (config := shard.config.per_layer) and (own := weights.per_layer(shard)):
            self.per_layer = PerLayerInputs(device, config, own)
        quiet = True if shard.rank else None  # only rank 0 shows a bar, on a terminal
        indices = range(len(shard.config.layers))
        self.layers = [
            [block.config.load(device, block) for block in weights.layer(index, shard)]
            for index in tqdm(indices, "Loading weights", unit="layer", delay=2, leave=False, disable=quiet)
        ]
        self.final_norm = Norm(upload(device, weights.final_norm()), shard.config.norm_eps)
        self.draft_input: DraftInput | None = None
        if lender and (fed := weights.draft_input()):
            self.draft_input = DraftInput(device, fed, (lender.final_norm, self.final_norm))
        self.head: Matrix = lender.head if lender else self.embedding
        if not lender and (head := weights.head(shard)) is not None:
            self.head = device.load_matrix([head])


class Decoder:
    """`config` is the shard's, so it has only this rank's heads and channels."""

    rope_table = staticmethod(rope_table)  # the memory plan puts a blank one in its place

    def __init__(self, device: Device, loaded: LoadedModel, rank: Rank | None = None) -> None:
        self.device, self.loaded, self.capacity = device, loaded, device.capacity
        self.config = config = loaded.shard.config
        self.is_sampler = not loaded.shard.rank
        self.blocks = [block for layer in loaded.layers for block in layer]
        self._parallel = TensorParallel(device, loaded.shard, rank) if rank else None
        more = [loaded.per_layer.projected] if loaded.per_layer else []
        self._activations = Activations(device, self.blocks, self.capacity.rows, config.hidden, *more)
        even_vocab = config.vocab_size + config.vocab_size % 2
        self._logits = device.empty((self.capacity.samples, even_vocab), np.float32)
        self._each_row = each_row(device) if loaded.draft_input else None

    def forward(
        self,
        batch: Batch[Array],
        tables: Tables[Array],
        states: Sequence[Any],
        embed_images: Callable[[Array], None] | None = None,
        adapters: StepAdapters | None = None,
        *,
        hidden: Array | None = None,
        own: bool = False,
    ) -> Array:
        """Enqueue the step's rows through every layer. The result is their hidden states, not yet normed.

        A draft layer also reads such `hidden` states, one for each row: the model's, or else its `own`.
        """
        step, parallel = self._activations.step(self.device, batch, tables, adapters), self._parallel
        embed = parallel.embed if parallel else self.device.gather
        embedded = step[self._activations.sums] if self.loaded.draft_input else step.residual
        embed(batch, tables, self.loaded.embedding, embedded, scale=self.config.embedding_scale)
        if self.loaded.draft_input:
            self.loaded.draft_input.fill(step, embedded, hidden, own, self._each_row)
        if embed_images:
            embed_images(step.residual)
        if self.loaded.per_layer:
            self.loaded.per_layer.fill(step, embed)
        self._activations.run(self.blocks, states, step, parallel.all_reduce if parallel else None)
        return step.residual

    def logits(self, batch: Batch[Array]) -> Array:
        """Enqueue the output head for the step's samples. Only rank 0 gets the result."""
        logits = self._logits[: len(batch.row_indices)]
        own = self._parallel.own_logits[: len(logits)] if self._parallel else logits
        x = Normed(self._activations.residual, self.loaded.final_norm, batch.row_indices)
        self.device.matmul(x, self.loaded.head, own, Epilogue.FLOAT)
        if self.config.softcap:
            self.device.softcap(own, self.config.softcap)
        if self._parallel:
            self._parallel.gather_logits(logits)
        return logits

    def pool(self, ranges: Array, out: Array) -> None:
        """Enqueue the sum of the final hidden states over each range of the step's rows."""
        self.device.pool(Normed(self._activations.residual, self.loaded.final_norm), ranges, out)

    def broadcast(self, array: Array) -> None:
        """Enqueue a copy of rank 0's array to any other ranks."""
        if self._parallel:
            self._parallel.broadcast(array)

    @property
    def residual(self) -> Array:
        """The buffer whose first rows `forward` returns."""
        return self._activations.residual

    def read_logits(self, samples: int) -> NDArray[np.float32]:
        """Wait for the last step, and return the logits of its samples."""
        return self.device.read(self._logits[:samples])[:, : self.config.vocab_size]

    def new_states(
        self,
        pages: int,
        session_len: int,
        kv_formats: Sequence[KvFormat[NDArray[Any]]] = (),
        entries: int | None = None,
        window_pages: int = 0,
    ) -> list[Any]:
        """For each block. With no `kv_formats`, no KV cache is quantized.

        A pool of recurrent states has `entries`, or by default one for each slot.
        """
        table = partial(self.rope_table, positions=session_len, context=self.config.context)
        allocator = StateAllocator(
            self.device, pages, iter(kv_formats), table, entries or self.capacity.slots, window_pages
        )
        return [block.new_state(allocator) for block in self.blocks]

    def page_bytes(self, kv_bits: Sequence[int]) -> int:
        """Of one page, over the first attention blocks with these formats."""
        blocks = zip(self.config.attention_blocks, kv_bits, strict=False)
        return sum(block.page_bytes(bits, self.device.kv_dtype) for block, bits in blocks)

    def window_page_bytes(self, kv_bits: Sequence[int]) -> int:
        """The sliding-window layers' part of `page_bytes`."""
        blocks = zip(self.config.attention_blocks, kv_bits, strict=True)
        return sum(block.page_bytes(bits, self.device.kv_dtype) for block, bits in blocks if block.window)

    @property
    def state_bytes(self) -> int:
        """Of one request's recurrent state, over all the blocks."""
        return sum(block.state_bytes(self.device.dtype) for block in self.config.delta_net_blocks)

    def traced(self, on_call: Callable[[TracedCall], object]) -> Decoder:
        """The same decoder on the same buffers, whose operations and collectives go to `on_call`."""
        twin = copy.copy(self)
        twin.device = cast(Device, Tracer(self.device, on_call))
        twin._parallel = self._parallel and cast(TensorParallel, Tracer(self._parallel, on_call))
        return twin

    def trace(self, rows: int) -> list[TracedCall]:
        """The calls of a step with so many rows, from the embedding to the logits. They cannot be run.

        Mixtures are unfused, so that every matmul is among them.
        """
        calls: list[TracedCall] = []
        states = self.traced(lambda _: None).new_states(pages=1, session_len=1)
        batch = Batch(*(cast(Any, blank((rows,), np.int32)) for _ in fields(Batch)))
        twin = self.traced(calls.append)
        twin.forward(batch, Tables(None, None, None), states)
        twin.logits(replace(batch, row_indices=batch.row_indices[: self.capacity.samples]))
        return unfused(self.device, calls)

    def abridged(self) -> Decoder:
        """One layer of each kind, and then those again, run as if no other rank existed."""
        kinds: dict[object, list[Any]] = {}
        for configs, layer in zip(self.config.layers, self.loaded.layers, strict=True):
            shapes = [(each.shape, each.bias is None) for block in layer for each in block.matrices.values()]
            kinds.setdefault((*(each.kind for each in configs), *shapes), layer)
        twin = copy.copy(self)
        twin.blocks = [block for layer in kinds.values() for block in layer] * 2
        twin._parallel = None
        return twin


def capacity_of(
    config: ModelConfig,
    rows: int,
    slots: int,
    samples: int,
    *,
    batch_invariant: bool = False,
    any_format: bool = False,
) -> Capacity:
    """What a device needs for this model or shard. With `any_format`, once it is quantized too."""
    inner = (block.moe if isinstance(block, BranchesConfig) else block for block in config.blocks)
    moe = next((block for block in inner if isinstance(block, MoeConfig)), None)
    shared = bool(moe and moe.may_stack_shared)
    top_k = moe.top_k + shared if moe else 1
    inputs = [len(each.cut.inputs) for block in set(config.blocks) for each in block.matrices.values()]
    inputs += [top_k * len(each.cut.inputs) for each in moe.expert.matrices.values()] if moe else []
    attention, delta_net = config.attention_blocks[0], next(iter(config.delta_net_blocks), None)
    return Capacity(
        rows=rows,
        slots=slots,
        samples=samples,
        hidden=config.hidden,
        attention=tuple(dict.fromkeys(block.shape for block in config.attention_blocks)),
        vocab_size=config.vocab_size,
        experts=moe.count + shared if moe else 0,
        top_k=top_k,
        quantized_inputs=max(inputs) if any_format or config.quantizes_input else 0,
        batch_invariant=batch_invariant,
        pools=bool(config.pooling or config.drafts_after),
        sandwiched=bool(config.softcap) or any(block.output_norm for block in config.blocks),
        delta_key_heads=len(delta_net.key_heads) if delta_net else 0,
        delta_value_heads=len(delta_net.value_heads) if delta_net else 0,
        gated_attention=attention.gated,
        shared_expert=bool(moe and moe.shared_gated),
        router=replace(moe.router, shared=shared) if moe else Router(),
    )
