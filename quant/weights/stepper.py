"""Runs the serving decoder's blocks, one at a time, over windows of text whose residuals the host keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.device import Array, Capacity, Device, upload_batch, upload_tables
from ...gpu.formats.base import release_pages
from ...gpu.spans import Span, pages_for
from ...gpu.trace import TracedCall, Tracer
from ...models.blocks.block import Block, BlockWeights
from ...models.blocks.residual import Activations
from ...models.blocks.state import StateAllocator
from ...models.config import ModelConfig
from ...models.decoder import capacity_of
from ...models.rope import rope_table
from ...models.weights import ModelWeights
from .arrays import Arrays, Floats, Tensor

Windows = NDArray[np.int32]  # [windows][tokens]
LoadedBlock = tuple[Block, Any, Activations]  # with its state
Observer = Callable[[Tensor], None]  # is given the input of a block's last projection, but for experts'
HEAD_ROWS = 128  # positions that are scored at once, which bounds the logits that are held


def capacity_for(config: ModelConfig, length: int, batch: int) -> Capacity:
    return capacity_of(config, length * batch, batch, HEAD_ROWS, any_format=True)


class Stepper:
    """Takes up to `batch` windows of `length` tokens at once. Residuals are [windows][length][hidden]."""

    def __init__(self, device: Device, arrays: Arrays, config: ModelConfig, length: int, batch: int) -> None:
        self.device, self.arrays, self.config = device, arrays, config
        self._length, self._batch = length, batch
        self._pages = np.arange(batch * pages_for(length)).reshape(batch, -1)
        self._tables = upload_tables(device, np.zeros((batch, length)), self._pages)

    def batches(self, residuals: Floats) -> Iterator[Floats]:
        return (residuals[first : first + self._batch] for first in range(0, len(residuals), self._batch))

    @contextmanager
    def loaded(self, weights: BlockWeights) -> Iterator[LoadedBlock]:
        device, table = self.device, partial(rope_table, positions=self._length, context=self.config.context)
        self.arrays.make_room()
        with device.scratch():
            block = weights.config.load(device, weights)
            state = block.new_state(StateAllocator(device, self._pages.size, iter(()), table, self._batch))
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
            device.write(step.residual, residuals.reshape(step.residual.shape))
            activations.run([block], [state], step)
        return step.residual

    def advance(self, weights: BlockWeights, residuals: Floats, observe: Observer | None = None) -> None:
        """Add the block's output to the residuals of any number of windows, in place."""
        with self.loaded(weights) as loaded:
            for some in self.batches(residuals):
                some[:] = self.device.read(self.run(loaded, some, observe)).reshape(some.shape)

    def rows(self, residuals: Floats) -> Tensor:
        return self.arrays.floats(residuals.reshape(-1, self.config.hidden))

    def inverse_rms(self, rows: Tensor) -> Tensor:
        """[rows][1]: what RMSNorm multiplies each row by, before its gain."""
        return ((rows * rows).mean(axis=1, keepdims=True) + self.config.norm_eps) ** -0.5

    def normed(self, residuals: Floats, gain: Floats) -> Tensor:
        """A block's input. The device fuses this norm into a matmul, so it cannot be observed there."""
        rows = self.rows(residuals)
        return rows * self.inverse_rms(rows) * self.arrays.floats(gain)


def embed(weights: ModelWeights, windows: Windows) -> Floats:
    table = weights.embedding().dequantize()
    residuals: Floats = table[windows].astype(np.float32)
    release_pages(table)
    return residuals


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
