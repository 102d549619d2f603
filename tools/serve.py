"""`nybble serve`: the front process, from taking the port to its exit."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
from pathlib import Path
from typing import Unpack

import click
import uvloop
from aiohttp import web

from .. import NybbleError
from ..models.config import read_config
from ..models.source import resolve_model
from ..server.engine.client import Engine
from ..server.engine.messages import EngineOptions
from ..server.http.listener import BACKLOG, listen, url_of
from ..server.http.routes import Routes
from ..server.http.service import Service
from ..server.text.tokenizer import Tokenizer
from .options import EngineFlags, engine_flags

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", help="Address to listen on. 0.0.0.0 is open to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=23333, help="0 takes any free port.")
@engine_flags
def serve(model: str, host: str, port: int, **flags: Unpack[EngineFlags]) -> None:
    """Serve a model over an OpenAI-compatible API.

    MODEL is a folder, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct.
    """
    # Until there is an engine there is nothing to put away, and a download's threads cannot be interrupted.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    with listen(host, port) as listener:  # first, so that a taken port fails before a long load
        uvloop.run(_run(model, listener, flags))


async def _run(model: str, listener: socket.socket, flags: EngineFlags) -> None:
    routes = Routes()
    runner = routes.runner()
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        folder, tokenizer = await asyncio.to_thread(_fetch, model, flags["random_weights"])
        if flags["random_weights"]:
            log.info("The weights are random, so every answer will be nonsense")
        options = EngineOptions(folder=str(folder), known_tokens=tokenizer.vocabulary.known_tokens, **flags)
        stop = _stop_on_signal()
        engine = await _start_engine(options, stop)
        if engine is None:
            return
        try:
            routes.service = Service(model, tokenizer, engine)
            log.info("serving %s at %s (%s)", model, url_of(listener), engine.ready.summary)
            ended = asyncio.create_task(engine.stopped())
            await asyncio.wait([ended, stop], return_when=asyncio.FIRST_COMPLETED)
            if not stop.done():
                raise NybbleError(ended.result())
        finally:
            routes.service = None
            await engine.close()  # ends open requests with an error, which they send during the cleanup
    finally:
        await runner.cleanup()


def _fetch(model: str, random_weights: bool) -> tuple[Path, Tokenizer]:
    folder = resolve_model(model, weights=not random_weights)
    config = read_config(folder)
    return folder, Tokenizer(folder, vocab_size=config.vocab_size, stop_ids=config.stop_ids)


def _stop_on_signal() -> asyncio.Task[object]:
    """Done at the first signal. Later ones change nothing, so that they cannot cut the cleanup short."""
    signalled = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    return asyncio.create_task(signalled.wait())


async def _start_engine(options: EngineOptions, stop: asyncio.Task[object]) -> Engine | None:
    """None, with no process left, if a signal comes first."""
    starting = asyncio.create_task(Engine.start(options))
    stop.add_done_callback(lambda _: starting.cancel())
    await asyncio.wait([starting])
    return None if starting.cancelled() else starting.result()
