"""A sparse mixture of experts (Shazeer et al., 2017): a router assigns each token to its top-k MLPs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from ... import NybbleError
from ...gpu.device import Array, Device, Epilogue, Mixture, Norm, Normed, upload
from ...gpu.formats.base import Cut, Floats, Weight
from ...gpu.routing import ASSIGNMENT, EXPERT_TILE, MAX_TOP_K, ExpertRouting, Router
from .block import Block, BlockConfig, BlockWeights, MatrixConfig
from .linear import Partial
from .mlp import GatedMlpConfig
from .step import Input, Step

MAX_STACKED_TOP_K = 16  # with the shared expert: the fused kernels need a warp for each


@dataclass(frozen=True, kw_only=True)
class MoeConfig(BlockConfig):
    expert: GatedMlpConfig
    count: int
    top_k: int
    router: Router = field(default_factory=Router)
    biased_logits: bool = False
    learnt_scales: bool = False  # Gemma 4's: a gain of the router's own on its input, and one for each expert
    shared: GatedMlpConfig | None = None  # an expert that every token takes
    shared_gated: bool = False  # by a sigmoid. If not, its weight is 1.

    @property
    def gains(self) -> dict[str, int]:
        return self.expert.gains

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """The shared expert's gate is one more row of the router. Its MLP runs apart, in any format."""

        def logits(count: int) -> MatrixConfig:
            return MatrixConfig(Cut(range(count), range(self.hidden)), self.biased_logits, dense=True)

        router = {"router": logits(self.count)} | ({"shared_router": logits(1)} if self.shared_gated else {})
        return {"router": router} | {
            f"shared_{name}": {f"shared_{role}": matrix for role, matrix in parts.items()}
            for name, parts in (self.shared.projections if self.shared else {}).items()
        }

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        scales = (
            {"router_scale": (self.hidden,), "expert_scales": (self.count,)} if self.learnt_scales else {}
        )
        return {**scales, **({"router_bias": (self.count,)} if self.router.sigmoid else {})}

    @property
    def experts(self) -> Sequence[BlockConfig]:
        return (self.expert,) * self.count

    @property
    def may_stack_shared(self) -> bool:
        """Whether the shared expert is like any other, so that it can be one more of them at no launch."""
        return self.shared == self.expert and not self.shared_gated and self.top_k < MAX_STACKED_TOP_K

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
        if config.top_k > MAX_TOP_K:
            raise NybbleError(f"num_experts_per_tok is {config.top_k}, expected at most {MAX_TOP_K}")
        super().__init__(device, weights)
        self.config, first, shared = config, weights.experts[0], shared_expert(weights)
        stacked = config.may_stack_shared and all(_alike(first[role], shared[role]) for role in first)
        stacked &= not (device.capacity.lora and device.capacity.lora.shared_expert)
        self.count, top_k = config.count + stacked, config.top_k + stacked

        def read(index: int) -> tuple[Weight, Weight, Weight]:
            own = shared if index == config.count else weights.experts[index] if index else first
            gate, up, down = (
                _stackable(config.expert, first[role], own[role]) for role in config.expert.matrices
            )
            return gate, up, down

        self.logits = self.load_column_parallel(device, weights, "router", Epilogue.FLOAT)
        self.router = replace(router_of(weights, partial(upload, device)), shared=stacked)
        own_gain = upload(device, router_gain(weights)) if config.learnt_scales else None
        self.router_norm = None if own_gain is None else Norm(own_gain, config.norm_eps)
        self.shared_apart = bool(shared) and not stacked
        if self.shared_apart:
            self.shared_unit = self.load_column_parallel(
                device, weights, "shared_gate_up", config.expert.activation
            )
            self.shared_down = self.load_row_parallel(device, weights, "shared_down")
            _refuse_bias(shared["down"])
        if config.shared_gated:
            self.shared_output = self.declare("shared_output", (config.hidden,), np.float32)
        self.gate_up, self.down = stacks = device.load_experts(self.count, read)
        self.matrices |= zip(config.expert.projections, stacks, strict=True)
        self.assignments = self.declare("assignments", (top_k,), ASSIGNMENT)
        self.sources = self.declare("sources", (), np.int32, top_k)
        self.expert_tiles = self.declare("expert_tiles", (), EXPERT_TILE, top_k)
        self.gated = self.declare("gate_up", (self.down.inputs,), device.dtype, top_k)
        self.outputs = self.declare("expert_outputs", (config.hidden,), np.float32, top_k)

    def forward(self, x: Input, step: Step, state: None) -> Partial:
        """The sum over a token's top-k experts of routing weight * down(activation(gate x) * up x)

        A shared expert adds its own such output, times sigmoid(shared_router x) if it is gated.
        """
        config, tables = self.config, (step[self.assignments], step[self.sources], step[self.expert_tiles])
        routes = ExpertRouting(self.count, *tables).first(len(step.residual))
        logits = self.logits(Normed(step.residual, self.router_norm) if self.router_norm else x, step)
        room = routes, step[self.gated], step[self.outputs]
        mixture = Mixture(logits, step.batch.counts, self.router, *room, activation=config.expert.activation)
        shared = self.shared_down(self.shared_unit(x, step), step) if self.shared_apart else None
        if shared and config.shared_gated:
            mixture = replace(mixture, shared_outputs=step[self.shared_output])
            shared.write(mixture.shared_outputs, Epilogue.PARTIAL)

        def write(out: Array, epilogue: Epilogue) -> None:
            normed = Normed(step.residual, self.norm)
            step.device.mix_experts(normed, self.gate_up, self.down, mixture, out, epilogue)
            if shared and not config.shared_gated:  # last, since `out` may be the residual
                shared.write(out, Epilogue.RESIDUAL)

        return Partial(write, always_fuse=True)


def shared_expert(weights: BlockWeights) -> dict[str, Weight]:
    """Under the roles that any other expert has. Empty if there is none."""
    roles = ("gate", "up", "down") if "shared_down" in weights.matrices else ()
    return {role: weights.matrices[f"shared_{role}"] for role in roles}


def router_of(weights: BlockWeights, place: Callable[[Floats], Array]) -> Router:
    """With its arrays, wherever `place` puts them."""
    assert isinstance(weights.config, MoeConfig)
    roles = {"bias": "router_bias", "expert_scales": "expert_scales"}
    arrays = {
        name: place(weights.parameters[role]) for name, role in roles.items() if role in weights.parameters
    }
    return replace(weights.config.router, **arrays)


def router_gain(weights: BlockWeights) -> Floats:
    """Of the RMSNorm through which the router reads the residual."""
    own = weights.parameters.get("router_scale")
    return weights.input_gain if own is None else own / np.float32(len(own) ** 0.5)


def _refuse_bias(weight: Weight) -> None:
    if weight.bias is not None:
        raise NybbleError(f"{weight.name} has a bias, which this model's experts should not have")


def _alike(first: Weight, weight: Weight) -> bool:
    return weight.format == first.format and weight.order is None


def _stackable(config: GatedMlpConfig, first: Weight, weight: Weight) -> Weight:
    """One launch runs all of a layer's experts, so they may differ in nothing but their values."""
    if weight.format != first.format:
        raise NybbleError(
            f"{weight.name} holds {weight.format}, and {first.name} holds {first.format}: "
            "all the experts of a layer must be stored alike"
        )
    if not config.biased:
        _refuse_bias(weight)
    if weight.order is not None:
        raise NybbleError(
            f"{weight.name} is in act-order, which experts do not support: use a checkpoint in AWQ, "
            "or in GPTQ with desc_act false"
        )
    return weight
