"""Starts a model's ranks on a cluster. Once they have dialled the engine, Ray only watches over them."""

from __future__ import annotations

import logging
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..... import NybbleError, __version__
from .....gpu.cpu.gate import DIAL_SECONDS, Gate
from ...ipc.messages import EngineOptions
from ..children import RankProcess
from ..local import KILL_SECONDS, ending_of
from ..process_group import RankConfig
from . import layout
from .copies import Original
from .layout import RankPlacement
from .placement_group import reserve, resource_of
from .worker_actor import WorkerActor

log = logging.getLogger(__name__)

ACTOR_SECONDS = 120.0  # for a node to start a Python
NEWS_SECONDS = 2.0  # for Ray to tell of an ending, once the rank's socket has closed
LOST = "was lost, with its node or with the Ray worker that kept it"


class RayRank:
    """Implements `RankProcess`."""

    def __init__(
        self,
        rank_config: RankConfig,
        sockets: Sequence[socket.socket],
        place: RankPlacement,
        actor: Any,
        group: Any,
    ) -> None:
        self.rank_config, self.sockets, self.where = rank_config, sockets, f" on {place}"
        self._actor, self._group = actor, group
        self._activity: object = None
        self._asked: Future[object] | None = None
        self._lines = [each.dup() for each in sockets]
        self._status: Future[int] = actor.wait.remote().future()
        self._status.add_done_callback(lambda _: self._hang_up())  # a node that loses power closes nothing

    def ending(self) -> str | None:
        if not self._status.done() and not self._has_hung_up():
            return None
        if not wait([self._status], NEWS_SECONDS).done or self._status.exception():
            return LOST
        return ending_of(self._status.result())

    def activity(self) -> object:
        if self._asked is None or self._asked.done():
            if self._asked and not self._asked.exception():
                self._activity = self._asked.result()
            self._asked = self._actor.activity.remote().future()
        return self._activity

    def kill(self) -> None:
        """The thread that answers the heartbeat then ends the process, even one that is stuck in NCCL."""
        self._hang_up()

    def release(self) -> None:
        wait([self._status], KILL_SECONDS)  # or a second try might find the card still full
        if self.rank_config.rank == self.rank_config.options.tp - 1 and ray.is_initialized():
            ray.util.remove_placement_group(self._group)  # and with it every actor

    def _hang_up(self) -> None:
        for line in self._lines:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

    def _has_hung_up(self) -> bool:
        try:
            return not self._lines[0].recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


def start_on_cluster(options: EngineOptions, overrides: Mapping[str, str]) -> list[RankProcess]:
    group = reserve(options, options.tp, 1, f"--tp {options.tp}")
    try:
        return _start(options, overrides, group)
    except BaseException:
        ray.util.remove_placement_group(group)
        raise


def _start(options: EngineOptions, overrides: Mapping[str, str], group: Any) -> list[RankProcess]:
    own_node, ranks = ray.get_runtime_context().get_node_id(), range(options.tp)
    actors, places = _place_actors(options, group, own_node)
    folders = _find_model(options, actors, places)

    nodes = [place.node for place in places]
    gate = Gate(layout.reachable_at(ray.util.get_node_ip_address(), [own_node, *nodes]))
    settings = [layout.setting(places, rank, os.environ, overrides) for rank in ranks]
    _results([actors[rank].start.remote(gate.pass_, rank, settings[rank]) for rank in ranks], places)
    sockets = gate.admit(range(2 * options.tp), DIAL_SECONDS)

    children: list[RankProcess] = []
    for rank, place in enumerate(places):
        theirs = msgspec.structs.replace(options, folder=folders[place.node], devices=layout.cards(places))
        rank_config = RankConfig(theirs, rank, layout.reachable_at(place.host, nodes))
        children.append(RayRank(rank_config, sockets[2 * rank : 2 * rank + 2], place, actors[rank], group))
    counts = Counter(map(str, places))
    log.info("Ray has placed the ranks: %s", ", ".join(f"{counts[node]} on {node}" for node in counts))
    return children


def _place_actors(options: EngineOptions, group: Any, own_node: str) -> tuple[list[Any], list[RankPlacement]]:
    """In rank order."""
    on_gpu = resource_of(options.device) == "GPU"
    actor = ray.remote(num_gpus=int(on_gpu), num_cpus=int(not on_gpu), max_concurrency=2)(WorkerActor)
    actors = [
        actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(options.tp)
    ]
    try:
        places: list[RankPlacement] = ray.get(
            [actor.place.remote() for actor in actors], timeout=ACTOR_SECONDS
        )
    except ray.exceptions.RayError as error:
        raise NybbleError(
            f"a node could not start a rank: {str(error).strip().splitlines()[-1]}. "
            f"Every node needs nybble {__version__}, in the Python that runs its Ray"
        ) from None
    if odd := next((place for place in places if place.version != __version__), None):
        raise NybbleError(f"{odd} has nybble {odd.version}, and the engine {__version__}: install the same")
    order = layout.rank_order(places, own_node)
    return [actors[index] for index in order], [places[index] for index in order]


def _find_model(
    options: EngineOptions, actors: Sequence[Any], places: Sequence[RankPlacement]
) -> dict[str, str]:
    """Its folder on each node that has a rank. A download takes as long as it takes."""
    model = Original.at(Path(options.folder), weights=not options.random_weights)
    finders = {place.node: rank for rank, place in enumerate(places)}
    calls = [actors[rank].find.remote(model) for rank in finders.values()]
    return dict(zip(finders, _results(calls, [places[rank] for rank in finders.values()]), strict=True))


def _results(calls: Sequence[Any], places: Sequence[RankPlacement]) -> list[Any]:
    """The first call to fail is reported, whichever others are still running."""
    waiting = list(calls)
    while waiting:
        (done,), waiting = ray.wait(waiting)
        try:
            ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise NybbleError(f"on {places[calls.index(done)]}: {error.cause}") from None
        except ray.exceptions.RayError:
            raise NybbleError(f"a rank on {places[calls.index(done)]} {LOST}") from None
    return list(ray.get(list(calls)))
