"""Starts a model's ranks on a cluster. Once they have connected to the engine, Ray only monitors them."""

from __future__ import annotations

import logging
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..... import NybbleError, __version__
from .....gpu.cpu.gate import DIAL_SECONDS, Gate
from ...ipc.messages import EngineOptions
from ...ipc.spawn import describe_exit
from ..process_group import RankConfig
from ..supervisor import KILL_SECONDS, RankProcess
from . import layout
from .fingerprint import ModelFingerprint
from .layout import RankPlacement
from .placement_group import actor_resources, reserve
from .worker_actor import WorkerActor

log = logging.getLogger(__name__)

ACTOR_SECONDS = 120.0  # for a node to start Python
STATUS_SECONDS = 2.0  # for Ray to report an exit, once the rank's socket has closed
LOST = "was lost, with its node or with the Ray worker that started it"


class RayRank:
    """Implements `RankProcess`."""

    def __init__(
        self,
        config: RankConfig,
        sockets: Sequence[socket.socket],
        placement: RankPlacement,
        actor: Any,
        group: Any,
    ) -> None:
        self.config, self.sockets, self.where = config, sockets, f" on {placement}"
        self._actor, self._group = actor, group
        self._activity: object = None
        self._activity_call: Future[object] | None = None
        self._duplicates = [each.dup() for each in sockets]  # the supervisor takes over the originals
        self._status: Future[int] = actor.wait.remote().future()
        self._status.add_done_callback(lambda _: self._disconnect())  # a node that loses power closes nothing

    def exit_reason(self) -> str | None:
        if not self._status.done() and not self._has_disconnected():
            return None
        if not wait([self._status], STATUS_SECONDS).done or self._status.exception():
            return LOST
        return describe_exit(self._status.result())

    def activity(self) -> object:
        if self._activity_call is None or self._activity_call.done():
            if self._activity_call and not self._activity_call.exception():
                self._activity = self._activity_call.result()
            self._activity_call = self._actor.activity.remote().future()
        return self._activity

    def kill(self) -> None:
        """Its heartbeat thread then ends the process, even one that is stuck in NCCL."""
        self._disconnect()

    def release(self) -> None:
        wait([self._status], KILL_SECONDS)  # or a retry might find the GPU's memory still in use
        if self.config.rank == self.config.options.tp - 1 and ray.is_initialized():
            ray.util.remove_placement_group(self._group)  # and with it every actor

    def _disconnect(self) -> None:
        for each in self._duplicates:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _has_disconnected(self) -> bool:
        try:
            return not self._duplicates[0].recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


def spawn_ray_ranks(options: EngineOptions, overrides: Mapping[str, str]) -> list[RankProcess]:
    group = reserve(options, options.tp, 1, f"--tp {options.tp}")
    try:
        return _start(options, overrides, group)
    except BaseException:
        ray.util.remove_placement_group(group)
        raise


def _start(options: EngineOptions, overrides: Mapping[str, str], group: Any) -> list[RankProcess]:
    own_node, ranks = ray.get_runtime_context().get_node_id(), range(options.tp)
    actors, placements = _place_actors(options, group, own_node)
    find = partial(_find_model, weights=not options.random_weights, actors=actors, placements=placements)
    folders, drafts = find(options.folder), find(options.draft_model) if options.draft_model else {}
    adapters = {name: find(it, weights=False, adapter=True) for name, it in (options.adapters or {}).items()}

    nodes = [placement.node for placement in placements]
    listener = Gate(layout.listen_address(ray.util.get_node_ip_address(), [own_node, *nodes]))
    environments = [layout.rank_environment(placements, rank, os.environ, overrides) for rank in ranks]
    starts = [actors[rank].start.remote(listener.pass_, rank, environments[rank]) for rank in ranks]
    _results(starts, placements)
    sockets = listener.admit(range(2 * options.tp), DIAL_SECONDS)

    processes: list[RankProcess] = []
    gpus = layout.gpu_indices(placements)
    for rank, placement in enumerate(placements):
        folder, draft = folders[placement.node], drafts.get(placement.node)
        own = {name: found[placement.node] for name, found in adapters.items()} or None
        theirs = msgspec.structs.replace(
            options, folder=folder, draft_model=draft, adapters=own, devices=gpus
        )
        config = RankConfig(theirs, rank, layout.listen_address(placement.host, nodes))
        processes.append(RayRank(config, sockets[2 * rank : 2 * rank + 2], placement, actors[rank], group))
    counts = Counter(map(str, placements))
    log.info("Ray has placed the ranks: %s", ", ".join(f"{counts[node]} on {node}" for node in counts))
    return processes


def _place_actors(options: EngineOptions, group: Any, own_node: str) -> tuple[list[Any], list[RankPlacement]]:
    """In rank order."""
    actor = ray.remote(**actor_resources(options.device, 1), max_concurrency=2)(WorkerActor)
    actors = [
        actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(options.tp)
    ]
    try:
        placements: list[RankPlacement] = ray.get(
            [actor.placement.remote() for actor in actors], timeout=ACTOR_SECONDS
        )
    except ray.exceptions.RayError as error:
        raise NybbleError(
            f"a node could not start a rank: {str(error).strip().splitlines()[-1]}. "
            f"Every node needs nybble {__version__}, in the Python that runs its Ray"
        ) from None
    if odd := next((placement for placement in placements if placement.version != __version__), None):
        raise NybbleError(f"{odd} has nybble {odd.version}, and the engine {__version__}: install the same")
    order = layout.rank_order(placements, own_node)
    return [actors[index] for index in order], [placements[index] for index in order]


def _find_model(
    folder: str,
    *,
    weights: bool,
    actors: Sequence[Any],
    placements: Sequence[RankPlacement],
    adapter: bool = False,
) -> dict[str, str]:
    """The model's folder on each node that has a rank. A download has no deadline."""
    model = ModelFingerprint.of(Path(folder), weights=weights, adapter=adapter)
    rank_of_node = {placement.node: rank for rank, placement in enumerate(placements)}
    calls = [actors[rank].locate_model.remote(model) for rank in rank_of_node.values()]
    folders = _results(calls, [placements[rank] for rank in rank_of_node.values()])
    return dict(zip(rank_of_node, folders, strict=True))


def _results(calls: Sequence[Any], placements: Sequence[RankPlacement]) -> list[Any]:
    """The first call to fail is reported, whichever others are still running."""
    waiting = list(calls)
    while waiting:
        (done,), waiting = ray.wait(waiting)
        try:
            ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise NybbleError(f"on {placements[calls.index(done)]}: {error.cause}") from None
        except ray.exceptions.RayError:
            raise NybbleError(f"a rank on {placements[calls.index(done)]} {LOST}") from None
    return list(ray.get(list(calls)))
