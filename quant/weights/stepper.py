"""Runs the serving decoder's blocks, one at a time, over windows of text whose residuals the host keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from ... import NybbleError
from ...gpu.device import Array, Capacity, Device, Norm, upload, upload_batch, upload_tables
from ...gpu.formats.base import release_pages
from ...gpu.spans import Span, pages_for
from ...gpu.trace import TracedCall, Tracer
from ...models.blocks.attention import Attention, AttentionConfig
from ...models.blocks.block import Block, BlockWeights
from ...models.blocks.per_layer import PerLayer
from ...models.blocks.residual import Activations
from ...models.blocks.state import StateAllocator
from ...models.blocks.step import Step
from ...models.config import ModelConfig
from ...models.decoder import capacity_of
from ...models.rope import Rope, rope_table
from ...models.weights import ModelWeights
from .arrays import Arrays, Floats, Tensor
from .streams import keys_and_values, per_layer_inputs, shared_columns

LoadedBlock = tuple[Block, Any, Activations]  # with its state
Observer = Callable[[Tensor], None]  # is given the input of a block's last projection, but for experts'
HEAD_ROWS = 128  # positions that are scored at once, which bounds the logits that are held


def capacity_for(config: ModelConfig, length: int, batch: int) -> Capacity:
    return capacity_of(config, length * batch, batch, HEAD_ROWS, any_format=True)


class Stepper:
    """Takes up to `batch` windows of `length` tokens at once. Residuals are laid out as streams.py says."""

    def __init__(self, device: Device, arrays: Arrays, model: ModelWeights, length: int, batch: int) -> None:
        self.device, self.arrays, self.config = device, arrays, model.config
        self._model, self._shared = model, shared_columns(model.config)
        self._length, self._batch = length, batch
        self._pages = np.arange(batch * pages_for(length)).reshape(batch, -1)
        self._tables = upload_tables(device, np.zeros((batch, length)), self._pages)

    def batches(self, residuals: Floats) -> Iterator[Floats]:
        return (residuals[first : first + self._batch] for first in range(0, len(residuals), self._batch))

    def _rope_table(self, rope: Rope, head_size: int) -> Floats:
        """The one that a prompt of this length would be served with."""
        tables = rope_table(rope, head_size, self._length, self.config.context)
        return tables[-self._length :] if self._length > rope.original_context else tables

    @contextmanager
    def loaded(self, weights: BlockWeights) -> Iterator[LoadedBlock]:
        device = self.device
        self.arrays.make_room()
        with device.scratch():
            block = weights.config.load(device, weights)
            allocator = StateAllocator(device, self._pages.size, iter(()), self._rope_table, self._batch)
            if isinstance(own := weights.config, AttentionConfig) and own.shares_kv:
                allocator.latest[own.shape] = allocator.kv_cache(len(own.kv_heads), own.head_size, own.window)
            state = block.new_state(allocator)
            yield block, state, Activations(device, [block], device.capacity.rows, self.config.hidden)

    def run(self, loaded: LoadedBlock, residuals: Floats, observe: Observer | None = None) -> Array:
        """One batch's new residual, on the device until the next run."""
        device, (block, state, activations) = self.device, loaded
        *_, last = block.matrices.values()

        def enqueue(call: TracedCall) -> None:
            if observe and call.operation == "matmul" and call.arguments[1] is last:
                observe(self.arrays.observed(call.arguments[0]))
            call.enqueue()

        spans = [Span(slot, 0, self._length, 0) for slot in range(len(residuals))]
        with device.scratch():
            work = device.attention_work.whole_prefills()
            batch = upload_batch(device, spans, work, pages_for(self._length))
            step = activations.step(cast(Device, Tracer(device, enqueue)), batch, self._tables)
            self._enter(block, state, step, residuals.reshape(len(step.residual), -1))
            activations.run([block], [state], step)
        return step.residual

    def advance(self, weights: BlockWeights, residuals: Floats, observe: Observer | None = None) -> None:
        """Add the block's output to the residuals of any number of windows, in place."""
        with self.loaded(weights) as loaded:
            for some in self.batches(residuals):
                result = self.device.read(self.run(loaded, some, observe))
                some[..., : self.config.hidden] = result.reshape(*some.shape[:2], -1)
                self._keep_shared(loaded, some)

    def watch(self, weights: BlockWeights, residuals: Floats, observe: Observer) -> None:
        """The same, but the residuals stay as they are."""
        with self.loaded(weights) as loaded:
            for some in self.batches(residuals):
                self.run(loaded, some, observe)

    def _enter(self, block: Block, state: Any, step: Step, rows: Floats) -> None:
        """Give the device the residual, and what the block would have had from earlier in a whole step."""
        device, hidden = self.device, self.config.hidden
        device.write(step.residual, np.ascontiguousarray(rows[:, :hidden]))
        if isinstance(block, PerLayer):
            own = block.config
            inputs = np.zeros((len(rows), own.layers, own.width), np.float32)
            inputs[:, own.layer] = per_layer_inputs(self._model, own, rows[:, hidden].astype(np.intp))
            device.write(step[own.inputs], inputs.reshape(len(rows), -1))
        elif isinstance(block, Attention) and block.config.shares_kv:  # any queries will do to fill the cache
            out, (cache, rope) = step[block.attended], state
            qkv = np.hstack([np.zeros(out.shape, np.float32), rows[:, self._shared[block.config.shape]]])
            given, tables = upload(device, qkv.astype(device.dtype)), step.tables.for_layer(cache.window)
            device.attend(step.batch, tables, given, rope, cache, out, options=block.options)

    def _keep_shared(self, loaded: LoadedBlock, some: Floats) -> None:
        block, _, activations = loaded
        if isinstance(block, Attention) and not block.config.shares_kv and block.config.shape in self._shared:
            qkv = self.device.read(activations.workspace[block.qkv.output][: len(some) * self._length])
            norm = block.qk_norm and Norm(self.device.read(block.qk_norm.gain), block.qk_norm.epsilon)
            kept = keys_and_values(block.config, qkv.astype(np.float32), norm)
            some[..., self._shared[block.config.shape]] = kept.reshape(*some.shape[:2], -1)

    def rows(self, residuals: Floats) -> Tensor:
        return self.arrays.floats(residuals.reshape(-1, residuals.shape[-1])[:, : self.config.hidden])

    def inverse_rms(self, rows: Tensor) -> Tensor:
        """[rows][1]: what RMSNorm multiplies each row by, before its gain."""
        return ((rows * rows).mean(axis=1, keepdims=True) + self.config.norm_eps) ** -0.5

    def normed(self, residuals: Floats, gain: Floats) -> Tensor:
        """A block's input. The device fuses this norm into a matmul, so it cannot be observed there."""
        rows = self.rows(residuals)
        return rows * self.inverse_rms(rows) * self.arrays.floats(gain)


@contextmanager
def layer_of(weights: ModelWeights, index: int) -> Iterator[list[BlockWeights]]:
    """A layer's weights, whose mapped pages are released afterwards."""
    layer = weights.layer(index)
    yield layer
    for block in layer:  # a layer may span files
        for matrices in (block.matrices, *block.experts[:1], *block.experts[-1:]):
            for weight in matrices.values():
                release_pages(weight.data)


def require_finite(name: str, values: Any) -> None:
    if not np.isfinite(values).all():
        raise NybbleError(f"the activations at {name} overflow: try --device cpu, which computes in float32")
