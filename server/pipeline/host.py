"""An engine and its service on a thread of their own, for callers that have no event loop or a busy one."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from ... import NybbleError
from ..api.openai.errors import ApiError
from ..engine.ipc.client import Engine
from ..engine.ipc.messages import EngineOptions, Pieces
from ..generate.model import Model
from ..generate.service import Service

_Item = TypeVar("_Item")
# What runs on the host's loop. It is given the service, and a function that takes each item for the reader.
Work = Callable[[Service, Callable[[_Item], None]], Coroutine[None, None, None]]

CLOSED = "the pipeline is closed"


class Host:
    """Any thread may use it. Work runs ahead of its reader, and is cancelled when the reader leaves."""

    def __init__(self, name: str, options: EngineOptions, load: Callable[[], Model]) -> None:
        self._lock = threading.Lock()  # so that no work is handed to a loop that has been told to stop
        self._closed = False
        self._loop = asyncio.SelectorEventLoop()  # whatever policy the caller has set
        started: Future[Service] = Future()
        self._life = self._loop.create_task(_live(name, options, load, started))
        self._thread = threading.Thread(target=self._run, name="nybble", daemon=True)
        self._thread.start()
        try:
            self.service = started.result()
        except BaseException:
            self.close()
            raise

    def stream(self, work: Work[_Item]) -> Generator[_Item]:
        arrivals: queue.SimpleQueue[_Item | Future[None]] = queue.SimpleQueue()
        running = self._submit(work, arrivals.put)
        try:
            while not isinstance(item := arrivals.get(), Future):
                yield item
            _raise_any_fault(running)
        finally:
            running.cancel()

    async def astream(self, work: Work[_Item]) -> AsyncGenerator[_Item]:
        arrivals: asyncio.Queue[_Item | Future[None]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def put(item: _Item | Future[None]) -> None:
            with suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(arrivals.put_nowait, item)

        running = self._submit(work, put)
        try:
            while not isinstance(item := await arrivals.get(), Future):
                yield item
            _raise_any_fault(running)
        finally:
            running.cancel()

    def close(self) -> None:
        """Return once the engine's process has ended."""
        with self._lock:
            if not self._closed:
                self._closed = True
                with suppress(RuntimeError):  # a start that failed has closed the loop
                    self._loop.call_soon_threadsafe(self._life.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector can call from there
            self._thread.join()

    def _submit(self, work: Work[_Item], put: Callable[[_Item | Future[None]], None]) -> Future[None]:
        """`put` is given each item, and last the future itself."""
        with self._lock:
            if self._closed:
                raise NybbleError(CLOSED)
            running = asyncio.run_coroutine_threadsafe(work(self.service, put), self._loop)
        running.add_done_callback(put)
        return running

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which cancels what is left
            runner.run(asyncio.wait([self._life]))


async def _live(
    name: str, options: EngineOptions, load: Callable[[], Model], started: Future[Service]
) -> None:
    try:
        service = await _start(name, options, load)
    except Exception as fault:
        started.set_exception(fault)
        return
    try:
        started.set_result(service)
        await asyncio.Future()  # until it is cancelled
    finally:
        await service.engine.close()
        service.close()


async def _start(name: str, options: EngineOptions, load: Callable[[], Model]) -> Service:
    """The tokenizer loads while the engine's process starts."""
    models = []

    async def pieces() -> Pieces:
        models.append(await asyncio.to_thread(load))
        vocabulary = models[0].tokenizer.vocabulary
        return Pieces(vocabulary.pieces, vocabulary.special_ids, vocabulary.known_tokens)

    engine = await Engine.start(options, asyncio.create_task(pieces()))
    return Service([name], models[0], engine)


def _raise_any_fault(ended: Future[None]) -> None:
    if ended.cancelled():
        raise NybbleError(CLOSED)
    try:
        ended.result()
    except ApiError as error:
        raise NybbleError(str(error)) from None
