"""The life of the front process: it launches the engine, serves, drains and exits.

aiohttp and the routes are imported late, so that they do not delay the spawning of the engine process.
"""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import ssl
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import NybbleError
from .http.listener import url_of
from .launch import LaunchOptions, launch

if TYPE_CHECKING:
    from .generate.llm import AsyncLLM
    from .http.server import HttpServer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServerOptions:
    host: str
    keys: list[str]
    origins: list[str]
    tls: ssl.SSLContext | None
    max_queue: int
    grace_seconds: float


def draining_signals() -> list[signal.Signals]:
    """Under nohup, a hang-up stays ignored."""
    return [signal.SIGTERM, *([] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP])]


class _Signals:
    """Each signal stops the server, and Ctrl-C waives the grace period. None cuts the cleanup short."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.stop: asyncio.Future[None] = loop.create_future()
        self.hurry: asyncio.Future[None] = loop.create_future()
        for number in draining_signals():
            loop.add_signal_handler(number, self.fire, self.stop)
        loop.add_signal_handler(signal.SIGINT, self.fire, self.stop, self.hurry)

    @staticmethod
    def fire(*futures: asyncio.Future[None]) -> None:
        for future in futures:
            if not future.done():
                future.set_result(None)


async def run_front(model: LaunchOptions, options: ServerOptions, listener: socket.socket) -> None:
    """Serve until a signal comes.

    It leaves no process, but may leave threads that cannot be stopped, such as a download's.
    """
    signals = _Signals()
    starting = asyncio.create_task(launch(model))
    signals.stop.add_done_callback(lambda _: starting.cancel())
    # Connections wait in the backlog during this import. After it they get 503 until the engine is ready.
    server = await asyncio.to_thread(_make_server, options)
    runner = server.runner()
    await runner.setup()
    assert runner.server
    accepting = asyncio.create_task(server.connections.accept(listener, runner.server, options.tls))
    accepting.add_done_callback(lambda _: signals.fire(signals.stop))
    try:
        await asyncio.wait([starting])
        if not (starting.cancelled() or (starting.exception() and signals.stop.done())):
            url = url_of(listener, "https" if options.tls else "http")
            await _serve(starting.result(), server, url, options.grace_seconds, signals)
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()
    if not accepting.cancelled():
        accepting.result()  # a server that cannot accept must not seem to have stopped on request


async def _serve(llm: AsyncLLM, server: HttpServer, url: str, grace: float, signals: _Signals) -> None:
    from .http.garbage_collection import collect_garbage, tune_collector

    server.llm, engine = llm, llm.engine
    ended = asyncio.create_task(engine.stopped())
    collecting = asyncio.create_task(collect_garbage(server.admission))
    try:
        tune_collector()
        log.info("serving %s at %s (%s)", llm.names[0], url, engine.ready.summary)
        await _first_of(ended, signals.stop)
        if not (ended.done() or signals.hurry.done()):
            if count := len(server.admission.tickets):
                log.info("stopping: open requests (%d) have %g s to end", count, grace)
            drained = asyncio.create_task(server.admission.drain())
            await _first_of(ended, drained, signals.hurry, seconds=grace)
        if engine.exit_reason:
            raise NybbleError(await ended)
    finally:
        collecting.cancel()
        server.llm = None
        await llm.close()  # ends open requests with an error, which they send during the cleanup


async def _first_of(*events: asyncio.Future[Any], seconds: float | None = None) -> None:
    await asyncio.wait(events, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)


def _make_server(options: ServerOptions) -> HttpServer:
    from .api.routes import make_server
    from .http.access import Access
    from .http.admission import Admission

    return make_server(Access(options.keys, options.origins, options.host), Admission(options.max_queue))
