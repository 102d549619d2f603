"""A mixture of experts to 4 bits.

Every expert reads one norm, so gate and up are fitted on all the tokens, and an expert that the text seldom
reaches is fitted as well as any. Each down is fitted on its own expert's tokens.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...gpu.formats.base import Weight
from ...models.blocks.block import BlockWeights
from ...models.blocks.moe import MoeConfig
from .arrays import Arrays, Floats, Tensor
from .fitting import InputFit, Residuals, Sums, fit_output
from .scales import fold_into_outputs, scaled_router
from .stepper import Stepper

SAMPLED = 4  # experts, for the search of the scales that all share
ROWS = 4096  # of one expert's tokens, at a time


def fit_experts(
    stepper: Stepper, weights: BlockWeights, sums: Sums, residuals: Residuals, group: int
) -> BlockWeights:
    """`sums` are of the block's inputs, for these residuals."""
    arrays, config, gain = stepper.arrays, stepper.config, weights.input_gain
    assert isinstance(weights.config, MoeConfig)
    sampled: Any = weights.experts[:: -(-len(weights.experts) // SAMPLED)]
    fit = InputFit(config, sums, gain, [mlp[role] for mlp in sampled for role in ("gate", "up")], group)
    router = scaled_router(config, weights.matrices["router"], fit.scales)
    batches = stepper.batches(residuals.quantized)
    logits = [arrays.host(_linear(arrays, stepper.normed(some, fit.gain), router)) for some in batches]
    original, quantized = (each.reshape(-1, config.hidden) for each in residuals)

    def fitted(mlp: Any, routing_weights: Floats) -> dict[str, Weight]:
        gate, up, down = fit.rounded(mlp["gate"]), fit.rounded(mlp["up"]), mlp["down"]
        own, down_values = Sums(arrays, down.inputs, config.hidden), arrays.floats(down.values)
        assigned = np.flatnonzero(routing_weights)
        for rows in (assigned[first : first + ROWS] for first in range(0, len(assigned), ROWS)):
            inverse_rms = stepper.inverse_rms(stepper.rows(original[rows]))
            weighting = arrays.floats(routing_weights[rows, None]) * inverse_rms
            wanted = _gated(arrays, stepper.normed(original[rows], gain), mlp["gate"], mlp["up"])
            got = _gated(arrays, stepper.normed(quantized[rows], fit.gain), gate, up)
            own.add(got * weighting, ((wanted - got) * weighting) @ down_values.T)
        rounded, scales = fit_output(own, down, np.arange(down.inputs), group)
        return {"gate": gate, "up": fold_into_outputs(up, scales), "down": rounded}

    experts = list(map(fitted, weights.experts, _route(weights.config, np.concatenate(logits)).T))
    return replace(weights.updated(fit.gain, router=router), experts=experts)


def _route(experts: MoeConfig, logits: Floats) -> Floats:
    """[tokens][experts]: the routing weights, and 0 outside the top k."""
    weights: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    total = weights.sum(axis=1, keepdims=True)
    np.put_along_axis(weights, np.argsort(-logits, axis=1)[:, experts.top_k :], 0, axis=1)
    weights /= weights.sum(axis=1, keepdims=True) if experts.normalise else total
    return weights


def _linear(arrays: Arrays, x: Tensor, weight: Weight) -> Tensor:
    y = x @ arrays.floats(weight.dequantize()).T
    return y if weight.bias is None else y + arrays.floats(weight.bias)


def _gated(arrays: Arrays, x: Tensor, gate: Weight, up: Weight) -> Tensor:
    opening = _linear(arrays, x, gate)
    return opening / (1 + arrays.xp.exp(-opening.clip(-80, 80))) * _linear(arrays, x, up)
