"""A sparse mixture of experts (Shazeer et al., 2017): a router assigns each token to its top-k MLPs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from ... import NybbleError
from ...gpu.device import Device, Epilogue, Mixture, Normed
from ...gpu.formats.base import Cut, Weight
from ...gpu.routing import ASSIGNMENT, EXPERT_TILE, MAX_TOP_K, ExpertRouting
from .block import Block, BlockConfig, BlockWeights, MatrixConfig
from .linear import Partial
from .mlp import GatedMlpConfig
from .step import Input, Step


@dataclass(frozen=True, kw_only=True)
class MoeConfig(BlockConfig):
    expert: GatedMlpConfig
    count: int
    top_k: int
    normalise: bool  # the top-k routing weights are scaled to add up to 1
    shared: GatedMlpConfig | None = None  # an expert that every token takes, behind a sigmoid gate

    @property
    def gains(self) -> dict[str, int]:
        return self.expert.gains

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """The shared expert's gate is one more row of the router. Its MLP runs apart, in any format."""

        def logits(count: int) -> MatrixConfig:
            return MatrixConfig(Cut(range(count), range(self.hidden)), dense=True)

        if not self.shared:
            return {"router": {"router": logits(self.count)}}
        return {"router": {"router": logits(self.count), "shared_router": logits(1)}} | {
            f"shared_{name}": {f"shared_{role}": matrix for role, matrix in parts.items()}
            for name, parts in self.shared.projections.items()
        }

    @property
    def experts(self) -> Sequence[BlockConfig]:
        return (self.expert,) * self.count

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        """A rank has the router and a slice of every expert, so it needs no all-to-all.

        An expert has few quantization groups, so equal slices are worth repeating some scales.
        """
        experts = self.expert.shard(ranks, group_size, prefer_equal=True)
        shared = self.shared.shard(ranks, group_size, prefer_equal=True) if self.shared else [None] * ranks
        return [replace(self, expert=a, shared=b) for a, b in zip(experts, shared, strict=True)]

    def load(self, device: Device, weights: BlockWeights) -> Moe:
        return Moe(device, self, weights)


class Moe(Block):
    def __init__(self, device: Device, config: MoeConfig, weights: BlockWeights) -> None:
        if (top_k := config.top_k) > MAX_TOP_K:
            raise NybbleError(f"num_experts_per_tok is {top_k}, expected at most {MAX_TOP_K}")
        super().__init__(device, weights)
        self.config, first = config, weights.experts[0]

        def read(index: int) -> tuple[Weight, Weight, Weight]:
            own = weights.experts[index] if index else first
            gate, up, down = (_stackable(first[role], own[role]) for role in config.expert.matrices)
            return gate, up, down

        self.router = self.load_column_parallel(device, weights, "router", Epilogue.FLOAT)
        if config.shared:
            self.shared_swiglu = self.load_column_parallel(device, weights, "shared_gate_up", Epilogue.SWIGLU)
            self.shared_down = self.load_row_parallel(device, weights, "shared_down")
            self.shared_output = self.declare("shared_output", (config.hidden,), np.float32)
            _refuse_bias(weights.matrices["shared_down"])
        self.gate_up, self.down = stacks = device.load_experts(config.count, read)
        self.matrices |= zip(config.expert.projections, stacks, strict=True)
        self.assignments = self.declare("assignments", (top_k,), ASSIGNMENT)
        self.sources = self.declare("sources", (), np.int32, top_k)
        self.expert_tiles = self.declare("expert_tiles", (), EXPERT_TILE, top_k)
        self.gated = self.declare("gate_up", (self.down.inputs,), device.dtype, top_k)
        self.outputs = self.declare("expert_outputs", (config.hidden,), np.float32, top_k)

    def forward(self, x: Input, step: Step, state: None) -> Partial:
        """The sum over a token's top-k experts of softmax(router x) * down(silu(gate x) * up x)

        A shared expert adds sigmoid(shared_router x) * shared_down(silu(shared_gate x) * shared_up x).
        """
        tables = step[self.assignments], step[self.sources], step[self.expert_tiles]
        routes = ExpertRouting(self.config.count, *tables).first(len(step.residual))
        logits, room = self.router(x, step), (routes, step[self.gated], step[self.outputs])
        shared = step[self.shared_output] if self.config.shared else None
        if shared is not None:
            self.shared_down(self.shared_swiglu(x, step), step).write(shared, Epilogue.PARTIAL)
        mixture = Mixture(logits, step.batch.counts, self.config.normalise, *room, shared)
        mix = partial(
            step.device.mix_experts, Normed(step.residual, self.norm), self.gate_up, self.down, mixture
        )
        return Partial(mix, always_fuse=True)


def _refuse_bias(weight: Weight) -> None:
    if weight.bias is not None:
        raise NybbleError(f"{weight.name} has a bias, and experts with biases are not supported")


def _stackable(first: Weight, weight: Weight) -> Weight:
    """One launch runs all of a layer's experts, so they may differ in nothing but their values."""
    if weight.format != first.format:
        raise NybbleError(
            f"{weight.name} holds {weight.format}, and {first.name} holds {first.format}: "
            "all the experts of a layer must be stored alike"
        )
    _refuse_bias(weight)
    if weight.order is not None:
        raise NybbleError(
            f"{weight.name} is in act-order, which experts do not support: use a checkpoint in AWQ, "
            "or in GPTQ with desc_act false"
        )
    return weight
