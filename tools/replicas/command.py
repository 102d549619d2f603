"""`nybble replicas`, and the same application for a config file of Ray Serve's."""

from __future__ import annotations

import shlex
import signal
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from ... import NybbleError
from ...server.engine.distributed.cluster.joining import NEEDS_RAY, join
from ...server.front import draining_signals
from ...server.http.listener import tls_context
from ...server.log import start_log
from ..environment import FromEnvironment
from .deployment_config import DeploymentConfig
from .parameters import PARAMETERS


@click.command(cls=FromEnvironment, params=PARAMETERS)
def replicas(**parameters: Any) -> None:
    """Serve several copies of a model behind one endpoint, on Ray.

    It takes the flags of `serve`, which hold for each replica.
    """
    start_log(parameters["log_format"])
    config = DeploymentConfig.of(**parameters)
    if not (find_spec("ray") and find_spec("starlette")):
        raise NybbleError(NEEDS_RAY)
    if certificate := config.serve["ssl_certfile"]:
        tls_context(Path(certificate), config.serve["ssl_keyfile"])
    for number in draining_signals():
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        join(config.options.ray_address, config.options.ray_timeout)
        from .running import run  # it imports Ray, which must follow `join`

        run(config)


def build(arguments: Mapping[str, Any]) -> Any:
    """For `import_path`. Its one argument, `command`, is what would follow `nybble replicas`."""
    from .application import application

    if set(arguments) != {"command"} or not isinstance(arguments["command"], str):
        raise NybbleError('the args must be just a command, such as {"command": "MODEL --replicas 2"}')
    try:
        context = replicas.make_context("replicas", shlex.split(arguments["command"]))
    except click.ClickException as error:
        raise NybbleError(error.format_message()) from None
    for name in ("host", "port", "ssl_certfile", "ray_address"):
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise NybbleError(f"--{name.replace('_', '-')} has no place here: Serve's own config decides it")
    if context.params["device"] == "auto":
        raise NybbleError("give --device: the cluster's GPUs may not have joined it yet")
    context.params["host"] = "0.0.0.0"  # Serve's default. Here it only decides which origins are allowed.
    return application(DeploymentConfig.of(**context.params), context.params["device"])
