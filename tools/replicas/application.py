"""The Ray Serve application: one gateway on the head node, in front of the replicas."""

from __future__ import annotations

from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from ...server.engine.distributed.cluster.placement_group import resource_of
from . import gateway
from .deployment_config import DeploymentConfig
from .replica import PROBE_SECONDS, Replica
from .replica_spec import ReplicaSpec
from .router import ReplicaRouter

HEAD = "node:__internal_head__"  # a resource that only the head has. With it the cluster is lost anyway.
LOGGING = {"enable_access_log": False, "log_level": "WARNING"}  # each server logs its own requests
UNLIMITED = 1 << 20  # a server's own --max-queue is the limit, and it answers 429
UPSCALE_SECONDS, DOWNSCALE_SECONDS = 10.0, 300.0  # that the load must last


def application(deployment_config: DeploymentConfig, device: str) -> Any:
    common = {
        "max_ongoing_requests": UNLIMITED,
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": deployment_config.serve["grace_period"],
        "logging_config": LOGGING,
    }
    # With --executor ray, a replica's engine reserves the cards itself, and they may be on several nodes.
    held = deployment_config.options.tp if deployment_config.options.executor == "local" else 0
    on_gpu = resource_of(device) == "GPU"
    replicas = serve.deployment(
        Replica,
        ray_actor_options={"num_gpus": held * on_gpu, "num_cpus": held * (not on_gpu)},
        request_router_config=RequestRouterConfig(
            request_router_class=f"{ReplicaRouter.__module__}.{ReplicaRouter.__name__}",
            request_router_kwargs={"routing": deployment_config.routing},
        ),
        health_check_period_s=2,
        health_check_timeout_s=PROBE_SECONDS + 5,
        max_constructor_retry_count=2,
        **_size(deployment_config),
        **common,
    ).bind(
        ReplicaSpec.of(
            deployment_config.serve | {"device": device, "ssl_certfile": None, "ssl_keyfile": None}
        )
    )
    return serve.deployment(
        serve.ingress(lambda: gateway.asgi_application)(gateway.Gateway),
        ray_actor_options={"num_cpus": 0, "resources": {HEAD: 0.001}},
        **common,
    ).bind(
        replicas,
        deployment_config.serve["api_keys"],
        deployment_config.serve["allow_origins"],
        deployment_config.serve["host"],
    )


def _size(deployment_config: DeploymentConfig) -> dict[str, Any]:
    if deployment_config.max_replicas == deployment_config.replicas:
        return {"num_replicas": deployment_config.replicas}
    scaling = {
        "min_replicas": deployment_config.replicas,
        "max_replicas": deployment_config.max_replicas,
        "target_ongoing_requests": deployment_config.target_requests,
        "upscale_delay_s": UPSCALE_SECONDS,
        "downscale_delay_s": DOWNSCALE_SECONDS,
    }
    return {"autoscaling_config": scaling}
