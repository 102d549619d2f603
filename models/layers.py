"""One pre-norm transformer layer, written in the operations of gpu/device.py."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..gpu.batch import Batch
from ..gpu.device import Array, Capacity, Device, Epilogue, Matrix, Norm, Normed, upload
from ..gpu.formats.base import Weight
from ..gpu.kv_cache import LayerCache
from ..gpu.tables import Tables
from .config import Experts, ModelConfig
from .experts import Mixture, load_experts
from .weights import LayerWeights

# Up to this many rows a matmul can norm its own input, which makes a layer five launches.
FUSED_NORM_ROWS = 8

Input = Array | Normed[Array]
# For calibration. It sees what goes into "qkv", "o", "gate_up" and "down", and into attention, "heads".
# It does not see into a routed MLP.
Observer = Callable[[str, Input], None]


def _unobserved(name: str, value: Input) -> None:
    pass


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm[Array]
    qkv: Matrix
    o: Matrix
    mlp_norm: Norm[Array]
    gate_up: Matrix
    down: Matrix
    router: Matrix | None  # with one, gate_up and down are stacks of experts
    head_norm: Norm[Array] | None  # with a gain for queries and one for keys
    orders: Mapping[str, Array]  # for each matrix that does not take its input as it comes


def load_norm(device: Device, config: ModelConfig, gain: NDArray[np.float32]) -> Norm[Array]:
    return Norm(upload(device, gain), config.norm_eps)


def load_layer(device: Device, config: ModelConfig, weights: LayerWeights) -> Layer:
    parts = matrices(weights)
    if weights.experts:
        gate_up, down = load_experts(device, weights.experts)
    else:
        gate_up, down = device.load_matrix(parts["gate_up"], gated=True), device.load_matrix(parts["down"])
    head_norm = None
    if weights.q_norm is not None and weights.k_norm is not None:
        head_norm = load_norm(device, config, np.stack([weights.q_norm, weights.k_norm]))
    return Layer(
        attention_norm=load_norm(device, config, weights.attention_norm),
        qkv=device.load_matrix(parts["qkv"]),
        o=device.load_matrix(parts["o"]),
        mlp_norm=load_norm(device, config, weights.mlp_norm),
        gate_up=gate_up,
        down=down,
        router=device.load_matrix([weights.router]) if weights.router else None,
        head_norm=head_norm,
        orders={name: upload(device, order) for name, order in _orders(config, weights).items()},
    )


def matrices(weights: LayerWeights) -> dict[str, list[Weight]]:
    """The parts of each of a layer's four matrices, with their inputs in the order stored."""
    parts = {
        "qkv": [weights.q, weights.k, weights.v],
        "o": [weights.o],
        "gate_up": [weights.gate, weights.up],
        "down": [weights.down],
    }
    return {name: [replace(part, order=None) for part in each] for name, each in parts.items()}


def _orders(config: ModelConfig, weights: LayerWeights) -> dict[str, NDArray[np.int32]]:
    """The input column for each of a matrix's inputs: for act-order, and for o to skip the heads' padding."""
    firsts = {"qkv": weights.q, "o": weights.o, "gate_up": weights.gate}
    orders = {n: w.order for n, w in firsts.items() if w.order is not None}
    if config.head_size < config.stored_head_size:
        columns = np.arange(config.heads * config.stored_head_size, dtype=np.int32)
        halves = columns.reshape(2 * config.heads, -1)  # each half of a head is padded at its end
        real = halves[:, : config.head_size // 2].ravel()
        orders["o"] = real[orders["o"]] if "o" in orders else real
    return orders


class Activations:
    """The residual, and the buffers that a layer works in."""

    def __init__(
        self,
        device: Device,
        config: ModelConfig,
        rows: int,
        add_up: Callable[[Array], None] | None = None,
        layers: Sequence[Layer] = (),
        *,
        batch_invariant: bool = False,
    ) -> None:
        """`add_up` sums an array over the ranks.

        Given the loaded `layers`, buffers are sized by them, as padding can make them wider than the config.
        """
        self._device, self._add_up = device, add_up
        self._fused_rows = 0 if batch_invariant else FUSED_NORM_ROWS  # the two ways round differently
        heads, stored = config.heads + 2 * config.kv_heads, config.stored_head_size
        padded = config.head_size < stored
        experts = config.experts
        widths = [layer.down.inputs for layer in layers if not layer.router]
        gated = max(widths, default=experts.dense_width if experts else config.intermediate)
        orders = (len(order) for layer in layers for order in layer.orders.values())
        reordered = max([config.heads * config.head_size * padded, *orders])
        self.residual = device.empty((rows, config.hidden), np.float32)
        self._partial = device.empty((rows, config.hidden), np.float32)
        self._normed = device.empty((rows, config.hidden), device.dtype)
        self._qkv = device.empty((rows, heads * config.head_size), device.dtype)
        self._heads = device.empty((rows, heads * stored), device.dtype) if padded or config.qk_norm else None
        self._attended = device.empty((rows, config.heads * stored), device.dtype)
        self._gated = device.empty((rows * gated,), device.dtype)
        self._reordered = device.empty((rows * reordered,), device.dtype)
        self._mixture = experts and Mixture(device, experts, rows, config.hidden, config.intermediate)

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
        observe: Observer = _unobserved,
    ) -> Input:
        """Add the layer's work to the residual of the step's rows.

        Layers are chained by passing on, as `x`, what the last one returned: the residual under `next_norm`.
        """
        x = self.attention(layer, batch, tables, rope, cache, x=x, observe=observe)
        return self.mlp(layer, x, counts=batch.counts, next_norm=next_norm, observe=observe)

    def attention(
        self,
        layer: Layer,
        batch: Batch[Array],
        tables: Tables[Array],
        rope: Array,
        cache: LayerCache[Array],
        *,
        x: Input | None = None,
        observe: Observer = _unobserved,
    ) -> Input:
        device, rows = self._device, len(batch.rows)
        qkv, attended = self._qkv[:rows], self._attended[:rows]
        x = Normed(self.residual[:rows], layer.attention_norm) if x is None else x
        device.matmul(self._input(layer, "qkv", x, observe), layer.qkv, qkv, Epilogue.ACTIVATION)
        if self._heads is not None:
            device.prepare_heads(qkv, layer.head_norm, self._heads[:rows])
            qkv = self._heads[:rows]
        observe("heads", qkv)
        device.attend(batch, tables, qkv, rope, cache, attended)
        return self._add_and_norm(self._input(layer, "o", attended, observe), layer.o, layer.mlp_norm)

    def mlp(
        self,
        layer: Layer,
        x: Input,
        *,
        counts: Array | None = None,
        next_norm: Norm[Array] | None = None,
        observe: Observer = _unobserved,
    ) -> Input:
        """A batch's `counts` say which rows are padding, and those are sent to no expert."""
        if layer.router:
            return self._mix(layer, x, counts, next_norm or layer.mlp_norm)
        gated = _first(self._gated, _rows(x), layer.down.inputs)
        self._device.matmul(self._input(layer, "gate_up", x, observe), layer.gate_up, gated, Epilogue.SWIGLU)
        observe("down", gated)
        return self._add_and_norm(gated, layer.down, next_norm or layer.mlp_norm, wanted=bool(next_norm))

    def _mix(self, layer: Layer, x: Input, counts: Array | None, norm: Norm[Array]) -> Input:
        """Each rank has a slice of every expert, so the ranks still meet once."""
        assert self._mixture
        residual, sums = self.residual[: _rows(x)], self._partial[: _rows(x)]
        routes = self._mixture.route(x, layer.router, len(residual), counts)
        outputs = self._mixture.outputs(Normed(residual, layer.mlp_norm), layer.gate_up, layer.down, routes)
        if not self._add_up:
            self._device.combine(outputs, routes, residual, Epilogue.RESIDUAL)
            return Normed(residual, norm)
        self._device.combine(outputs, routes, sums, Epilogue.PARTIAL)
        return self._finish(sums, None, norm)

    def _input(self, layer: Layer, name: str, x: Input, observe: Observer) -> Input:
        """`x` in the order that the named matrix takes it."""
        if (order := layer.orders.get(name)) is not None:
            reordered = _first(self._reordered, _rows(x), len(order))
            self._device.reorder(x, order, reordered)
            x = reordered
        observe(name, x)
        return x

    def _add_and_norm(self, x: Array, matrix: Matrix, norm: Norm[Array], *, wanted: bool = True) -> Input:
        """Add x @ matrix.T to the residual, and return the residual normed for the next matmul.

        A `Normed` leaves the norm to that matmul, so it costs nothing where the result is not `wanted`.
        """
        rows = len(x)
        residual = self.residual[:rows]
        # The kernel that quantizes the next matmul's input also norms it, at any size.
        if not self._add_up and (rows <= self._fused_rows or matrix.format.quantizes_input or not wanted):
            self._device.matmul(x, matrix, residual, Epilogue.RESIDUAL)
            return Normed(residual, norm)
        self._device.matmul(x, matrix, self._partial[:rows], Epilogue.PARTIAL)
        return self._finish(self._partial[:rows], matrix.bias, norm)

    def _finish(self, partial: Array, bias: Array | None, norm: Norm[Array]) -> Array:
        """Sum `partial` over the ranks, add it and the bias to the residual, and norm that."""
        normed = self._normed[: len(partial)]
        if self._add_up:
            self._add_up(partial)
        self._device.add_norm(partial, bias, self.residual[: len(partial)], norm, normed)
        return normed


def capacity_of(
    config: ModelConfig, rows: int, slots: int, samples: int, *, any_format: bool = False
) -> Capacity:
    """What a device needs for this model, or for a rank's share. With `any_format`, once quantized too."""
    experts = config.experts or Experts(0, 1, normalise=False)
    quantizes = any_format or config.weight_format.quantizes_input
    mlp = max(experts.top_k * max(config.hidden, config.intermediate), experts.dense_width)
    quantized = max(config.heads * config.head_size, mlp) if quantizes else 0
    return Capacity(
        rows=rows,
        slots=slots,
        samples=samples,
        hidden=config.hidden,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_size=config.stored_head_size,
        vocab_size=config.vocab_size,
        experts=experts.count,
        top_k=experts.top_k,
        quantized_inputs=quantized,
    )


def _first(buffer: Array, rows: int, width: int) -> Array:
    return buffer[: rows * width].reshape(rows, width)


def _rows(x: Input) -> int:
    return len(x.residual if isinstance(x, Normed) else x)
