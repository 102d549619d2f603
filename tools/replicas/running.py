"""Deploys the application, keeps it until a signal comes, and takes it down."""

from __future__ import annotations

import logging
import re
import signal
import time
from contextlib import ExitStack

import msgspec
import ray
from ray import serve

from ... import NybbleError
from ...server.engine.distributed.cluster.placement_group import choose_device, reserve
from ...server.http.listener import listen
from .application import HEAD, LOGGING, application
from .deployment_config import DeploymentConfig
from .replica import FAILED

log = logging.getLogger(__name__)

NAME = "nybble"
WATCH_SECONDS = 2.0
# On a busy machine, Serve's own 5 s would have it kill a proxy that was still importing.
CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60"}}}


def run(config: DeploymentConfig) -> None:
    """It ends with `KeyboardInterrupt`, or with an error."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if (before := serve.status()).proxies or before.applications:
        raise NybbleError(
            "Ray Serve is already running on this cluster, and its address cannot be changed. End it with "
            "`serve shutdown`, or add nybble to its config file, as docs/deploy.md shows"
        )
    device = choose_device(config.options)
    _require_resources(config, device)
    with ExitStack() as cleanup:
        cleanup.callback(_shut_down, shared=bool(config.options.ray_address))
        url = _start_proxy(config)
        try:
            serve.run(application(config, device), name=NAME)
        except RuntimeError as error:
            raise NybbleError(_why_not_started(error)) from None
        scaling = f", up to {config.max_replicas}" * (config.max_replicas > config.replicas)
        name = [*config.serve["model_name"], config.serve["typed_model"]][0]
        log.info("serving %s at %s (%s%s)", name, url, _describe_count(config.replicas), scaling)
        _watch(config.replicas)


def _require_resources(config: DeploymentConfig, device: str) -> None:
    """Serve would wait for ever, so the first replicas' resources are reserved once as a test."""
    options = msgspec.structs.replace(config.options, device=device)
    size = options.tp if options.executor == "local" else 1
    purpose = f"{_describe_count(config.replicas)} with --tp {options.tp}"
    ray.util.remove_placement_group(reserve(options, config.replicas * options.tp // size, size, purpose))


def _start_proxy(config: DeploymentConfig) -> str:
    """Serve's HTTP server, on the head node. Returns its URL."""
    host, port = config.serve["host"], config.serve["port"]
    head = next(node for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])
    if head["NodeID"] == ray.get_runtime_context().get_node_id():
        with listen(host, port) as probe:  # for a clear error, and to choose a free port
            port = probe.getsockname()[1]
    elif not port:
        raise NybbleError("the endpoint is on the head node, so from here --port must name a port")
    else:
        log.info("The endpoint is on the head node, %s", head["NodeManagerAddress"])
    certificate, key = config.serve["ssl_certfile"], config.serve["ssl_keyfile"]
    http = {"host": host, "port": port, "ssl_certfile": certificate, "ssl_keyfile": key or certificate}
    try:
        serve.start("HeadOnly", http, logging_config=LOGGING, controller_options=CONTROLLER)
    except (ray.exceptions.RayError, TimeoutError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise NybbleError(f"Ray Serve could not listen on {host} port {port}: {reason}") from None
    return f"http{'s' * bool(certificate)}://{f'[{host}]' if ':' in host else host}:{port}"


def _why_not_started(error: RuntimeError) -> str:
    """A replica's own error is within a traceback, in its deployment's status."""
    state = serve.status().applications.get(NAME)
    for deployment in state.deployments.values() if state else ():
        if ours := re.search(f"{FAILED}.*", deployment.message):
            return ours[0]
    return f"Ray Serve could not start the replicas: {error}"


def _watch(running: int) -> None:
    while state := serve.status().applications.get(NAME):
        replicas = state.deployments.get("Replica")
        if (now := replicas.replica_states.get("RUNNING", 0) if replicas else 0) != running:
            log.info("%s running", _describe_count(running := now))
        time.sleep(WATCH_SECONDS)
    raise NybbleError("the application has been deleted from the cluster")


def _shut_down(*, shared: bool) -> None:
    """Open requests have --grace-period to end. A second signal ends this process at once."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    serve.delete(NAME)
    if shared and not serve.status().applications:
        serve.shutdown()


def _describe_count(replicas: int) -> str:
    return f"{replicas} replica{'s' * (replicas != 1)}"
