"""Starts a process for each rank, on this machine or on Ray, and leads them through start-up."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from .... import NybbleError
from ....gpu.choice import profile_of, resolve_device
from ....gpu.cuda import nccl
from ....gpu.cuda.detect import count_gpus
from ....gpu.spans import Limits
from ....models.config import read_config
from ....models.sharding import split_model
from ..ipc.messages import EngineOptions, Ready
from .cluster.joining import join
from .group import RankGroup
from .local import spawn_local_ranks
from .process_group import Contribution
from .supervisor import RankError, RankProcess, RankSupervisor

log = logging.getLogger(__name__)

LINK_SECONDS = 90.0  # NCCL has no timeout of its own
BLAME_SECONDS = 30.0  # lets the ranks' own timeout fire before the front's, as it can say which has hung

Spawn = Callable[[EngineOptions, Mapping[str, str]], list[RankProcess]]  # with overrides of the environment


class LinkError(NybbleError):
    """The collectives between the ranks hang, or give wrong values."""


def start_ranks(options: EngineOptions, known_tokens: Callable[[], int | None]) -> tuple[RankGroup, Ready]:
    config = read_config(Path(options.folder), options.hf_overrides, base=options.is_adapted)
    split_model(config, options.tp)  # to fail early
    device, spawn = _choose_device(options)
    known = known_tokens() or options.known_tokens
    options = msgspec.structs.replace(options, device=device, known_tokens=known)
    try:
        return _launch(options, spawn(options, {}))
    except LinkError as error:
        if options.device != "cuda":
            raise
        log.warning("WARNING: %s. Trying again without peer-to-peer copies, which is slower.", error)
    try:
        return _launch(options, spawn(options, nccl.WITHOUT_P2P))
    except LinkError as error:
        across = "Across nodes, NCCL_SOCKET_IFNAME must name an interface that joins them. "
        raise NybbleError(
            f"{error}, even without peer-to-peer copies. {across * bool(options.ray_address)}In a container, "
            "give it --shm-size=1g and --ulimit memlock=-1; NCCL_DEBUG=INFO shows what NCCL tried"
        ) from None


def _choose_device(options: EngineOptions) -> tuple[str, Spawn]:
    if options.executor == "ray":
        join(options.ray_address, options.ray_timeout)
        from .cluster.placement_group import choose_device
        from .cluster.ranks import spawn_ray_ranks  # these import Ray

        return choose_device(options), spawn_ray_ranks
    if (device := resolve_device(options.device)) == "cuda":
        _require_gpus(options)
    return device, spawn_local_ranks


def _require_gpus(options: EngineOptions) -> None:
    """If there is no driver to ask, the ranks will report that, and what to do."""
    if (count := count_gpus()) and max(options.cards) >= count:
        asked = f"--devices names GPU {max(options.cards)}" if options.devices else f"--tp is {options.tp}"
        raise NybbleError(
            f"{asked}, and the driver sees {count} GPU{'s' * (count > 1)}, numbered from 0: "
            f"use --tp {count} or fewer, or check CUDA_VISIBLE_DEVICES"
        )


def _launch(options: EngineOptions, processes: Sequence[RankProcess]) -> tuple[RankGroup, Ready]:
    """Serve the all-gathers of the ranks' `ProcessGroup`, until each sends its limits and `Ready`."""
    seconds = options.step_timeout or profile_of(options.device).step_seconds
    supervisor = RankSupervisor(processes, seconds)
    try:
        for rank, process in enumerate(processes):
            supervisor.send(rank, process.config)
        testing_link = False
        while isinstance((messages := _next_round(supervisor, testing_link))[0], Contribution):
            testing_link = messages[0].tests_link
            supervisor.broadcast([message.value for message in messages])
        _require_same_limits(supervisor, [limits for limits, _ in messages])
    except BaseException:
        supervisor.end()
        raise
    limits, ready = messages[0]
    ready = msgspec.structs.replace(ready, step_seconds=seconds + BLAME_SECONDS)
    return RankGroup(supervisor, limits, seconds), ready


def _require_same_limits(supervisor: RankSupervisor, plans: Sequence[Limits]) -> None:
    """The scheduler follows rank 0's. A rank with a smaller pool would write past its end."""
    for rank, limits in enumerate(plans):
        if limits != plans[0]:
            raise NybbleError(
                f"{supervisor.name([rank])} planned {limits}, and {supervisor.name([0])} planned {plans[0]}: "
                "install the same nybble, with the same extras, on every node"
            )


def _next_round(supervisor: RankSupervisor, testing_link: bool) -> list[Any]:
    if not testing_link:
        return supervisor.gather(None, "start-up")  # loading has no deadline
    try:
        return supervisor.gather(LINK_SECONDS, "the link test")
    except RankError as error:
        raise LinkError(f"the link between the ranks does not work: {error}") from None
