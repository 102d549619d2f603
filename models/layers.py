"""One pre-norm transformer layer, written in the operations of gpu/device.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..gpu.batch import Batch
from ..gpu.device import Array, Device, Epilogue, Matrix, Norm, Normed, upload
from ..gpu.kv_cache import LayerCache
from ..gpu.tables import Tables
from .config import ModelConfig
from .roles import LayerWeights

# Up to this many rows a matmul can norm its own input, which makes a layer five launches.
FUSED_NORM_ROWS = 8

Input = Array | Normed[Array]
# For calibration. It is shown what goes into "qkv", "o", "gate_up" and "down", and qkv's output as "heads".
Observer = Callable[[str, Input], None]


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm[Array]
    qkv: Matrix
    o: Matrix
    mlp_norm: Norm[Array]
    gate_up: Matrix
    down: Matrix


def load_norm(device: Device, config: ModelConfig, gain: NDArray[np.float32]) -> Norm[Array]:
    return Norm(upload(device, gain), config.norm_eps)


def load_layer(device: Device, config: ModelConfig, weights: LayerWeights) -> Layer:
    return Layer(
        attention_norm=load_norm(device, config, weights.attention_norm),
        qkv=device.load_matrix([weights.q, weights.k, weights.v]),
        o=device.load_matrix([weights.o]),
        mlp_norm=load_norm(device, config, weights.mlp_norm),
        gate_up=device.load_matrix([weights.gate, weights.up], gated=True),
        down=device.load_matrix([weights.down]),
    )


class Activations:
    """The residual, and the buffers that a layer works in. `add_up` sums an array over the ranks, if any."""

    def __init__(
        self, device: Device, config: ModelConfig, rows: int, add_up: Callable[[Array], None] | None = None
    ) -> None:
        self._device, self._add_up = device, add_up
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.residual = device.empty((rows, config.hidden), np.float32)
        self._partial = device.empty((rows, config.hidden), np.float32)
        self._normed = device.empty((rows, config.hidden), device.dtype)
        self._qkv = device.empty((rows, queries + 2 * keys), device.dtype)
        self._attended = device.empty((rows, queries), device.dtype)
        self._gated = device.empty((rows, config.intermediate), device.dtype)

    def run(
        self,
        layer: Layer,
        batch: Batch[Array],
        tables: Tables[Array],
        rope: Array,
        cache: LayerCache[Array],
        *,
        x: Input | None = None,
        next_norm: Norm[Array] | None = None,
        observe: Observer = lambda name, value: None,
    ) -> Input:
        """Add the layer's work to the residual of the step's rows.

        Layers are chained by passing on, as `x`, what the last one returned: the residual under `next_norm`.
        """
        device, rows = self._device, len(batch.rows)
        qkv, attended, gated = self._qkv[:rows], self._attended[:rows], self._gated[:rows]

        x = Normed(self.residual[:rows], layer.attention_norm) if x is None else x
        observe("qkv", x)
        device.matmul(x, layer.qkv, qkv, Epilogue.ACTIVATION)
        observe("heads", qkv)
        device.attend(batch, tables, qkv, rope, cache, attended)
        observe("o", attended)
        x = self._add_and_norm(attended, layer.o, layer.mlp_norm)
        observe("gate_up", x)
        device.matmul(x, layer.gate_up, gated, Epilogue.SWIGLU)
        observe("down", gated)
        return self._add_and_norm(gated, layer.down, next_norm or layer.mlp_norm, wanted=bool(next_norm))

    def _add_and_norm(self, x: Array, matrix: Matrix, norm: Norm[Array], *, wanted: bool = True) -> Input:
        """Add x @ matrix.T to the residual, and return the residual normed for the next matmul."""
        rows = len(x)
        residual = self.residual[:rows]
        if not self._add_up and (rows <= FUSED_NORM_ROWS or not wanted):
            self._device.matmul(x, matrix, residual, Epilogue.RESIDUAL)
            return Normed(residual, norm)
        partial, normed = self._partial[:rows], self._normed[:rows]
        self._device.matmul(x, matrix, partial, Epilogue.PARTIAL)
        if self._add_up:
            self._add_up(partial)
        self._device.add_norm(partial, matrix.bias, residual, norm, normed)
        return normed
