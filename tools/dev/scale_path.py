"""The whole path of a request in one process: the real front and step loop, on a device that takes no time.

The engine steps only when the front has dealt with its last step, as under a real model. So each token is a
chunk of its own, and the work is the same from run to run.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.spans import MAX_GRAPH_ROWS, Limits, Span, pages_for
from ...server.api.routes import make_server
from ...server.engine.ipc.child import EngineProcess
from ...server.engine.ipc.client import Engine
from ...server.engine.ipc.messages import Ready, StepOutputs
from ...server.engine.ipc.process import run_iteration
from ...server.engine.ipc.wire import Channel, Command
from ...server.engine.loop import StepLoop, StepRunner
from ...server.engine.runner import Pending, Runner
from ...server.generate.inputs import InputProcessor
from ...server.generate.llm import AsyncLLM
from .front import served
from .front_peer import APIS
from .host import instant_runner
from .scale_jobs import Work
from .soak.clients import STREAMED

SLOTS = 256
Run = Callable[[], Awaitable[object]]


class _ScriptedRunner:
    """A runner whose samples spell a given answer."""

    def __init__(self, runner: Runner, answer: list[int]) -> None:
        self.limits = runner.limits
        self._runner, self._answer = runner, answer
        self._prompt_lens = [0] * SLOTS

    def admit(self, slot: int, tokens: Sequence[int], prompt_len: int, *rest: Any) -> None:
        self._prompt_lens[slot] = prompt_len
        self._runner.admit(slot, tokens, prompt_len, *rest)

    def submit(self, spans: Sequence[Span]) -> Pending:
        pending = self._runner.submit(spans)
        said = [self._answer[span.stop - self._prompt_lens[span.slot]] for span in spans if span.samples]

        def result() -> NDArray[np.void]:
            samples = pending.result().copy()
            samples["token"] = said
            return samples

        return Pending(result)


class _EngineEnd:
    """In place of the engine's `Channel`."""

    def __init__(self) -> None:
        self.commands: deque[bytes] = deque()
        self.reports: deque[bytes] = deque()

    def poll(self) -> bytes | None:
        return self.commands.popleft() if self.commands else None

    receive = poll

    def send(self, report: StepOutputs) -> None:
        self.reports.append(msgspec.msgpack.encode(report))


class _FrontEnd:
    """In place of the front's `EngineProcess`. It runs the engine's turns itself."""

    def __init__(self, loop: StepLoop) -> None:
        self._loop, self._told, self._engine = loop, loop.stats, _EngineEnd()
        self._decoder = msgspec.msgpack.Decoder(StepOutputs)
        self._woken, self._ended = asyncio.Event(), False

    def send(self, command: Command) -> None:
        self._engine.commands.append(msgspec.msgpack.encode(command))
        self._woken.set()

    async def receive(self) -> StepOutputs | None:
        while not self._engine.reports:
            if not (self._loop.busy or self._engine.commands or self._ended):
                self._woken.clear()
                await self._woken.wait()
            if self._ended:
                return None
            await asyncio.sleep(0)
            self._told = run_iteration(cast(Channel, self._engine), self._loop, self._told)
        return self._decoder.decode(self._engine.reports.popleft())

    def disconnect(self) -> None:
        self._ended = True
        self._woken.set()

    async def end(self) -> None:
        pass


@asynccontextmanager
async def whole_path(processor: InputProcessor, work: Work) -> AsyncIterator[Run]:
    """Made ready for one piece of work, so that the function that it yields does nothing else."""
    config, answer = processor.config, processor.tokenizer.encode(work.answer)
    session_len = len(answer) + max(len(msgspec.json.encode(body)) for body in work.bodies) + 1024
    pages = min(SLOTS, sum(body.get("n", 1) for body in work.bodies)) * pages_for(session_len)
    runner = instant_runner(config, Limits(SLOTS, session_len, pages, MAX_GRAPH_ROWS, SLOTS))[0]
    loop = StepLoop(cast(StepRunner, _ScriptedRunner(runner, answer)))
    engine = Engine(cast(EngineProcess, _FrontEnd(loop)), Ready(session_len, config.vocab_size, ""))
    server, fields = make_server(), STREAMED | {"max_tokens": len(answer), "ignore_eos": True}
    llm = server.llm = AsyncLLM(["bench"], processor, engine)
    requests = [(msgspec.json.encode(fields | body), body.get("n", 1) * len(answer)) for body in work.bodies]
    try:
        async with served(server.runner()) as port:
            yield lambda: asyncio.gather(*(_ask(port, *request) for request in requests))
    finally:
        await llm.close()


async def _ask(port: int, body: bytes, tokens: int) -> None:
    """A client that keeps only the end of the stream, which must show that all the work was done."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    route = APIS["chat"].route
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    tail = b""
    while data := await reader.read(1 << 16):
        tail = (tail + data)[-400:]
    writer.close()
    if b'"completion_tokens":%d,' % tokens not in tail:
        raise NybbleError(f"a request did not get its {tokens} tokens; its reply ended with {tail!r}")
