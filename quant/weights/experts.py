"""A mixture of experts.

Every expert reads one norm, so gate and up are fitted on all the tokens, and an expert that the text seldom
reaches is fitted as well as any. Each down is fitted on its own expert's tokens. A shared expert is one
more, which has every token.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...gpu.cpu.experts import select
from ...gpu.device import Epilogue
from ...gpu.formats.base import Weight
from ...models.blocks.block import BlockWeights
from ...models.blocks.moe import MoeConfig, router_gain, router_of, shared_expert
from .arrays import Arrays, Floats, Tensor
from .fitting import InputFit, OutputFit, Residuals, Sums
from .precision import Precisions, under
from .scales import fold_into_outputs
from .sinks import AT_OUTPUT, emphasis
from .stepper import Stepper

SAMPLED = 4  # experts, for the search of the scales that all share
ROWS = 4096  # of one expert's tokens, at a time


def fit_experts(
    stepper: Stepper, weights: BlockWeights, sums: Sums, residuals: Residuals, precisions: Precisions
) -> BlockWeights:
    """`sums` are of the block's inputs, for these residuals."""
    arrays, config, gain = stepper.arrays, stepper.config, weights.input_gain
    assert isinstance(weights.config, MoeConfig)
    shared, activation = shared_expert(weights), weights.config.expert.activation
    of_shared = under("shared_", precisions)
    sampled: Any = [(mlp, precisions) for mlp in weights.experts[:: -(-len(weights.experts) // SAMPLED)]]
    sampled += [(shared, of_shared)] if shared else []
    fit = InputFit(
        config, sums, weights, [(mlp[role], its[role]) for mlp, its in sampled for role in ("gate", "up")]
    )
    folded = fit.weights
    original, quantized = (each.reshape(-1, each.shape[-1]) for each in residuals)
    factors = emphasis(residuals.original, config.hidden, AT_OUTPUT)

    def logits(role: str) -> Floats:
        inputs = (stepper.normed(some, router_gain(folded)) for some in stepper.batches(residuals.quantized))
        return np.concatenate([arrays.host(arrays.linear(x, folded.matrices[role])) for x in inputs])

    def fitted(mlp: Any, routing_weights: Floats, its: Precisions = precisions) -> dict[str, Weight]:
        gate, up, down = fit.rounded(mlp["gate"], its["gate"]), fit.rounded(mlp["up"], its["up"]), mlp["down"]
        own, down_values = Sums(arrays, down.inputs, config.hidden), arrays.floats(down.values)
        assigned = np.flatnonzero(routing_weights)
        for rows in (assigned[first : first + ROWS] for first in range(0, len(assigned), ROWS)):
            inverse_rms = stepper.inverse_rms(stepper.rows(original[rows]))
            weighting = arrays.floats(routing_weights[rows, None]) * inverse_rms
            wanted = gated(arrays, stepper.normed(original[rows], gain), mlp["gate"], mlp["up"], activation)
            got = gated(arrays, stepper.normed(quantized[rows], folded.input_gain), gate, up, activation)
            own.add(got * weighting, ((wanted - got) * weighting) @ down_values.T, factors[rows])
        last = OutputFit(own, down, np.arange(down.inputs), its["down"])
        # The clamped unit is not linear in up, so no scale passes through it.
        scales = np.ones_like(last.wanted) if activation is Epilogue.CLAMPED_SWIGLU else last.wanted
        return {"gate": gate, "up": fold_into_outputs(up, scales), "down": last.rounded(scales)}

    experts = list(map(fitted, weights.experts, _route(weights, logits("router")).T))
    if weights.config.shared_gated:
        shared = fitted(shared, 1 / (1 + np.exp(-logits("shared_router")[:, 0].clip(-80, 80))), of_shared)
    elif shared:
        shared = fitted(shared, np.ones(len(original), np.float32), of_shared)
    return with_experts(folded, experts, shared)


def with_experts(
    weights: BlockWeights, experts: Sequence[Mapping[str, Weight]], shared: Mapping[str, Weight]
) -> BlockWeights:
    renamed = {f"shared_{role}": matrix for role, matrix in shared.items()}
    return replace(weights.updated(None, **renamed), experts=experts)


def _route(weights: BlockWeights, logits: Floats) -> Floats:
    """[tokens][experts]: the routing weights, and 0 outside the top k."""
    assert isinstance(weights.config, MoeConfig)
    routing_weights = np.zeros_like(logits)
    np.put_along_axis(
        routing_weights, *select(logits, weights.config.top_k, router_of(weights, np.asarray)), 1
    )
    return routing_weights


def gated(
    arrays: Arrays, x: Tensor, gate: Weight, up: Weight, activation: Epilogue = Epilogue.SWIGLU
) -> Tensor:
    """As `gated_unit` of gpu/cpu/matmul.py, wherever the arrays are."""
    gates, ups = arrays.linear(x, gate), arrays.linear(x, up)
    logits = gates
    if activation is Epilogue.GEGLU:
        logits = (8 / np.pi) ** 0.5 * gates * (1 + 0.044715 * gates * gates)
    elif activation is Epilogue.CLAMPED_SWIGLU:
        gates, ups = arrays.xp.minimum(gates, 7), ups.clip(-7, 7) + 1
        logits = 1.702 * gates
    return gates / (1 + arrays.xp.exp(-logits.clip(-80, 80))) * ups
