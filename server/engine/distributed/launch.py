"""Starts a model on as many ranks as the options ask for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from .... import NybbleError
from ....gpu.choice import resolve_device
from ....gpu.cuda import nccl
from ....gpu.cuda.detect import count_gpus
from ....gpu.spans import Limits
from ....models.config import read_config
from ....models.sharding import split_model
from ..ipc.messages import EngineOptions, Ready
from ..runner import Runner
from ..startup.start import KnownTokens, start_runner
from .children import RankError, RankProcess, RankProcesses
from .cluster.joining import join
from .group import RankGroup
from .local import start_here
from .process_group import Share

log = logging.getLogger(__name__)

LINK_SECONDS = 90.0  # NCCL has no timeout of its own
GPU_STEP_SECONDS, HOST_STEP_SECONDS = 60.0, 600.0

Start = Callable[
    [EngineOptions, Mapping[str, str]], list[RankProcess]
]  # the mapping overrides their environment


class LinkError(NybbleError):
    pass


def start_model(
    options: EngineOptions, known_tokens: KnownTokens = lambda: None
) -> tuple[Runner | RankGroup, Ready]:
    """One rank runs in this process, and several, or those of a cluster, each in its own."""
    _check_placement(options)
    if options.tp == 1 and options.executor == "local":
        return start_runner(options, known_tokens=known_tokens)
    split_model(read_config(Path(options.folder)), options.tp)
    device, start = _cluster(options) if options.executor == "ray" else _this_machine(options)
    options = msgspec.structs.replace(
        options, device=device, known_tokens=known_tokens() or options.known_tokens
    )
    if options.device != "cuda":
        return _launch(options, start(options, {}))
    try:
        return _launch(options, start(options, {}))
    except LinkError as error:
        log.warning("WARNING: %s. Trying again without peer-to-peer copies, which is slower.", error)
    try:
        return _launch(options, start(options, nccl.WITHOUT_P2P))
    except LinkError as error:
        across = "Across nodes, NCCL_SOCKET_IFNAME must name an interface that joins them. "
        raise NybbleError(
            f"{error}, even without peer-to-peer copies. {across * bool(options.ray_address)}In a container, "
            "give it --shm-size=1g and --ulimit memlock=-1; NCCL_DEBUG=INFO shows what NCCL tried"
        ) from None


def step_seconds(options: EngineOptions, *, on_gpu: bool) -> float:
    """A step that takes longer has hung."""
    return options.step_timeout or (GPU_STEP_SECONDS if on_gpu else HOST_STEP_SECONDS)


def _check_placement(options: EngineOptions) -> None:
    if options.executor == "ray" and options.devices:
        raise NybbleError("Ray chooses the cards: leave --devices out, and give --tp")
    if options.executor != "ray" and options.ray_address is not None:
        raise NybbleError("--ray-address needs --executor ray")
    if len(options.cards) != options.tp:
        raise NybbleError(
            f"--devices names {len(options.cards)}, and --tp is {options.tp}: name one card for each rank"
        )


def _cluster(options: EngineOptions) -> tuple[str, Start]:
    join(options.ray_address, options.ray_timeout)
    from .cluster.placement_group import choose_device
    from .cluster.ranks import start_on_cluster  # these import Ray

    return choose_device(options), start_on_cluster


def _this_machine(options: EngineOptions) -> tuple[str, Start]:
    if (device := resolve_device(options.device)) == "cuda":
        _require_cards(options)
    return device, start_here


def _require_cards(options: EngineOptions) -> None:
    """If there is no driver to ask, the ranks will give the remedy for that."""
    if (count := count_gpus()) and max(options.cards) >= count:
        asked = f"--devices names GPU {max(options.cards)}" if options.devices else f"--tp is {options.tp}"
        raise NybbleError(
            f"{asked}, and the driver sees {count} GPU{'s' * (count > 1)}, numbered from 0: "
            f"use --tp {count} or fewer, or check CUDA_VISIBLE_DEVICES"
        )


def _launch(options: EngineOptions, members: Sequence[RankProcess]) -> tuple[RankGroup, Ready]:
    seconds = step_seconds(options, on_gpu=options.device == "cuda")
    children = RankProcesses(members, seconds)
    try:
        for rank, member in enumerate(members):
            children.send(rank, member.rank_config)
        trying_link = False
        while isinstance((messages := _next_round(children, trying_link))[0], Share):
            trying_link = messages[0].tries_link
            for rank in range(options.tp):
                children.send(rank, [share.value for share in messages])
        _require_one_plan(children, [limits for limits, _ in messages])
    except BaseException:
        children.end()
        raise
    limits, ready = messages[0]
    return RankGroup(children, limits, seconds), ready


def _require_one_plan(children: RankProcesses, plans: Sequence[Limits]) -> None:
    """The scheduler follows rank 0's. A rank with a smaller pool would write past its end."""
    for rank, limits in enumerate(plans):
        if limits != plans[0]:
            raise NybbleError(
                f"{children.named([rank])} planned {limits}, and {children.named([0])} planned {plans[0]}: "
                "install the same nybble, with the same extras, on every node"
            )


def _next_round(children: RankProcesses, trying_link: bool) -> list[Any]:
    if not trying_link:
        return children.gather(None, "start-up")  # loading takes as long as it takes
    try:
        return children.gather(LINK_SECONDS, "the trial")
    except RankError as error:
        raise LinkError(f"the link between the ranks does not work: {error}") from None
