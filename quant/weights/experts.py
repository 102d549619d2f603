"""A routed MLP to 4 bits.

Every expert reads one norm, so gate and up are fitted on all the tokens, and an expert that the text seldom
calls is fitted as well as any. Each down is fitted on its own expert's tokens.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...gpu.formats.base import Weight
from ...models.config import Experts
from ...models.weights import LayerWeights, Mlp
from .arrays import Arrays, Floats, Tensor
from .fitting import Readers, Sums, fit_writer
from .mlps import with_mlps
from .scales import fold_into_outputs, scaled_router
from .stepper import Stepper

SAMPLED = 4  # experts, for the search of the scales that all share
ROWS = 4096  # of one expert's tokens, at a time


def fit_experts(
    stepper: Stepper, weights: LayerWeights, sums: Sums, original: Floats, quantized: Floats, group: int
) -> LayerWeights:
    """`sums` are of the norm's outputs, for these two streams of residuals."""
    arrays, config = stepper.arrays, stepper.config
    assert weights.router and config.experts
    sampled: list[Any] = list(weights.experts[:: -(-len(weights.experts) // SAMPLED)])
    parts = [part for mlp in sampled for part in (mlp.gate, mlp.up)]
    readers = Readers(config, sums, weights.mlp_norm, parts, group)
    router = scaled_router(config, weights.router, readers.scales)
    logits = [
        _linear(arrays, stepper.normed(some, readers.gain), router) for some in stepper.batches(quantized)
    ]
    shares = _route(config.experts, np.concatenate(list(map(arrays.host, logits))))
    theirs, ours = (each.reshape(-1, config.hidden) for each in (original, quantized))

    def fitted(mlp: Any, shares: Floats) -> Mlp:
        gate, up, chosen = readers.rounded(mlp.gate), readers.rounded(mlp.up), np.flatnonzero(shares)
        own, down = Sums(arrays, mlp.down.inputs, config.hidden), arrays.floats(mlp.down.values)
        for rows in (chosen[first : first + ROWS] for first in range(0, len(chosen), ROWS)):
            share = arrays.floats(shares[rows, None]) * stepper.inverse_rms(stepper.rows(theirs[rows]))
            wanted = _gated(arrays, stepper.normed(theirs[rows], weights.mlp_norm), mlp.gate, mlp.up)
            got = _gated(arrays, stepper.normed(ours[rows], readers.gain), gate, up)
            own.add(got * share, ((wanted - got) * share) @ down.T)
        rounded, scales = fit_writer(own, mlp.down, np.arange(mlp.down.inputs), group)
        return Mlp(gate, fold_into_outputs(up, scales), rounded)

    experts = list(map(fitted, weights.experts, shares.T))
    return replace(with_mlps(weights, experts), mlp_norm=readers.gain, router=router)


def _route(experts: Experts, logits: Floats) -> Floats:
    """[tokens][experts]: the weight of each expert's output, and 0 where it is not chosen."""
    shares: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    total = shares.sum(axis=1, keepdims=True)
    np.put_along_axis(shares, np.argsort(-logits, axis=1)[:, experts.top_k :], 0, axis=1)
    shares /= shares.sum(axis=1, keepdims=True) if experts.normalise else total
    return shares


def _linear(arrays: Arrays, x: Tensor, weight: Weight) -> Tensor:
    y = x @ arrays.floats(weight.dequantize()).T
    return y if weight.bias is None else y + arrays.floats(weight.bias)


def _gated(arrays: Arrays, x: Tensor, gate: Weight, up: Weight) -> Tensor:
    opening = _linear(arrays, x, gate)
    return opening / (1 + arrays.xp.exp(-opening.clip(-80, 80))) * _linear(arrays, x, up)
