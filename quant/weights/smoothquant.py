"""One block to W8A8 by SmoothQuant (Xiao et al., 2022).

A token's activations share one 8-bit scale, so a few large channels would leave the rest no precision.
Channel scales move half of each channel's size into the weights, which are even enough to take it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Weight
from ...gpu.formats.w8a8 import W8A8Weight
from ...models.blocks.block import BlockWeights
from ...models.config import ModelConfig
from .arrays import Arrays, Floats
from .calibration import Statistics
from .scales import MIN_SCALE, Sources, fold_into_gain, input_sources, scaled_router

MAX_SCALE = 256  # over the median channel's


def smooth_block(
    arrays: Arrays, config: ModelConfig, weights: BlockWeights, statistics: Statistics
) -> BlockWeights:
    def balanced(projection: str, parts: Iterable[Weight], sources: Sources) -> Floats:
        absmax = statistics.get(f"{projection}.absmax")
        if absmax is None or absmax.shape != sources.shape or not np.isfinite(absmax).all():
            raise NybbleError(f"the saved statistics of {projection} are missing or damaged: calibrate again")
        return _balance(arrays, absmax, parts, sources)

    inner, branches = (weights.config.experts or [weights.config])[0], weights.experts or [weights.matrices]
    (first, roles), (last, (output,)) = inner.projections.items()
    wanted = balanced(first, (each[role] for each in branches for role in roles), np.arange(config.hidden))
    gain, at_input = fold_into_gain(config, weights.input_gain, wanted)
    sources, (*_, source) = input_sources(inner), roles
    # An expert sees too few tokens to tell which of its own channels are large.
    unscaled = np.ones(len(sources), np.float32)
    at_output = unscaled if weights.experts else balanced(last, [branches[0][output]], sources)

    def smoothed(matrices: Mapping[str, Weight]) -> dict[str, Weight]:
        inputs = {role: _rounded(arrays, matrices[role], at_input) for role in roles}
        folded = _fold_into_outputs(inputs[source], at_output)
        return {**inputs, source: folded, output: _rounded(arrays, matrices[output], at_output[sources])}

    if not weights.experts:
        return weights.updated(gain, **smoothed(weights.matrices))
    router = scaled_router(config, weights.matrices["router"], at_input)
    return replace(weights.updated(gain, router=router), experts=list(map(smoothed, weights.experts)))


def _balance(arrays: Arrays, absmax: Floats, parts: Iterable[Weight], sources: Sources) -> Floats:
    """√(a channel's largest activation / its largest weight), and 1 where it has none of either."""
    activations, weights = np.zeros((2, sources.max() + 1))
    np.maximum.at(activations, sources, absmax)
    for part in parts:
        sizes = arrays.xp.abs(arrays.floats(part.dequantize()))
        np.maximum.at(weights, sources, arrays.host(sizes.max(axis=0)))
    scales = np.ones(len(weights), np.float32)
    if (live := (activations > 0) & (weights > 0)).any():
        ratios = np.sqrt(activations[live] / weights[live])
        scales[live] = (ratios / np.median(ratios)).clip(MIN_SCALE, MAX_SCALE)
    return scales


def _rounded(arrays: Arrays, weight: Weight, scales: Floats) -> W8A8Weight:
    xp, values = arrays.xp, arrays.floats(weight.dequantize()) * arrays.floats(scales)
    steps = xp.maximum(xp.abs(values).max(axis=1) / 127, 1e-30)
    codes = xp.rint(values / steps[:, None]).astype(np.int8)
    return W8A8Weight(weight.name, arrays.host(codes), arrays.host(steps), bias=weight.bias)


def _fold_into_outputs(weight: W8A8Weight, scales: Floats) -> W8A8Weight:
    bias = None if weight.bias is None else weight.bias / scales
    return replace(weight, scales=(weight.scales / scales).astype(np.float32), bias=bias)
