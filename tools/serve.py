"""`nybble serve`: its flags, and how the front process starts and exits."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import click
import uvloop

from .. import NybbleError
from ..server.engine.ipc.messages import EngineOptions
from ..server.engine.startup.milestones import finished
from ..server.front import ServerOptions, run_front
from ..server.http.listener import allow_open_files, listen, tls_context
from ..server.launch import LaunchOptions
from ..server.limits import DEFAULT_GRACE_SECONDS, DEFAULT_QUEUE
from ..server.log import LogFormat, start_log
from ..server.text.templates.choice import choose_template
from .environment import FromEnvironment
from .options import engine_flags, json_object

log = logging.getLogger(__name__)

KEYS_VARIABLE = "NYBBLE_API_KEYS"
VLLM_KEY_VARIABLE = "VLLM_API_KEY"  # or a deployment that switched would lose its key without a word
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _items(values: tuple[str, ...]) -> list[str]:
    return [item for value in values for item in re.split(r"[\s,]+", value) if item]


def _keys(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """An empty value is most likely a secret that failed to arrive, and must not open the server."""
    if not values and KEYS_VARIABLE in os.environ:
        values = (os.environ[KEYS_VARIABLE],)
    if not values and os.environ.get(VLLM_KEY_VARIABLE):
        values = (os.environ[VLLM_KEY_VARIABLE],)
    if values and not _items(values):
        raise click.BadParameter(
            f"it holds no key. To serve without one, leave it out and unset {KEYS_VARIABLE}."
        )
    return _items(values)


def _origins(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    for origin in _items(values):
        if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/*]*/?", origin):
            raise click.BadParameter(f"{origin!r} is neither * nor an origin such as http://localhost:3000")
    return _items(values)


def _domains(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    if not values:
        return []
    from ..server.images.domains import check_domains

    try:
        return check_domains(_items(values))
    except NybbleError as error:
        raise click.BadParameter(str(error)) from None


def _seconds(context: click.Context, flag: click.Parameter, value: float) -> float:
    if not 0 <= value <= 1e6:  # click's own range lets NaN through
        raise click.BadParameter(f"{value:g} is not from 0 to 1000000")
    return value


allow_origins_flag = click.option(
    "--allow-origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN,...",
    help="Web pages of these origins may use the server. * is any.",
)


@click.command(cls=FromEnvironment)
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Address to listen on. 0.0.0.0 is open to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=23333, help="0 takes any free port.")
@click.option(
    "--model-name",
    multiple=True,
    metavar="NAME",
    help="A name to list in place of MODEL, which still works. May be repeated; replies carry the first.",
)
@click.option(
    "--api-keys",
    multiple=True,
    callback=_keys,
    metavar="KEY,...",
    help=f"Requests must bear one of these. {KEYS_VARIABLE} does the same, out of sight of `ps`.",
)
@allow_origins_flag
@click.option(
    "--allowed-media-domains",
    multiple=True,
    callback=_domains,
    metavar="HOST,...",
    help="Images are fetched only from these hosts, such as *.example.com or store:9000.",
)
@click.option("--ssl-certfile", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--ssl-keyfile", type=_FILE, help="Its private key, if that is not in the same file.")
@click.option("--chat-template", metavar="NAME_OR_FILE", help="A built-in name, Jinja, or LMDeploy's JSON.")
@click.option(
    "--default-chat-template-kwargs",
    callback=json_object,
    metavar="JSON",
    help='Template variables for requests that do not set them, such as {"enable_thinking": false}.',
)
@click.option(
    "--override-generation-config",
    callback=json_object,
    metavar="JSON",
    help="Default sampling parameters, in place of those in generation_config.json.",
)
@click.option(
    "--log-format", type=click.Choice(["text", "json"]), default="text", help="json is an object a line."
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    default=DEFAULT_QUEUE,
    metavar="SEQUENCES",
    help="Most sequences in the server, running or waiting. A request past it gets a 429.",
)
@click.option(
    "--grace-period",
    type=float,
    default=DEFAULT_GRACE_SECONDS,
    callback=_seconds,
    metavar="SECONDS",
    help="After SIGTERM or SIGHUP, open requests have so long to end.",
)
@engine_flags
def serve(
    model: str,
    host: str,
    port: int,
    model_name: tuple[str, ...],
    api_keys: list[str],
    allow_origins: list[str],
    allowed_media_domains: list[str],
    ssl_certfile: Path | None,
    ssl_keyfile: Path | None,
    chat_template: str | None,
    default_chat_template_kwargs: dict[str, Any] | None,
    override_generation_config: dict[str, Any] | None,
    max_queue: int,
    grace_period: float,
    typed_model: str | None = None,  # a replica's MODEL is pinned to a path or a commit
    **flags: Any,
) -> None:
    """Serve a model over an OpenAI-compatible API.

    MODEL is a folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct.
    """
    start_log(flags["log_format"])
    finished("front's imports")
    if ssl_keyfile and not ssl_certfile:
        raise click.UsageError("--ssl-keyfile needs --ssl-certfile.")
    tls = tls_context(ssl_certfile, ssl_keyfile) if ssl_certfile else None
    engine, typed = EngineOptions(folder=model, **flags), typed_model or model
    launch = LaunchOptions(
        engine,
        [*filter(None, model_name)] or [typed],
        choose_template(chat_template),
        allowed_media_domains,
        unlisted_names=[typed] if engine.is_adapted else [model, typed],  # then `model` is only the base
        template_kwargs=default_chat_template_kwargs or {},
        sampling=override_generation_config or {},
    )
    options = ServerOptions(host, api_keys, allow_origins, tls, max_queue, grace_period)
    allow_open_files()
    with listen(host, port) as listener:  # first, so that a taken port fails before a long load
        uvloop.run(_exit_after(run_front(launch, options, listener), flags["log_format"]))


async def _exit_after(front: Coroutine[None, None, None], log_format: LogFormat) -> None:
    """An orderly exit would wait for a download's threads, and let a late Ctrl-C print a traceback."""
    status = 0
    try:
        await front
    except NybbleError as error:
        if log_format == "json":
            log.error("%s", error)
        else:
            click.ClickException(str(error)).show()
        status = 1
    sys.stdout.flush()
    os._exit(status)
