"""Each rank's number, GPU and environment, from where Ray has placed it. It is pure, so tests need no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .....gpu.cpu.gate import LOOPBACK
from .....gpu.cuda import nccl


@dataclass(frozen=True, slots=True)
class RankPlacement:
    node: str  # Ray's id
    hostname: str
    host: str  # its address
    gpus: tuple[str, ...]  # the one that Ray has given the rank, as CUDA_VISIBLE_DEVICES names it, or none
    version: str  # of nybble
    has_cublas: bool

    def __str__(self) -> str:
        return f"{self.hostname} ({self.host})"


@dataclass(frozen=True, slots=True)
class RankEnvironment:
    """The node's own variables take precedence over `defaults`, and `overrides` over both."""

    defaults: dict[str, str]
    overrides: dict[str, str]
    local_ranks: int


def rank_order(placements: Sequence[RankPlacement], own_node: str) -> list[int]:
    """Each node's ranks are consecutive. Rank 0 sends every step's result, so the engine's node is first."""
    keys = [(each.node != own_node, each.host, each.node, each.gpus) for each in placements]
    return sorted(range(len(placements)), key=keys.__getitem__)


def gpu_indices(placements: Sequence[RankPlacement]) -> tuple[int, ...]:
    """Each rank's index among the GPUs that are visible to it."""
    nodes = [each.node for each in placements]
    return tuple(nodes[:rank].count(node) for rank, node in enumerate(nodes))


def listen_address(host: str, nodes: Sequence[str]) -> str:
    """The address to listen on, for a process at `host` that talks within these nodes."""
    return LOOPBACK if len(set(nodes)) == 1 else host


def rank_environment(
    placements: Sequence[RankPlacement], rank: int, inherited: Mapping[str, str], overrides: Mapping[str, str]
) -> RankEnvironment:
    """`inherited` is the engine's environment."""
    local = [each for each in placements if each.node == placements[rank].node]
    defaults = nccl.DEFAULTS | (nccl.ON_ONE_MACHINE if len(local) == len(placements) else {})
    defaults |= forwarded_variables(inherited)
    # Ray shows a rank only its own GPU, and NCCL's peer-to-peer copies need the node's others too.
    visible = ",".join(gpu for each in local for gpu in each.gpus)
    # Each rank plans for all, and cuBLAS takes memory, so they must agree on it.
    cublas = inherited.get("NYBBLE_CUBLAS") != "0" and all(each.has_cublas for each in placements)
    ours = {"CUDA_VISIBLE_DEVICES": visible, "NYBBLE_CUBLAS": str(int(cublas))}
    return RankEnvironment(defaults, {**ours, **overrides}, len(local))


def forwarded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that are forwarded to other nodes. Secrets and paths are not."""
    return {name: value for name, value in environment.items() if name.startswith(("NCCL_", "NYBBLE_CUBLAS"))}
