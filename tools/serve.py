"""`nybble serve`: the front process, from taking the port to its exit.

Start-up is a race between two processes, so the engine's is spawned first. Only then does the front import
aiohttp, Jinja and tokenizers and load the tokenizer, while the engine imports its own and loads the weights.
"""

from __future__ import annotations

import asyncio
import logging
import os
import re
import signal
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click
import uvloop

from .. import NybbleError
from ..server.engine.client import Engine
from ..server.engine.messages import EngineOptions, Pieces
from ..server.engine.milestones import finished
from ..server.http.listener import BACKLOG, allow_open_files, listen, tls_context, url_of
from ..server.text.template_choice import TemplateChoice, choose_template
from .options import EngineFlags, engine_flags

if TYPE_CHECKING:
    from ..server.http.model import Model
    from ..server.http.routes import Routes

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
KEYS_VARIABLE = "NYBBLE_API_KEYS"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True, slots=True)
class _Site:
    names: list[str]
    keys: list[str]
    origins: list[str]
    tls: ssl.SSLContext | None
    template: TemplateChoice


def _items(values: tuple[str, ...]) -> list[str]:
    return [item for value in values for item in re.split(r"[\s,]+", value) if item]


def _keys(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """An empty value is most likely a secret that failed to arrive, and must not open the server."""
    if not values and KEYS_VARIABLE in os.environ:
        values = (os.environ[KEYS_VARIABLE],)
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


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Address to listen on. 0.0.0.0 is open to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=23333, help="0 takes any free port.")
@click.option(
    "--model-name",
    multiple=True,
    metavar="NAME",
    help="A name that requests may use besides MODEL. May be repeated; replies carry the first.",
)
@click.option(
    "--api-keys",
    multiple=True,
    callback=_keys,
    metavar="KEY,...",
    help=f"Requests must bear one of these. {KEYS_VARIABLE} does the same, out of sight of `ps`.",
)
@click.option(
    "--allow-origins",
    multiple=True,
    callback=_origins,
    metavar="ORIGIN,...",
    help="Web pages of these origins may use the server. * is any.",
)
@click.option("--ssl-certfile", type=_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--ssl-keyfile", type=_FILE, help="Its private key, if that is not in the same file.")
@click.option("--chat-template", metavar="NAME_OR_FILE", help="A built-in name, Jinja, or LMDeploy's JSON.")
@engine_flags
def serve(
    model: str,
    host: str,
    port: int,
    model_name: tuple[str, ...],
    api_keys: list[str],
    allow_origins: list[str],
    ssl_certfile: Path | None,
    ssl_keyfile: Path | None,
    chat_template: str | None,
    **flags: Unpack[EngineFlags],
) -> None:
    """Serve a model over an OpenAI-compatible API.

    MODEL is a folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct.
    """
    finished("front's imports")
    if ssl_keyfile and not ssl_certfile:
        raise click.UsageError("--ssl-keyfile needs --ssl-certfile.")
    tls = tls_context(ssl_certfile, ssl_keyfile) if ssl_certfile else None
    site = _Site(
        [*filter(None, model_name), model], api_keys, allow_origins, tls, choose_template(chat_template)
    )
    allow_open_files()
    with listen(host, port) as listener:  # first, so that a taken port fails before a long load
        uvloop.run(_run(model, site, listener, flags))


async def _run(model: str, site: _Site, listener: socket.socket, flags: EngineFlags) -> None:
    stop = _stop_on_signal()
    folder = asyncio.create_task(asyncio.to_thread(_fetch, model, flags["random_weights"]))
    loading = asyncio.create_task(_load(folder, site.template))
    starting = asyncio.create_task(_start_engine(folder, loading, flags))
    stop.add_done_callback(lambda _: starting.cancel())
    # Connections wait in the backlog during this import. After it they get 503 until the engine is ready.
    routes = await asyncio.to_thread(_make_routes, site)
    from aiohttp import web

    runner = routes.runner()
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=site.tls).start()
        await asyncio.wait([starting])
        if starting.cancelled():  # the engine's process is gone, and a download's threads cannot be stopped
            os._exit(0)
        url = url_of(listener, "https" if site.tls else "http")
        await _serve(starting.result(), await loading, routes, site.names, url, stop)
    finally:
        await runner.cleanup()


async def _serve(
    engine: Engine, model: Model, routes: Routes, names: list[str], url: str, stop: asyncio.Task[object]
) -> None:
    from ..server.http.service import Service, tune_collector

    service = routes.service = Service(names, model, engine)
    try:
        tune_collector()
        log.info("serving %s at %s (%s)", names[0], url, engine.ready.summary)
        ended = asyncio.create_task(engine.stopped())
        await asyncio.wait([ended, stop], return_when=asyncio.FIRST_COMPLETED)
        if not stop.done():
            raise NybbleError(ended.result())
    finally:
        routes.service = None
        await engine.close()  # ends open requests with an error, which they send during the cleanup
        service.close()


def _stop_on_signal() -> asyncio.Task[object]:
    """Done at the first signal. Later ones change nothing, so that they cannot cut the cleanup short."""
    signalled = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return asyncio.create_task(signalled.wait())


def _fetch(model: str, random_weights: bool) -> Path:
    from ..models.config import read_config
    from ..models.source import resolve_model

    folder = resolve_model(model, weights=not random_weights)
    read_config(folder)  # so that a fault in it is not found by both processes
    if random_weights:
        log.info("The weights are random, so every answer will be nonsense")
    return folder


async def _load(folder: asyncio.Task[Path], template: TemplateChoice) -> Model:
    def load(folder: Path) -> Model:
        from ..server.http.model import Model

        return Model(folder, template)

    model = await asyncio.to_thread(load, await folder)
    finished("tokenizer")
    return model


async def _start_engine(folder: asyncio.Task[Path], model: asyncio.Task[Model], flags: EngineFlags) -> Engine:
    async def options() -> EngineOptions:
        return EngineOptions(folder=str(await folder), **flags)

    async def pieces() -> Pieces:
        vocabulary = (await model).tokenizer.vocabulary
        return Pieces(vocabulary.pieces, vocabulary.special_ids, vocabulary.known_tokens)

    messages = asyncio.create_task(options()), asyncio.create_task(pieces())
    try:
        return await Engine.start(*messages)
    finally:  # after a failure, whatever else goes wrong is not news
        for task in messages:
            task.cancel()
        await asyncio.gather(*messages, model, return_exceptions=True)


def _make_routes(site: _Site) -> Routes:
    from ..server.http.access import Access
    from ..server.http.routes import Routes

    return Routes(Access(site.keys, site.origins))
