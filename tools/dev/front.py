"""`nybble bench front`: the CPU that the front process spends on a streamed token, beside bare aiohttp.

This process is the front. Another, `front_peer.py`, is both the engine and the clients, and takes the next
step only when every stream has had the last. So each token is a write of its own, as under a real model.
"""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import sys
import tempfile
import time
from asyncio import StreamReader, StreamWriter, create_subprocess_exec
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import click
import msgspec
import uvloop
from aiohttp import web

from ... import NybbleError
from ...server.api.routes import make_server
from ...server.engine.ipc.child import EngineProcess
from ...server.engine.ipc.client import Engine
from ...server.engine.ipc.messages import Ready
from ...server.generate.inputs import InputProcessor
from ...server.generate.llm import AsyncLLM
from ...server.http import context
from ...server.http.garbage_collection import tune_collector
from ...server.http.listener import BACKLOG, allow_open_files, listen
from ...server.http.sse import HEADERS
from ..bench.flags import json_flag
from ..bench.tables import columns, json_text
from .front_peer import APIS, Received
from .synthetic.decoder import write_checkpoint

SCALE = 10  # times the streams in the second run, and times the tokens in the third


class FrontRow(msgspec.Struct):
    streams: int
    tokens: int
    nybble_us: float  # of CPU, user and system, for each token; the cost of each request is spread over them
    bare_us: float

    def cells(self) -> dict[str, str]:
        load = {"streams": str(self.streams), "tokens": str(self.tokens)}
        times = {"nybble": f"{self.nybble_us:.1f}", "bare aiohttp": f"{self.bare_us:.1f}"}
        return load | times | {"ratio": f"{self.nybble_us / self.bare_us:.2f}"}


@click.command()
@click.option("--streams", type=click.IntRange(1, BACKLOG // SCALE), default=256, help="Chats at once.")
@click.option("--tokens", type=click.IntRange(1, 10_000), default=100, help="Tokens in each answer.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Each figure is the least of so many.")
@click.option("--api", type=click.Choice(list(APIS)), default="chat", help="The API that the clients use.")
@json_flag
def front(streams: int, tokens: int, rounds: int, api: str, as_json: bool) -> None:
    """Measure the HTTP process's CPU for each token, against an engine that takes no time.

    A bare aiohttp handler then writes the same bytes. Both run again with ten times the streams, and with ten
    times the tokens.
    """
    if (allowed := allow_open_files()) < SCALE * streams + 100:
        raise NybbleError(f"{allowed} open files are too few for {SCALE * streams} streams; lower --streams")
    with tempfile.TemporaryDirectory() as folder:
        processor = InputProcessor(write_checkpoint(Path(folder)))
    tune_collector()  # as `nybble serve` does; the bare handler gains by it too
    loads = [(streams, tokens), (SCALE * streams, tokens), (streams, SCALE * tokens)]
    with requests_logged_to_nowhere():
        rows = [uvloop.run(_measure(processor, api, *load, rounds)) for load in loads]
    table = columns([row.cells() for row in rows], left=0)
    click.echo(json_text(rows) if as_json else f"CPU microseconds for each token\n\n{table}")


async def _measure(processor: InputProcessor, api: str, streams: int, tokens: int, rounds: int) -> FrontRow:
    ours, bare = [], []
    for _ in range(rounds):
        seconds, received = await _through_nybble(processor, api, streams, tokens)
        ours.append(seconds)
        seconds, replayed = await _through_bare_handler(received.events, api, streams, tokens)
        bare.append(seconds)
        if replayed != received:
            raise NybbleError("the bare handler did not send what the server had")
    return FrontRow(streams, tokens, *(min(each) * 1e6 / (streams * tokens) for each in (ours, bare)))


async def _through_nybble(
    processor: InputProcessor, api: str, streams: int, tokens: int
) -> tuple[float, Received]:
    server = make_server()
    ready = Ready(tokens + 1000, len(processor.tokenizer.vocabulary.pieces), "")
    async with served(server.runner()) as port:
        peer, reader, writer = await _start_peer("engine", api, port, streams, tokens)
        engine = Engine(EngineProcess(peer, reader, writer), ready)
        server.llm = AsyncLLM(["bench"], processor, engine)
        with closing(writer):
            result = await _result(peer)
            await engine.close()
    return result


async def _through_bare_handler(
    events: list[list[bytes]], api: str, streams: int, tokens: int
) -> tuple[float, Received]:
    """It does no more than wake at each step and write."""
    loop = asyncio.get_running_loop()
    step = loop.create_future()
    opening, later, ending = events[0], [event for (event,) in events[1:-1]], events[-1]

    async def handler(request: web.Request) -> web.StreamResponse:
        await request.read()
        response = web.StreamResponse(headers=HEADERS)
        await response.prepare(request)
        await step
        for event in opening:
            await response.write(event)
        for event in later:
            await step
            await response.write(event)
        for event in ending:
            await response.write(event)
        return response

    async def follow_steps(reader: StreamReader) -> None:
        nonlocal step
        while await reader.read(1):
            taken, step = step, loop.create_future()
            taken.set_result(None)

    app = web.Application()
    app.router.add_post(APIS[api].route, handler)
    async with served(web.AppRunner(app, access_log=None)) as port:
        peer, reader, writer = await _start_peer("clock", api, port, streams, tokens)
        with closing(writer):
            result, _ = await asyncio.gather(_result(peer), follow_steps(reader))
    return result


@asynccontextmanager
async def served(runner: web.AppRunner) -> AsyncIterator[int]:
    """On a free port of loopback, which it yields."""
    await runner.setup()
    with listen("127.0.0.1", 0) as listener:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        try:
            yield listener.getsockname()[1]
        finally:
            await runner.cleanup()


async def _start_peer(role: str, api: str, *numbers: int) -> tuple[Process, StreamReader, StreamWriter]:
    ours, theirs = socket.socketpair()
    with theirs:
        command = ["-P", "-m", f"{__package__}.front_peer", role, api, *map(str, (theirs.fileno(), *numbers))]
        process = await create_subprocess_exec(
            sys.executable, *command, stdout=PIPE, pass_fds=[theirs.fileno()]
        )
    return process, *await asyncio.open_unix_connection(sock=ours)


async def _result(peer: Process) -> tuple[float, Received]:
    """The CPU seconds that this process spends until the peer is done, and what the peer received."""
    began = time.process_time()
    report, _ = await peer.communicate()
    seconds = time.process_time() - began
    if peer.returncode:
        raise NybbleError(f"the clients' process exited with status {peer.returncode}")
    return seconds, msgspec.msgpack.decode(report, type=Received)


@contextmanager
def requests_logged_to_nowhere() -> Iterator[None]:
    """The lines are still made, since they are part of the cost."""
    handler = logging.FileHandler(os.devnull)
    context.log.addHandler(handler)
    context.log.propagate = False
    try:
        yield
    finally:
        context.log.propagate = True
        context.log.removeHandler(handler)
        handler.close()
