"""Gemma 4's mixture: routed experts beside a dense MLP. Each branch has its own norms, before and after."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ...gpu.device import Array, Device, Epilogue, Normed, upload
from .block import Block, BlockConfig, BlockWeights, MatrixConfig
from .linear import Partial
from .mlp import GatedMlpConfig
from .moe import MoeConfig
from .step import Input, Step

DENSE = "dense_"  # before the MLP's roles and projections, which an expert has too
BRANCH_NORMS = ("dense_branch_norm", "experts_branch_norm")


@dataclass(frozen=True, kw_only=True)
class BranchesConfig(BlockConfig):
    """It needs an `output_norm`, whose kernel also norms and adds the branches."""

    mlp: GatedMlpConfig
    moe: MoeConfig

    @property
    def gains(self) -> dict[str, int]:
        return dict.fromkeys(("mlp_norm", "experts_norm", *BRANCH_NORMS), self.hidden)

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        return self.moe.projections | {
            DENSE + name: {DENSE + role: matrix for role, matrix in parts.items()}
            for name, parts in self.mlp.projections.items()
        }

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        return self.moe.parameters

    @property
    def experts(self) -> Sequence[BlockConfig]:
        return self.moe.experts

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        parts = zip(self.mlp.shard(ranks, group_size), self.moe.shard(ranks, group_size), strict=True)
        return [replace(self, mlp=mlp, moe=moe) for mlp, moe in parts]

    def load(self, device: Device, weights: BlockWeights) -> Branches:
        return Branches(device, self, weights)

    def split(self, weights: BlockWeights) -> tuple[BlockWeights, BlockWeights]:
        """The MLP and the experts, each as a block of its own."""
        gains, matrices = weights.gains, weights.matrices
        dense = {role: matrices[DENSE + role] for role in self.mlp.matrices}
        routing = {role: matrices[role] for role in self.moe.matrices}
        return (
            BlockWeights(self.mlp, {"mlp_norm": gains["mlp_norm"]}, dense),
            replace(weights, config=self.moe, gains={"mlp_norm": gains["experts_norm"]}, matrices=routing),
        )

    def joined(self, weights: BlockWeights, mlp: BlockWeights, moe: BlockWeights) -> BlockWeights:
        """The inverse of `split`, for branches that have been changed."""
        gains = {**weights.gains, "mlp_norm": mlp.input_gain, "experts_norm": moe.input_gain}
        matrices = {**moe.matrices, **{DENSE + role: matrix for role, matrix in mlp.matrices.items()}}
        return replace(moe, config=self, gains=gains, matrices=matrices)


class Branches(Block):
    def __init__(self, device: Device, config: BranchesConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        mlp, moe = config.split(weights)
        self.mlp, self.moe = config.mlp.load(device, mlp), config.moe.load(device, moe)
        self.matrices = self.moe.matrices | {DENSE + name: each for name, each in self.mlp.matrices.items()}
        self.buffers = self.mlp.buffers + self.moe.buffers
        first, second = (upload(device, weights.gains[role]) for role in BRANCH_NORMS)
        assert self.sandwich
        self.sandwich = replace(self.sandwich, branch_gains=(first, second))

    def forward(self, x: Input, step: Step, state: None) -> Partial:
        """RMSNorm(mlp(x)) + RMSNorm(experts(x)). The norms need whole sums, so they are the sandwich's."""
        rows = len(step.residual)
        dense = self.mlp.forward(x, step, None)
        routed = self.moe.forward(Normed(step.residual, self.moe.norm), step, None)

        def write(out: Array, epilogue: Epilogue) -> None:
            dense.write(out[:rows], epilogue)  # first, as the experts then use its buffer
            routed.write(out[rows:], epilogue)

        return Partial(write, dense.bias)
