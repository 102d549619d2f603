"""Reserves a cluster's GPUs or CPUs, as a Ray placement group."""

from __future__ import annotations

import logging
from typing import Any

import ray

from ..... import NybbleError
from .....gpu.choice import profile_of, resolve_device
from ...ipc.messages import EngineOptions

log = logging.getLogger(__name__)

LOCAL_SECONDS = 30.0  # nobody else uses a local cluster, so this only bounds a hang


def choose_device(options: EngineOptions) -> str:
    """The machine that runs the engine needs no GPU itself."""
    if options.device != "auto" or options.ray_address is None:
        return resolve_device(options.device)
    if ray.cluster_resources().get("GPU"):
        return "cuda"
    log.info("Using the CPU: the cluster has no GPU. --device cuda waits for some")
    return "cpu"


def actor_resources(device: str, ranks: int) -> dict[str, int]:
    """Ray's options for an actor that holds so many ranks."""
    return {"num_gpus": 0, "num_cpus": 0, f"num_{profile_of(device).resource.lower()}s": ranks}


def reserve(options: EngineOptions, count: int, size: int, purpose: str) -> Any:
    """A placement group of `count` bundles, each of `size` on one node, on as few nodes as can be.

    An autoscaler sees the demand while we wait. A local cluster never grows.
    """
    resource = profile_of(options.device).resource
    group = ray.util.placement_group([{resource: size}] * count, strategy="PACK")
    if options.ray_address:
        placed, waited = group.wait(options.ray_timeout), f" after {options.ray_timeout:g} s"
    else:
        placed = ray.cluster_resources().get(resource, 0) >= count * size and group.wait(LOCAL_SECONDS)
        waited = ""
    if placed:
        return group
    ray.util.remove_placement_group(group)
    together = f", each {size} on one node" if size > 1 else ""
    advice = "Add nodes, or raise --ray-timeout if they are on their way" if waited else "Ask for fewer"
    raise NybbleError(
        f"{_plural(count * size, resource)} must be free for {purpose}{together}, and{waited} "
        f"{_describe_resources(resource)}. {advice}"
    )


def _describe_resources(resource: str) -> str:
    sizes = sorted(
        (node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]), reverse=True
    )
    free = ray.available_resources().get(resource, 0)
    each = f" ({' + '.join(f'{size:g}' for size in sizes)})" if len(sizes) > 1 else ""
    return f"Ray has {free:g} free of {sum(sizes):g}, on {_plural(len(sizes), 'node')}{each}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
