"""The front process's handle on the engine: starts its process, sends it requests, deals out its outputs."""

from __future__ import annotations

import asyncio
import itertools
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

import msgspec

from ... import NybbleError
from ...gpu.sampling import Sampling
from .messages import Cancel, EngineOptions, Failed, Generate, News, Output, Pieces, Ready, Stats, View
from .wire import LENGTH, Command, Report, frame

_EXIT_SECONDS = 5  # for the process to end once its socket has closed; then it is killed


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
            child.send(options if isinstance(options, EngineOptions) else await options)
            child.send(None if pieces is None else await pieces)
            report = await child.receive()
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
        """Queue a request now. It runs to its end, read or not, unless it is cancelled."""
        id = next(self._ids)
        generation = Generation(lambda: self._cancel(id))
        if self._listener.done():
            generation._deliver(Output(id, finish="error", error=self._listener.result()))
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
    def ending(self) -> bool:
        return self._listener.done()

    @property
    def trouble(self) -> str | None:
        return self._listener.result() if self._listener.done() else None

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

        reason = await self._child.end()
        if isinstance(report, Failed):
            reason = report.reason
        elif self._closing:
            reason = "the engine was shut down"
        for id, generation in self._generations.items():
            generation._deliver(Output(id, finish="error", error=reason))
        self._generations.clear()
        return reason


class Child:
    """The engine's process, and the socket to it."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)

    @classmethod
    async def spawn(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                process = await asyncio.create_subprocess_exec(
                    # -P keeps the working directory, and any models.py in it, off the module path.
                    *(sys.executable, "-P", "-m", f"{__package__}.process", str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # the terminal's Ctrl-C is for the front alone
                )
            except BaseException:
                writer.close()
                raise
        return cls(process, reader, writer)

    def send(self, message: EngineOptions | Pieces | Command | None) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Report | None:
        """The next report, or None once the socket has closed."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def hang_up(self) -> None:
        """Close the socket, which is the process's signal to exit."""
        self._writer.transport.abort()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def end(self) -> str:
        """Make the process end, and describe how it did."""
        self.hang_up()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        if self._process.returncode is None:
            self.kill()
        status = await self._process.wait()
        if status >= 0:
            return f"the engine process exited with status {status}"
        hint = "; the machine may have run out of memory" if -status == signal.SIGKILL else ""
        return f"the engine process was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
