"""AWQ's channel scales: an input's weights are multiplied by its scale, and what makes it is divided by that.

The layer computes the same function, but an input with a large scale is rounded more finely.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Weight
from ...gpu.formats.dense import DTYPES, DenseWeight
from ...gpu.formats.int4 import Int4Weight
from ...models.blocks.attention import AttentionConfig
from ...models.blocks.block import BlockConfig
from ...models.config import ModelConfig
from .arrays import Arrays, Floats, Tensor
from .grid import MAX_STEP, MIN_STEP

Sources = NDArray[np.intp]  # for each input, the channel that makes it. Those with one source share a scale.

POWER = 8  # of the norm that stands in for a group's largest weight
ROUNDS = 8
MIN_SCALE, MAX_SCALE = 1 / 8, 32  # they keep activations and gains well within float16


def input_sources(block: BlockConfig) -> Sources:
    """The output of v or up behind each input of o or down. Query heads that share a KV head share those."""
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
    powers = (sizes / usual).clip(1e-2, 1e2) ** POWER
    return powers.reshape(-1, group, matrix.shape[1])


def fold_into_gain(config: ModelConfig, gain: Floats, scales: Floats) -> tuple[Floats, Floats]:
    """A norm's new gain as the checkpoint will hold it, and the scales that are exact for that gain."""
    with np.errstate(all="ignore"):
        folded = (gain / scales).astype(DTYPES[config.dtype]).astype(np.float32)
        usable = np.isfinite(folded) & (folded != 0)
        return np.where(usable, folded, gain), np.where(usable, gain / folded, np.float32(1))


def fold_into_outputs(weight: Int4Weight, scales: Floats) -> Int4Weight:
    """Only the steps change, so a matrix can be rounded before the scales of the next one are known."""
    steps = (weight.scales / scales).clip(MIN_STEP, MAX_STEP)
    bias = None if weight.bias is None else weight.bias / scales
    return replace(weight, scales=steps.astype(weight.scales.dtype), bias=bias)


def scaled_router(config: ModelConfig, router: Weight, scales: Floats) -> DenseWeight:
    """It stays in floats, but reads the same norm as the experts."""
    values = (router.dequantize().astype(np.float32) * scales).astype(DTYPES[config.dtype])
    return DenseWeight(router.name, values, bias=router.bias)
