"""One layer to W8A8 by SmoothQuant (Xiao et al., 2022).

A token's activations share one 8-bit scale, so a few large channels would leave the rest no precision.
Channel scales move half of each channel's size into the weights, which are even enough to take it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Weight
from ...gpu.formats.w8a8 import W8A8Weight
from ...models.config import ModelConfig
from ...models.weights import LayerWeights, Mlp
from .arrays import Arrays, Floats
from .calibration import Statistics
from .mlps import mlps_of, with_mlps
from .scales import MIN_SCALE, Sources, fold_into_gain, scaled_router, value_sources

MAX_SCALE = 256  # over the median channel's


def smooth_layer(
    arrays: Arrays, config: ModelConfig, weights: LayerWeights, statistics: Statistics
) -> LayerWeights:
    def balanced(site: str, parts: Iterable[Weight], sources: Sources) -> Floats:
        absmax = statistics.get(f"{site}.absmax")
        if absmax is None or absmax.shape != sources.shape or not np.isfinite(absmax).all():
            raise NybbleError(f"the saved statistics of {site} are missing or damaged: calibrate again")
        return _balance(arrays, absmax, parts, sources)

    hidden, sources = np.arange(config.hidden), value_sources(config)
    at_o = balanced("o", [weights.o], sources)
    wanted = balanced("qkv", (weights.q, weights.k, weights.v), hidden)
    attention_norm, at_qkv = fold_into_gain(config, weights.attention_norm, wanted)
    wanted = balanced("gate_up", (part for mlp in mlps_of(weights) for part in (mlp.gate, mlp.up)), hidden)
    mlp_norm, at_gate_up = fold_into_gain(config, weights.mlp_norm, wanted)

    def smoothed(mlp: Mlp) -> Mlp:
        if weights.router:  # an expert sees too few tokens to tell which of its own channels are large
            at_down: Floats = np.ones(mlp.down.inputs, np.float32)
        else:
            at_down = balanced("down", [mlp.down], np.arange(mlp.down.inputs))
        up = _fold_into_outputs(_rounded(arrays, mlp.up, at_gate_up), at_down)
        return Mlp(_rounded(arrays, mlp.gate, at_gate_up), up, _rounded(arrays, mlp.down, at_down))

    return replace(
        with_mlps(weights, list(map(smoothed, mlps_of(weights)))),
        attention_norm=attention_norm,
        q=_rounded(arrays, weights.q, at_qkv),
        k=_rounded(arrays, weights.k, at_qkv),
        v=_fold_into_outputs(_rounded(arrays, weights.v, at_qkv), at_o),
        o=_rounded(arrays, weights.o, at_o[sources]),
        mlp_norm=mlp_norm,
        router=weights.router and scaled_router(config, weights.router, at_gate_up),
    )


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
