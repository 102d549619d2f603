"""The Ray Serve application: one gateway on the head node, in front of the replicas."""

from __future__ import annotations

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from ...server.engine.distributed.cluster.placement_group import actor_resources
from .deployment_config import DeploymentConfig
from .gateway import Gateway, asgi_application
from .replica import PROBE_SECONDS, Replica
from .replica_spec import ReplicaSpec
from .router import ReplicaRouter

HEAD = "node:__internal_head__"  # a resource that only the head has. If the head is lost, so is the cluster.
LOGGING = {"enable_access_log": False, "log_level": "WARNING"}  # each server logs its own requests
UNLIMITED = 1 << 20  # a server's own --max-queue is the limit, and it answers 429
UPSCALE_SECONDS, DOWNSCALE_SECONDS = 10.0, 300.0  # for which the load must last


def application(config: DeploymentConfig, device: str) -> Any:
    common = {
        "max_ongoing_requests": UNLIMITED,
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": config.serve["grace_period"],
        "logging_config": LOGGING,
    }
    # With --executor ray, a replica's engine reserves the cards itself, and they may be on several nodes.
    reserved = config.options.tp if config.options.executor == "local" else 0
    replicas = serve.deployment(
        Replica,
        ray_actor_options=actor_resources(device, reserved),
        request_router_config=RequestRouterConfig(
            request_router_class=f"{ReplicaRouter.__module__}.{ReplicaRouter.__name__}",
            request_router_kwargs={"routing": config.routing},
        ),
        health_check_period_s=2,
        health_check_timeout_s=PROBE_SECONDS + 5,
        max_constructor_retry_count=2,
        **_scaling_options(config),
        **common,
    ).bind(ReplicaSpec.of(config.serve | {"device": device, "ssl_certfile": None, "ssl_keyfile": None}))
    return serve.deployment(
        serve.ingress(lambda: asgi_application)(Gateway),
        ray_actor_options={"num_cpus": 0, "resources": {HEAD: 0.001}},
        **common,
    ).bind(replicas, config.serve["api_keys"], config.serve["allow_origins"], config.serve["host"])


def _scaling_options(config: DeploymentConfig) -> dict[str, Any]:
    if config.max_replicas == config.replicas:
        return {"num_replicas": config.replicas}
    scaling = {
        "min_replicas": config.replicas,
        "max_replicas": config.max_replicas,
        "target_ongoing_requests": config.target_requests,
        "upscale_delay_s": UPSCALE_SECONDS,
        "downscale_delay_s": DOWNSCALE_SECONDS,
    }
    return {"autoscaling_config": scaling}
