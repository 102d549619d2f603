"""The life of the front process: it starts the engine, serves, drains and exits.

Start-up is a race between two processes, so the engine's is spawned first. Only then does the front import
aiohttp, Jinja and tokenizers and load the tokenizer, while the engine imports its own and loads the weights.
"""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from .. import NybbleError
from .engine.ipc.client import Engine
from .engine.ipc.messages import EngineOptions, Pieces
from .engine.startup.milestones import finished
from .http.listener import url_of
from .text.templates.choice import TemplateChoice

if TYPE_CHECKING:
    from .generate.model import Model
    from .http.routes import Routes

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    """How the model is offered."""

    host: str
    names: list[str]
    keys: list[str]
    origins: list[str]
    tls: ssl.SSLContext | None
    template: TemplateChoice
    media_domains: list[str]
    max_queue: int
    grace_seconds: float


class _Signals:
    """Either signal stops the server, and Ctrl-C waives the grace period. Neither cuts the cleanup short."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.stop: asyncio.Future[None] = loop.create_future()
        self.hurry: asyncio.Future[None] = loop.create_future()
        loop.add_signal_handler(signal.SIGTERM, self.fire, self.stop)
        loop.add_signal_handler(signal.SIGINT, self.fire, self.stop, self.hurry)

    @staticmethod
    def fire(*futures: asyncio.Future[None]) -> None:
        for future in futures:
            if not future.done():
                future.set_result(None)


async def run_front(options: EngineOptions, site: Site, listener: socket.socket) -> None:
    """Serve until a signal comes. `options.folder` may still be a hub id.

    It leaves no process, but may leave threads that cannot be stopped, such as a download's.
    """
    signals = _Signals()
    folder = asyncio.create_task(asyncio.to_thread(_fetch, options))
    loading = asyncio.create_task(_load(folder, site))
    starting = asyncio.create_task(_start_engine(options, folder, loading))
    signals.stop.add_done_callback(lambda _: starting.cancel())
    # Connections wait in the backlog during this import. After it they get 503 until the engine is ready.
    routes = await asyncio.to_thread(_make_routes, site)
    runner = routes.runner()
    await runner.setup()
    assert runner.server
    accepting = asyncio.create_task(routes.connections.accept(listener, runner.server, site.tls))
    accepting.add_done_callback(lambda _: signals.fire(signals.stop))
    try:
        await asyncio.wait([starting])
        if not (starting.cancelled() or (starting.exception() and signals.stop.done())):
            url = url_of(listener, "https" if site.tls else "http")
            await _serve(starting.result(), await loading, routes, site, url, signals)
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()
    if not accepting.cancelled():
        accepting.result()  # a server that cannot accept must not seem to have stopped on request


async def _serve(
    engine: Engine, model: Model, routes: Routes, site: Site, url: str, signals: _Signals
) -> None:
    from .generate.service import Service, tune_collector
    from .http.garbage_collection import keep_tidy

    service = routes.service = Service(site.names, model, engine)
    ended = asyncio.create_task(engine.stopped())
    tidying = asyncio.create_task(keep_tidy(routes.admission))
    try:
        tune_collector()
        log.info("serving %s at %s (%s)", site.names[0], url, engine.ready.summary)
        await _first_of(ended, signals.stop)
        if not (ended.done() or signals.hurry.done()):
            if count := len(routes.admission.places):
                log.info("stopping: open requests (%d) have %g s to end", count, site.grace_seconds)
            drained = asyncio.create_task(routes.admission.drain())
            await _first_of(ended, drained, signals.hurry, seconds=site.grace_seconds)
        if engine.ending:
            raise NybbleError(await ended)
    finally:
        tidying.cancel()
        routes.service = None
        await engine.close()  # ends open requests with an error, which they send during the cleanup
        service.close()


async def _first_of(*events: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(events, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


def _fetch(options: EngineOptions) -> Path:
    from ..models.checkpoint.source import resolve_model
    from ..models.config import read_config

    # On a cluster the nodes that get ranks fetch the weights, and this may not be one of them.
    folder = resolve_model(options.folder, weights=not options.random_weights and options.executor != "ray")
    read_config(folder)  # so that a fault in it is not found by both processes
    if options.random_weights:
        log.info("The weights are random, so every answer will be nonsense")
    return folder


async def _load(folder: asyncio.Task[Path], site: Site) -> Model:
    def load(folder: Path) -> Model:
        from .generate.model import Model

        return Model(folder, site.template, site.media_domains)

    model = await asyncio.to_thread(load, await folder)
    finished("tokenizer")
    return model


async def _start_engine(
    given: EngineOptions, folder: asyncio.Task[Path], model: asyncio.Task[Model]
) -> Engine:
    async def options() -> EngineOptions:
        return msgspec.structs.replace(given, folder=str(await folder))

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


def _make_routes(site: Site) -> Routes:
    from .http.access import Access
    from .http.admission import Admission
    from .http.routes import Routes

    return Routes(Access(site.keys, site.origins, site.host), Admission(site.max_queue))
