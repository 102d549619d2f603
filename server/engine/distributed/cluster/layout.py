"""From where Ray has put the ranks to what each must be told. It is pure, and so is tested with no GPU."""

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
class Setting:
    """A rank's environment is the defaults, under its node's own variables, under the overrides."""

    defaults: dict[str, str]
    overrides: dict[str, str]
    ranks_here: int


def rank_order(places: Sequence[RankPlacement], own_node: str) -> list[int]:
    """Each node's ranks are neighbours. Rank 0 sends every step's result, so the engine's node is first."""
    keys = [(place.node != own_node, place.host, place.node, place.gpus) for place in places]
    return sorted(range(len(places)), key=keys.__getitem__)


def cards(places: Sequence[RankPlacement]) -> tuple[int, ...]:
    """Each rank's number among the GPUs that it sees."""
    nodes = [place.node for place in places]
    return tuple(nodes[:rank].count(node) for rank, node in enumerate(nodes))


def reachable_at(host: str, nodes: Sequence[str]) -> str:
    """The address to listen on, for a process at `host` that talks within these nodes."""
    return LOOPBACK if len(set(nodes)) == 1 else host


def setting(
    places: Sequence[RankPlacement], rank: int, engines: Mapping[str, str], overrides: Mapping[str, str]
) -> Setting:
    """`engines` is the engine's environment."""
    here = [place for place in places if place.node == places[rank].node]
    defaults = nccl.DEFAULTS | (nccl.ON_ONE_MACHINE if len(here) == len(places) else {})
    defaults |= travelling(engines)
    # Ray shows a rank only its own card, and NCCL's peer-to-peer copies need it to see its neighbours'.
    visible = ",".join(gpu for place in here for gpu in place.gpus)
    # Each rank plans for all, and cuBLAS takes memory, so they must agree on it.
    cublas = engines.get("NYBBLE_CUBLAS") != "0" and all(place.has_cublas for place in places)
    ours = {"CUDA_VISIBLE_DEVICES": visible, "NYBBLE_CUBLAS": str(int(cublas))}
    return Setting(defaults, {**ours, **overrides}, len(here))


def travelling(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that follow a command to other nodes. Secrets and paths stay behind."""
    return {name: value for name, value in environment.items() if name.startswith(("NCCL_", "NYBBLE_CUBLAS"))}
