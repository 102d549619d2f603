"""The serving decoder, run half a layer at a time over windows of text whose residuals the host keeps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.device import Array, Capacity, Device, Normed, upload, upload_batch, upload_tables
from ...gpu.formats.base import release_pages
from ...gpu.kv_cache import PLAIN, KvFormat, LayerCache, record_type
from ...gpu.spans import Span, pages_for
from ...models.config import ModelConfig
from ...models.layers import Activations, Input, Layer, capacity_of, load_layer
from ...models.rope import rope_table
from ...models.weights import LayerWeights, ModelWeights
from .arrays import Arrays, Floats, Tensor
from .mlps import mlps_of

Half = Literal["attention", "mlp"]
HALVES: tuple[Half, ...] = ("attention", "mlp")
Windows = NDArray[np.int32]  # [windows][tokens]
HEAD_ROWS = 128  # positions that are scored at once, which bounds the logits that are held


def capacity_for(config: ModelConfig, length: int, batch: int) -> Capacity:
    return capacity_of(config, length * batch, batch, HEAD_ROWS, any_format=True)


class Stepper:
    """Takes up to `batch` windows of `length` tokens at once. Residuals are [windows][length][hidden]."""

    def __init__(self, device: Device, arrays: Arrays, config: ModelConfig, length: int, batch: int) -> None:
        self.device, self.arrays, self.config = device, arrays, config
        self._length, self._batch = length, batch
        self._activations = Activations(device, config, batch * length)
        self._rope = upload(device, rope_table(config, length))
        pages = np.arange(batch * pages_for(length)).reshape(batch, -1)
        self._tables = upload_tables(device, np.zeros((batch, length)), pages)
        record_bytes = record_type(PLAIN, config.stored_head_size, device.dtype).itemsize
        pool = device.empty((pages.size, config.kv_heads, record_bytes), np.uint8)
        self._cache: LayerCache[Array] = LayerCache(pool, KvFormat())

    def at(self, index: int) -> Stepper:
        """The stepper for one layer, which may see only a sliding window. They share their buffers."""
        own = copy.copy(self)
        own._cache = replace(self._cache, window=self.config.windows[index])
        return own

    def batches(self, residuals: Floats) -> Iterator[Floats]:
        return (residuals[first : first + self._batch] for first in range(0, len(residuals), self._batch))

    @contextmanager
    def loaded(self, weights: LayerWeights) -> Iterator[Layer]:
        self.arrays.make_room()
        with self.device.scratch():
            yield load_layer(self.device, self.config, weights)

    def run(
        self, layer: Layer, half: Half, residuals: Floats, see: Callable[[Tensor], None] | None = None
    ) -> Array:
        """One batch's new residual, on the device until the next run. `see` gets the input of o or down."""
        device, activations = self.device, self._activations
        residual = activations.residual[: len(residuals) * self._length]
        device.write(residual, residuals.reshape(residual.shape))

        def observe(name: str, value: Input) -> None:
            if see and name in ("o", "down"):
                see(self.arrays.observed(value))

        if half == "mlp":
            activations.mlp(layer, Normed(residual, layer.mlp_norm), observe=observe)
            return residual
        spans = [Span(slot, 0, self._length, 0) for slot in range(len(residuals))]
        work = replace(device.attention_work, use_decode=False)
        with device.scratch():
            batch = upload_batch(device, spans, work, pages_for(self._length))
            activations.attention(layer, batch, self._tables, self._rope, self._cache, observe=observe)
        return residual

    def advance(
        self, layer: Layer, half: Half, residuals: Floats, see: Callable[[Tensor], None] | None = None
    ) -> None:
        """Add the half's work to the residuals of any number of windows, in place."""
        for some in self.batches(residuals):
            some[:] = self.device.read(self.run(layer, half, some, see)).reshape(some.shape)

    def rows(self, residuals: Floats) -> Tensor:
        return self.arrays.floats(residuals.reshape(-1, self.config.hidden))

    def inverse_rms(self, rows: Tensor) -> Tensor:
        """[rows][1]: what a norm multiplies each row by, before its gain."""
        return ((rows * rows).mean(axis=1, keepdims=True) + self.config.norm_eps) ** -0.5

    def normed(self, residuals: Floats, gain: Floats) -> Tensor:
        """What goes into qkv or gate_up. The decoder norms inside that matmul, so it cannot show it."""
        rows = self.rows(residuals)
        return rows * self.inverse_rms(rows) * self.arrays.floats(gain)


def embed(weights: ModelWeights, windows: Windows) -> Floats:
    table = weights.embedding().values
    residuals: Floats = table[windows].astype(np.float32)
    release_pages(table)
    return residuals


@contextmanager
def layer_of(weights: ModelWeights, index: int) -> Iterator[LayerWeights]:
    """A layer's weights, whose mapped pages are given back afterwards."""
    layer = weights.layer(index)
    yield layer
    last = mlps_of(layer)[-1]  # a layer may span files
    for weight in (layer.q, layer.k, layer.v, layer.o, layer.gate, layer.up, layer.down, last.down):
        release_pages(weight.data)


def require_finite(name: str, values: Any) -> None:
    if not np.isfinite(values).all():
        raise NybbleError(f"the activations at {name} overflow: try --device cpu, which computes in float32")
