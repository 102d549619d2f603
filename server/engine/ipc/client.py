"""The front process's client of the engine: starts its process, sends requests, and routes the outputs."""

from __future__ import annotations

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Self

import msgspec

from .... import NybbleError
from ...limits import MAX_UNREAD_STEPS
from .child import EngineProcess
from .messages import (
    Cancel,
    EngineOptions,
    Failed,
    Generate,
    Output,
    Ready,
    Stats,
    StepOutputs,
    Token,
    TokenBytes,
)
from .wire import Report

# Reserves bytes of buffered output, or releases them if the count is negative. It raises past its limit.
ReserveBytes = Callable[[int], None]


def token_bytes(tokens: Sequence[Token]) -> int:
    """About how much memory they take, in an output or a part."""
    return 200 + (len(tokens) * (100 + 120 * len(tokens[-1].top)) if tokens else 0)


def reserve_unlimited(more: int) -> None:
    """A `ReserveBytes` with no limit."""


class Generation:
    """The outputs of one request, for one reader. Each choice's last has a `finish`, unless cancelled."""

    def __init__(self, choices: int, on_cancel: Callable[[int | None], None], reserve: ReserveBytes) -> None:
        self._open = set(range(choices))  # choices for which more may arrive
        self._on_cancel, self._reserve = on_cancel, reserve
        self._unread: OrderedDict[int, list[Output]] = OrderedDict()  # by choice, the oldest first
        self._backlogs: dict[int, int] = {}  # their bytes, if more than one step's output is buffered
        self._read_bytes = 0  # of the output that the reader is working on
        self._error: Exception | None = None
        self._waiter: asyncio.Future[Output | None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        """All that has arrived for one choice, as one output, so a slow reader catches up."""
        if self._read_bytes:
            self._reserve(-self._read_bytes)
            self._read_bytes = 0
        while not self._unread:
            if not self._open:
                raise self._error or StopAsyncIteration
            # Asking for the running loop makes a system call, and this runs for each token.
            loop = self._waiter.get_loop() if self._waiter else asyncio.get_running_loop()
            self._waiter = loop.create_future()
            if output := await self._waiter:
                return output
        choice, unread = self._unread.popitem(last=False)
        if self._backlogs:
            self._read_bytes = self._backlogs.pop(choice, 0)
        if len(unread) == 1:
            return unread[0]
        return msgspec.structs.replace(
            unread[-1],
            tokens=tuple(token for output in unread for token in output.tokens),
            prompt_tokens=tuple(token for output in unread for token in output.prompt_tokens),
            cached_tokens=unread[0].cached_tokens,
            queue_seconds=unread[0].queue_seconds,
        )

    def cancel(self, choice: int | None = None) -> None:
        """Stop one choice, or all and the iteration. It never waits, and is harmless once they end."""
        if choice is None:
            self._stop()
            self._unread.clear()
            self._reserve(-sum(self._backlogs.values()))
            self._backlogs.clear()
        else:
            if choice in self._open:
                self._open.remove(choice)
                self._on_cancel(choice if self._open else None)
            self._unread.pop(choice, None)
            self._reserve(-self._backlogs.pop(choice, 0))
        self._wake()

    def _deliver(self, output: Output) -> bool:
        """Buffer an output. True if the request has no more to come."""
        if (choice := output.choice) not in self._open and not output.error:  # its cancellation is on the way
            return False
        if (waiter := self._waiter) and not (waiter.done() or output.finish or output.prompt_tokens):
            waiter.set_result(output)  # nearly every step: the reader waits, so nothing is unread
            return False
        unread = self._unread.setdefault(choice, [])
        if len(unread) >= MAX_UNREAD_STEPS and output.finish is None:
            self._stop()
            error = f"the client reads too slowly: it is {MAX_UNREAD_STEPS} steps behind the engine"
            output = Output(output.id, finish="error", error=error, choice=choice)
        unread.append(output)
        if output.error:
            self._open.clear()
        elif output.finish:
            self._open.remove(choice)
        if len(unread) > 1 or output.prompt_tokens:
            self._add_backlog(choice, token_bytes(output.prompt_tokens + output.tokens))
        self._wake()
        return not self._open

    def _add_backlog(self, choice: int, size: int) -> None:
        try:
            self._reserve(size)
            self._backlogs[choice] = self._backlogs.get(choice, 0) + size
        except Exception as error:  # raised in the reader, and not here
            self.cancel()
            self._error = error.with_traceback(None)

    def _stop(self) -> None:
        if self._open:
            self._open.clear()
            self._on_cancel(None)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Engine:
    """A running engine process. Make one with `await Engine.start(options)`."""

    def __init__(self, child: EngineProcess, ready: Ready) -> None:
        self.ready = ready
        self.stats = Stats()
        self._child = child
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}  # unfinished ones, by request id
        self._closing = False
        self.exit_reason: str | None = None  # why the engine has stopped, once it has
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(
        cls, options: EngineOptions | Awaitable[EngineOptions], pieces: Awaitable[TokenBytes] | None = None
    ) -> Self:
        """Return once the model is loaded and checked. A failed or cancelled start leaves no process.

        The engine starts while the arguments are awaited. Without `pieces`, any grammar is an error.
        """
        child = await EngineProcess.spawn()
        try:
            report = await _handshake(child, options, pieces)
        except BaseException:
            child.kill()
            await child.end()
            raise
        if isinstance(report, Ready):
            return cls(child, report)
        exit_reason = await child.end()
        raise NybbleError(report.reason if isinstance(report, Failed) else exit_reason)

    def generate(
        self, prompt: Sequence[int], *, hold: ReserveBytes = reserve_unlimited, **fields: Any
    ) -> Generation:
        """Queue a `Generate` with these fields. It runs ahead of its reader, as far as `hold` allows."""
        request = Generate(next(self._ids), list(prompt), **fields)
        generation = Generation(request.choices, partial(self._cancel, request.id), hold)
        if self.exit_reason is not None:
            generation._deliver(Output(request.id, finish="error", error=self.exit_reason))
        else:
            self._child.send(request)
            self._generations[request.id] = generation
        return generation

    @property
    def health_error(self) -> str | None:
        """Why it is unhealthy at this moment, if it is. An engine that is only busy is healthy."""
        return self.exit_reason or (
            "the engine process does not respond" if self._child.unresponsive else None
        )

    async def stopped(self) -> str:
        """Wait until the process has ended, and say why it did."""
        return await asyncio.shield(self._listener)

    async def close(self) -> None:
        """End the process. Requests that are still open end with an error."""
        self._closing = True
        self._child.disconnect()
        await self.stopped()

    def _cancel(self, id: int, choice: int | None) -> None:
        if choice is None:
            del self._generations[id]
        self._child.send(Cancel(id, choice))

    async def _listen(self) -> str:
        while isinstance(report := await self._child.receive(), StepOutputs):
            self.stats = report.stats
            for output in report.outputs:
                if (generation := self._generations.get(output.id)) and generation._deliver(output):
                    self._generations.pop(output.id, None)

        if isinstance(report, Failed):
            self.exit_reason = report.reason
        else:
            self.exit_reason = "the engine was shut down" if self._closing else await self._child.end()
        for id, generation in self._generations.items():  # first, as a hung process is slow to end
            generation._deliver(Output(id, finish="error", error=self.exit_reason))
        self._generations.clear()
        await self._child.end()
        return self.exit_reason


async def _handshake(
    child: EngineProcess,
    options: EngineOptions | Awaitable[EngineOptions],
    pieces: Awaitable[TokenBytes] | None,
) -> Report | None:
    """Send the first two messages, and return the reply. A crash or a hang is seen during a download."""

    async def send() -> None:
        child.send(options if isinstance(options, EngineOptions) else await options)
        child.send(None if pieces is None else await pieces)

    sending, answer = asyncio.create_task(send()), asyncio.create_task(child.receive())
    try:
        await asyncio.wait([sending, answer], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
        return await answer
    finally:
        sending.cancel()
        answer.cancel()
