"""One block to W8A8 by SmoothQuant (Xiao et al., 2022).

A token's activations share one 8-bit scale, so a few large channels would leave the rest no precision.
Channel scales move half of each channel's size into the weights, which are even enough to take it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Weight
from ...gpu.formats.w8a8 import W8A8Weight
from ...models.blocks.block import BlockWeights
from ...models.blocks.branches import DENSE, BranchesConfig
from ...models.blocks.moe import shared_expert
from ...models.blocks.per_layer import PerLayerConfig
from ...models.config import ModelConfig
from .arrays import Arrays, Floats
from .calibration import Statistics
from .experts import with_experts
from .scales import (
    MIN_SCALE,
    Sources,
    fold_into_norm,
    fold_into_outputs,
    fold_into_source,
    input_roles,
    input_sources,
)

MAX_SCALE = 256  # over the median channel's


def smooth_block(
    arrays: Arrays, config: ModelConfig, weights: BlockWeights, statistics: Statistics
) -> BlockWeights:
    if isinstance(block := weights.config, PerLayerConfig):
        return weights
    if isinstance(block, BranchesConfig):
        mlp, moe = block.split(weights)
        dense = {
            name.removeprefix(DENSE): each for name, each in statistics.items() if name.startswith(DENSE)
        }
        return block.joined(
            weights, smooth_block(arrays, config, mlp, dense), smooth_block(arrays, config, moe, statistics)
        )

    def balanced(projection: str, parts: Iterable[Weight], sources: Sources) -> Floats:
        absmax = statistics.get(f"{projection}.absmax")
        if absmax is None or absmax.shape != sources.shape or not np.isfinite(absmax).all():
            raise NybbleError(f"the saved statistics of {projection} are missing or damaged: calibrate again")
        return _balance(arrays, absmax, parts, sources)

    def rounded(matrices: Mapping[str, Weight]) -> dict[str, Weight]:
        return {role: _rounded(arrays, matrices[role], at_input) for role in roles}

    def expert(mlp: Mapping[str, Weight], scales: Floats) -> dict[str, Weight]:
        own = rounded(mlp)
        return own | {
            "up": fold_into_outputs(own["up"], scales),
            "down": _rounded(arrays, mlp["down"], scales),
        }

    inner, shared = (weights.config.experts or [weights.config])[0], shared_expert(weights)
    (first, *_, last), (*_, output) = inner.projections, inner.matrices
    roles, sources = input_roles(inner), input_sources(inner)
    branches = chain(weights.experts or [weights.matrices], filter(None, [shared]))
    wanted = balanced(first, (each[role] for each in branches for role in roles), np.arange(config.hidden))
    folded, at_input = fold_into_norm(config, weights, wanted)
    if q_b := weights.matrices.get("q_b"):
        wanted = balanced("q_b", [q_b], np.arange(q_b.inputs))
        folded, scales = fold_into_norm(config, folded, wanted, "q_a_norm")
        folded = folded.updated(None, q_b=_rounded(arrays, q_b, scales))
    if not weights.experts:
        matrix, folded = weights.matrices[output], folded.updated(None, **rounded(weights.matrices))
        folded, scales = fold_into_source(config, folded, balanced(last, [matrix], sources))
        return folded.updated(None, **{output: _rounded(arrays, matrix, scales[sources])})
    # A routed expert sees too few tokens to tell which of its own channels are large.
    experts = [expert(mlp, np.ones(len(sources), np.float32)) for mlp in weights.experts]
    if shared:
        shared = expert(shared, balanced(last, [shared["down"]], np.arange(shared["down"].inputs)))
    return with_experts(folded, experts, shared)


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
