"""The front process's handle on the engine: starts its process, sends it requests, deals out its outputs."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Self

import msgspec

from ... import NybbleError
from ...gpu.sampling import Sampling
from ..limits import MAX_UNREAD_STEPS
from .child import Child
from .messages import Cancel, EngineOptions, Failed, Generate, News, Output, Pieces, Ready, Stats, View
from .wire import Report


class Generation:
    """The outputs of one request, for one reader. The last has a `finish`, unless it is cancelled first."""

    def __init__(self, on_cancel: Callable[[], None]) -> None:
        self._on_cancel = on_cancel
        self._unread: list[Output] = []
        self._waiter: asyncio.Future[None] | None = None
        self._open = True  # more may arrive

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        """Everything that has arrived since the last call, as one output, so a slow reader catches up."""
        while not self._unread:
            if not self._open:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        unread, self._unread = self._unread, []
        if len(unread) == 1:
            return unread[0]
        return msgspec.structs.replace(
            unread[-1],
            tokens=tuple(token for output in unread for token in output.tokens),
            prompt_tokens=tuple(token for output in unread for token in output.prompt_tokens),
            cached_tokens=unread[0].cached_tokens,
            queue_seconds=unread[0].queue_seconds,
        )

    def cancel(self) -> None:
        """Stop the work and end the iteration. It never waits, and is harmless on an ended request."""
        if self._open:
            self._on_cancel()
        self._open = False
        self._unread.clear()
        self._wake()

    def _deliver(self, output: Output) -> None:
        if len(self._unread) >= MAX_UNREAD_STEPS and output.finish is None:
            self._on_cancel()
            error = f"the client reads too slowly: it is {MAX_UNREAD_STEPS} steps behind the engine"
            output = Output(output.id, finish="error", error=error)
        self._unread.append(output)
        self._open = output.finish is None
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Engine:
    """A running engine process. Make one with `await Engine.start(options)`."""

    def __init__(self, child: Child, ready: Ready) -> None:
        self.ready = ready
        self.stats = Stats()
        self._child = child
        self._ids = itertools.count()
        self._generations: dict[int, Generation] = {}  # those that are owed an output
        self._closing = False
        self.ending: str | None = None  # why the engine has stopped, once it has
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(
        cls, options: EngineOptions | Awaitable[EngineOptions], pieces: Awaitable[Pieces] | None = None
    ) -> Self:
        """Return once the model is loaded and checked. A failed or cancelled start leaves no process.

        The engine starts while the arguments are awaited. Without `pieces`, any grammar is an error.
        """
        child = await Child.spawn()
        try:
            report = await _introduce(child, options, pieces)
        except BaseException:
            child.kill()
            await child.end()
            raise
        if isinstance(report, Ready):
            return cls(child, report)
        ending = await child.end()
        raise NybbleError(report.reason if isinstance(report, Failed) else ending)

    def generate(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
        stop_ids: Iterable[int] = (),
        score_prompt: bool = False,
        grammar: str | None = None,
        logit_bias: Mapping[int, float] | None = None,
        min_tokens: int = 0,
        views: Sequence[View] = (),
    ) -> Generation:
        """Queue a request now. It runs whether it is read or not, up to MAX_UNREAD_STEPS ahead."""
        id = next(self._ids)
        generation = Generation(lambda: self._cancel(id))
        if self.ending is not None:
            generation._deliver(Output(id, finish="error", error=self.ending))
        else:
            request = Generate(
                id=id,
                prompt=list(prompt),
                max_tokens=max_tokens,
                sampling=sampling,
                stop_ids=frozenset(stop_ids),
                score_prompt=score_prompt,
                grammar=grammar,
                logit_bias=dict(logit_bias or {}),
                min_tokens=min_tokens,
                views=tuple(views),
            )
            self._child.send(request)
            self._generations[id] = generation
        return generation

    @property
    def trouble(self) -> str | None:
        """Why it cannot be relied on at this moment. An engine that is only busy has no trouble."""
        return self.ending or self._child.doubt

    async def stopped(self) -> str:
        """Wait until the process has ended, and say why it did."""
        return await asyncio.shield(self._listener)

    async def close(self) -> None:
        """End the process. Requests that are still open end with an error."""
        self._closing = True
        self._child.hang_up()
        await self.stopped()

    def _cancel(self, id: int) -> None:
        del self._generations[id]
        self._child.send(Cancel(id))

    async def _listen(self) -> str:
        while isinstance(report := await self._child.receive(), News):
            self.stats = report.stats
            for output in report.outputs:
                if generation := self._generations.get(output.id):  # else its cancellation is on the way
                    generation._deliver(output)
                    if output.finish:
                        del self._generations[output.id]

        if isinstance(report, Failed):
            self.ending = report.reason
        else:
            self.ending = "the engine was shut down" if self._closing else await self._child.end()
        for id, generation in self._generations.items():  # first, as a hung process is slow to end
            generation._deliver(Output(id, finish="error", error=self.ending))
        self._generations.clear()
        await self._child.end()
        return self.ending


async def _introduce(
    child: Child, options: EngineOptions | Awaitable[EngineOptions], pieces: Awaitable[Pieces] | None
) -> Report | None:
    """Send the first two messages, and return the answer. A death or a hang does not wait for a download."""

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
