"""The vision transformer (ViT; Dosovitskiy et al., 2020): from a tile's pixels to a row for each patch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Epilogue, upload
from ...gpu.formats.dense import DenseWeight
from ...gpu.vision import PIXEL_CENTRE, PIXEL_SCALE, Columns, Gelu, LayerNorm
from ..families.settings import QKV
from .config import EncoderConfig
from .loader import EncoderLinear, EncoderLoader, third_of
from .patch_grid import PatchGrid


@dataclass(frozen=True, slots=True)
class TowerLayer:
    attention_norm: LayerNorm[Array]
    qkv: list[EncoderLinear]  # one that gives all three, or one for each if queries and keys are normed
    qk_norms: list[LayerNorm[Array]]
    o: EncoderLinear
    mlp_norm: LayerNorm[Array]
    up: EncoderLinear
    down: EncoderLinear


class Tower:
    def __init__(self, load: EncoderLoader, vision: EncoderConfig) -> None:
        self._device, self._ops, self._vision = load.device, load.device.vision, vision
        rows, patches, width = vision.max_rows, vision.max_patches, vision.width
        self._embed = load.linear(lambda: [_patch_weight(load, vision)], Epilogue.RESIDUAL, patches)
        self._positions = upload(load.device, _position_table(load, vision))
        self._grid = PatchGrid(load, vision, vision.dynamic.rope_base) if vision.dynamic else None
        self._layers = [_load_layer(load, vision, index) for index in range(vision.layers)]

        self._pixels = load.device.empty((patches * vision.patch**2 * 3,), np.uint8)
        self._position_rows = load.device.empty((rows,), np.int32)
        self._patches = load.activations(patches, self._embed.matrix.inputs)
        self._residual, self._x = load.sums(rows, width), load.activations(rows, width)
        self._qkv = [load.activations(rows, w) for w in ([width] * 3 if vision.qk_norm else [3 * width])]
        self._before_norm = load.sums(rows * vision.qk_norm, width)
        self._inner = load.activations(rows, vision.intermediate)

    def load_tile(self, pixels: NDArray[np.uint8], patches: int) -> None:
        """Upload a tile and cut it into patches. It is apart from `run` so that a graph can hold that."""
        vision, rows = self._vision, self._vision.class_rows + patches
        if self._grid:
            pixels = self._grid.load(pixels)
        else:
            self._device.write(self._position_rows[:rows], position_rows(rows, vision))
        tile = self._pixels[: pixels.size].reshape(*pixels.shape)
        self._device.write(tile, pixels)
        self._ops.cut_patches(tile, vision.patch, self._patches[:patches])

    def run(self, patches: int, layers: range) -> Array:
        """The tile that was loaded last, after these layers: float32 [patches][width], with no final norm."""
        vision, ops, rows = self._vision, self._ops, self._vision.class_rows + patches
        residual, x, inner = self._residual[:rows], self._x[:rows], self._inner[:rows]
        if not layers.start:
            self._embed_positions(residual)
            self._embed(self._patches[:patches], residual[vision.class_rows :])
        for layer in self._layers[layers.start : layers.stop]:
            ops.layer_norm(residual, layer.attention_norm, x)
            queries, keys, values = self._project(layer, x)
            ops.attend_all(queries, keys, values, vision.heads, x)
            layer.o(x, residual)
            ops.layer_norm(residual, layer.mlp_norm, x)
            layer.up(x, inner)
            ops.gelu(inner, Gelu.TANH if vision.tanh_gelu else Gelu.ERF)
            layer.down(inner, residual)
        return residual[vision.class_rows :]

    def _embed_positions(self, out: Array) -> None:
        if self._grid:
            self._grid.embed(self._positions, out)
        else:
            self._ops.take_rows(self._positions, self._position_rows[: len(out)], out)

    def _project(self, layer: TowerLayer, x: Array) -> list[Columns[Array]]:
        """Queries, keys and values. The last matrix gives those of them that are not normed."""
        outs, sums = [out[: len(x)] for out in self._qkv], self._before_norm[: len(x)]
        for linear, norm, out in zip(layer.qkv, layer.qk_norms, outs, strict=False):
            linear(x, sums)
            self._ops.layer_norm(sums, norm, out)
        layer.qkv[-1](x, outs[-1])
        if self._grid:
            self._grid.rotate(outs[-1])
        return [Columns(out, first) for out in outs for first in range(0, out.shape[1], self._vision.width)]


def position_rows(rows: int, vision: EncoderConfig) -> NDArray[np.int32]:
    """MiniCPM-V 2.5 hands its tower a tile's patches as one strip, so they share the table's first row.

    That loses most of their positions, but its own code does so, and its resampler adds the true ones.
    """
    numbers = np.arange(rows, dtype=np.int32)
    return numbers if vision.fold else numbers * vision.table_side // rows


def _position_table(load: EncoderLoader, vision: EncoderConfig) -> NDArray[np.float32]:
    tower, prefix = vision.layout.tower, vision.layout.tower_prefix
    table = load.floats(prefix + tower.positions).reshape(-1, vision.width)
    if tower.class_token:
        table[0] += load.floats(prefix + tower.class_token).ravel()
    return table if vision.fold else table[: vision.table_side]


def _patch_weight(load: EncoderLoader, vision: EncoderConfig) -> DenseWeight:
    """The convolution as a matrix on what `cut_patches` gives, with the normalising of pixels folded in."""
    name = vision.layout.tower_prefix + vision.layout.tower.patches
    frames = load.floats(f"{name}.weight").reshape(vision.width, 3, -1, vision.patch, vision.patch)
    kernel = frames.sum(axis=2).transpose(0, 2, 3, 1) / np.array(vision.deviation, np.float32)
    offsets = (kernel * (PIXEL_CENTRE / 255 - np.array(vision.mean))).sum(axis=(1, 2, 3))
    values = kernel.reshape(vision.width, -1) * (PIXEL_SCALE / 255)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 8)))
    return DenseWeight(name, padded, bias=(load.floats(f"{name}.bias") + offsets).astype(np.float32))


def _load_layer(load: EncoderLoader, vision: EncoderConfig, index: int) -> TowerLayer:
    layout, rows = vision.layout, vision.max_rows
    names = {role: layout.in_layer(index, name) for role, name in layout.tower.in_layer.items()}
    gains = {role: layout.in_layer(index, name) for role, name in layout.tower.gains.items()}

    def projections(*roles: str) -> list[DenseWeight]:
        if names["q"] != names["k"]:
            return [load.weight(names[role]) for role in roles]
        fused = load.weight(names["q"])
        return [third_of(fused.name, fused.values, fused.bias, QKV.index(role)) for role in roles]

    normed = ("q", "k") if vision.qk_norm else ()
    qkv = [load.linear(partial(projections, role), Epilogue.FLOAT, rows) for role in normed]
    qkv.append(load.linear(partial(projections, *QKV[len(normed) :]), Epilogue.ACTIVATION, rows))
    return TowerLayer(
        attention_norm=load.norm(names["attention_norm"], vision.norm_eps),
        qkv=qkv,
        qk_norms=[load.norm(names[f"{role}_norm"], vision.norm_eps) for role in normed],
        o=load.module(names["o"], Epilogue.RESIDUAL, rows, gains.get("o")),
        mlp_norm=load.norm(names["mlp_norm"], vision.norm_eps),
        up=load.module(names["up"], Epilogue.ACTIVATION, rows),
        down=load.module(names["down"], Epilogue.RESIDUAL, rows, gains.get("down")),
    )
