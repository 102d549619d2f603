"""AWQ's channel scales: an input's weights are multiplied by its scale, and what makes it is divided by that.

The layer computes the same function, but an input with a large scale is rounded more finely.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...gpu.delta_net import DELTA_HEAD
from ...gpu.formats.base import Weight
from ...gpu.formats.dense import DTYPES, DenseWeight
from ...gpu.formats.int4 import Int4Weight
from ...gpu.formats.int8 import Int8Weight
from ...gpu.formats.w8a8 import W8A8Weight
from ...models.blocks.attention import AttentionConfig
from ...models.blocks.block import BlockConfig, BlockWeights
from ...models.blocks.delta_net import DeltaNetConfig
from ...models.blocks.latent_attention import LatentAttentionConfig
from ...models.blocks.moe import MoeConfig
from ...models.config import ModelConfig
from ...models.families.table import FAMILIES
from .arrays import Arrays, Floats, Tensor
from .grid import MAX_STEP, MIN_STEP

Sources = NDArray[np.intp]  # for each input, the channel that makes it. Those with one source share a scale.

POWER = 8  # of the norm that stands in for a group's largest weight: a power of two
ROUNDS = 8
MIN_SCALE, MAX_SCALE = 1 / 8, 32  # they keep activations and gains well within float16
MIN_CENTRED_GAIN = 2.0**-7  # the step of bfloat16 just below -1
INNER_ROLES = ("q_b", "kv_b")  # these read latent attention's own norms


def input_roles(block: BlockConfig) -> list[str]:
    """The quantized matrices that read the block's norm: all but the last and the INNER_ROLES."""
    *first, _ = block.projections.values()
    quantized = (role for parts in first for role, matrix in parts.items() if not matrix.dense)
    return [role for role in quantized if role not in INNER_ROLES]


def input_sources(block: BlockConfig) -> Sources:
    """The channel behind each input of the last projection: an output of v or up, or a delta net's gain.

    Query heads that share a KV head share those, and all of a delta net's heads share one norm.
    """
    if isinstance(block, DeltaNetConfig):
        return np.tile(np.arange(DELTA_HEAD), len(block.value_heads))
    if isinstance(block, LatentAttentionConfig):
        return np.arange(len(block.heads) * block.value_size)
    if not isinstance(block, AttentionConfig):
        return np.arange(len(block.matrices["down"].cut.inputs))
    channels = np.arange(len(block.kv_heads) * block.head_size).reshape(len(block.kv_heads), 1, -1)
    return channels.repeat(len(block.heads) // len(block.kv_heads), axis=1).ravel()


def search_scales(
    arrays: Arrays, matrices: Iterable[Tensor], costs: Floats, group: int, sources: Sources
) -> Floats:
    """A scale for each source, for [inputs][outputs] matrices that share their inputs.

    Rounding adds noise in proportion to a group's range, so the loss to expect is the sum over groups of
    (Σ cost / scale² over its inputs) · (Σ range² over the outputs). With a norm for the range, that is convex
    in the scales' logarithms. Each round moves every scale to where its two derivatives balance.
    """
    powers = [_powers(arrays, matrix, group) for matrix in matrices]
    relative = (costs / costs.mean()).astype(np.float64).reshape(-1, group)
    scales = np.ones(sources.max() + 1)
    for _ in range(ROUNDS):
        own = scales[sources].reshape(-1, group)
        raised = arrays.floats(own[:, None] ** POWER)
        ranges, slopes = np.zeros((len(own), 1)), np.zeros(own.shape)
        for each in powers:
            sums = raised @ each  # [groups][1][outputs]
            squares = sums ** (2 / POWER)
            ranges += arrays.host(squares.sum(axis=2))
            slopes += arrays.host(each @ (squares / sums).reshape(len(own), -1, 1))[..., 0]
        gain = np.bincount(sources, (relative * ranges).ravel())
        loss = np.bincount(sources, (slopes * (relative / own**2).sum(axis=1, keepdims=True)).ravel())
        scales = (gain / loss) ** (1 / (POWER + 2))
        scales = (scales / np.median(scales)).clip(MIN_SCALE, MAX_SCALE)
    return scales.astype(np.float32)


def _powers(arrays: Arrays, matrix: Tensor, group: int) -> Tensor:
    """|weight|^POWER, relative to the matrix's usual size, within bounds that keep it a normal float."""
    sizes = arrays.xp.abs(matrix)
    usual = float(sizes.mean()) or 1.0
    powers = (sizes / usual).clip(1e-2, 1e2)
    for _ in range(POWER.bit_length() - 1):  # many times faster than `**`
        powers *= powers
    return powers.reshape(-1, group, matrix.shape[1])


def fold_into_norm(
    config: ModelConfig, weights: BlockWeights, wanted: Floats, norm: str | None = None
) -> tuple[BlockWeights, Floats]:
    """Divide the block's input, or an inner `norm`'s output, by scales near those wanted, and return them.

    The matrices that stay in floats, such as a router, are multiplied by them. The `input_roles` must follow.
    """
    block = weights.config
    folded, scales = _fold_into_gain(config, weights, norm or next(iter(block.gains)), wanted)
    if isinstance(block, MoeConfig) and block.learnt_scales:  # its router has a norm of its own
        return folded, scales
    floats = [role for role, matrix in block.matrices.items() if matrix.dense and role not in INNER_ROLES]
    return folded.updated(
        None, **{role: _scaled(config, weights.matrices[role], scales) for role in floats}
    ), scales


def fold_into_source(
    config: ModelConfig, weights: BlockWeights, wanted: Floats
) -> tuple[BlockWeights, Floats]:
    """The same for the `input_sources`. A gate that multiplies them afterwards is left alone."""
    if isinstance(weights.config, DeltaNetConfig):
        return _fold_into_gain(config, weights, "delta_norm", wanted)
    block = weights.config
    if isinstance(block, LatentAttentionConfig):
        of_rows = np.ones((len(block.heads), block.plain_size + block.value_size, 1), np.float32)
        of_rows[:, block.plain_size :, 0] /= wanted.reshape(len(block.heads), -1)
        kv_b = _scaled(config, weights.matrices["kv_b"], of_rows.reshape(-1, 1))
        return weights.updated(None, kv_b=kv_b), wanted
    if isinstance(block, AttentionConfig) and (block.value_norm or "v" not in block.matrices):
        return weights, np.ones_like(wanted)  # a norm follows v, or it serves as k or for other layers too
    role = "v" if isinstance(weights.config, AttentionConfig) else "up"
    return weights.updated(None, **{role: fold_into_outputs(weights.matrices[role], wanted)}), wanted


def fold_into_outputs(weight: Weight, scales: Floats) -> Weight:
    """Only the steps change, so a matrix can be rounded before the scales of the next one are known."""
    bias = None if weight.bias is None else weight.bias / scales
    if isinstance(weight, W8A8Weight):
        return replace(weight, scales=(weight.scales / scales).astype(np.float32), bias=bias)
    assert isinstance(weight, Int4Weight | Int8Weight)
    steps = (weight.scales / (scales if isinstance(weight, Int4Weight) else scales[:, None])).clip(
        MIN_STEP, MAX_STEP
    )
    return replace(weight, scales=steps.astype(weight.scales.dtype), bias=bias)


def _fold_into_gain(
    config: ModelConfig, weights: BlockWeights, role: str, wanted: Floats
) -> tuple[BlockWeights, Floats]:
    """The gain becomes what the checkpoint will hold, and the scales are exact for that.

    Where it holds gain - 1, a small gain has few bits. Those of bfloat16 are then taken, as any type in which
    the model is later loaded keeps them.
    """
    gain = weights.gains[role]
    with np.errstate(all="ignore"):
        if role in FAMILIES[config.family].zero_centred:
            kept = np.copysign(np.maximum(np.abs(gain / wanted), MIN_CENTRED_GAIN), gain)
            folded = (kept - 1).astype(DTYPES["bfloat16"]).astype(np.float32) + 1
        else:
            folded = (gain / wanted).astype(DTYPES[config.dtype]).astype(np.float32)
        usable = np.isfinite(folded.astype(DTYPES[config.dtype])) & (folded != 0) & (gain != 0)
        gains = {**weights.gains, role: np.where(usable, folded, gain)}
        return replace(weights, gains=gains), np.where(usable, gain / folded, np.float32(1))


def _scaled(config: ModelConfig, weight: Weight, scales: Floats) -> DenseWeight:
    values = (weight.dequantize().astype(np.float32) * scales).astype(DTYPES[config.dtype])
    return DenseWeight(weight.name, values, bias=weight.bias)
