"""A layer's one MLP, or its experts, as a list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...models.weights import LayerWeights, Mlp


def mlps_of(weights: LayerWeights) -> Sequence[Mlp]:
    return weights.experts or [Mlp(weights.gate, weights.up, weights.down)]


def with_mlps(weights: LayerWeights, mlps: Sequence[Mlp]) -> LayerWeights:
    first, experts = mlps[0], mlps if weights.router else ()
    return replace(weights, gate=first.gate, up=first.up, down=first.down, experts=experts)
