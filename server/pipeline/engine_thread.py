"""An `AsyncLLM` on a thread of its own, for callers that have no event loop or a busy one."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from ... import NybbleError
from ..generate.llm import AsyncLLM
from ..launch import LaunchOptions, fetch, launch

_Item = TypeVar("_Item")
# What runs on the thread's loop. It is given the model, and a function that takes each item for the reader.
Work = Callable[[AsyncLLM, Callable[[_Item], None]], Coroutine[None, None, None]]

CLOSED = "the pipeline is closed"


class EngineThread:
    """Any thread may use it. Work runs ahead of its reader, and is cancelled when the reader leaves."""

    def __init__(self, options: LaunchOptions) -> None:
        fetched = fetch(options)  # on the caller's thread, where Ctrl-C can stop a download
        self._lock = threading.Lock()  # so that no work is handed to a loop that has been told to stop
        self._closed = False
        self._loop = asyncio.SelectorEventLoop()  # whatever policy the caller has set
        started: Future[AsyncLLM] = Future()
        self._serving = self._loop.create_task(_serve(launch(options, fetched), started))
        self._thread = threading.Thread(target=self._run, name="nybble", daemon=True)
        self._thread.start()
        try:
            self.llm = started.result()
        except BaseException:
            self.close()
            raise

    def stream(self, work: Work[_Item]) -> Generator[_Item]:
        arrivals: queue.SimpleQueue[_Item | Future[None]] = queue.SimpleQueue()
        running = self._submit(work, arrivals.put)
        try:
            while not isinstance(item := arrivals.get(), Future):
                yield item
            _raise_if_failed(running)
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
            _raise_if_failed(running)
        finally:
            running.cancel()

    def close(self) -> None:
        """Return once the engine's process has ended."""
        with self._lock:
            if not self._closed:
                self._closed = True
                with suppress(RuntimeError):  # a start that failed has closed the loop
                    self._loop.call_soon_threadsafe(self._serving.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector can call from there
            self._thread.join()

    def _submit(self, work: Work[_Item], put: Callable[[_Item | Future[None]], None]) -> Future[None]:
        """`put` is given each item, and last the future itself."""
        with self._lock:
            if self._closed:
                raise NybbleError(CLOSED)
            running = asyncio.run_coroutine_threadsafe(work(self.llm, put), self._loop)
        running.add_done_callback(put)
        return running

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which cancels what is left
            runner.run(asyncio.wait([self._serving]))


async def _serve(launching: Coroutine[None, None, AsyncLLM], started: Future[AsyncLLM]) -> None:
    try:
        llm = await launching
    except Exception as error:
        started.set_exception(error)
        return
    try:
        started.set_result(llm)
        await asyncio.Future()  # until it is cancelled
    finally:
        await llm.close()


def _raise_if_failed(ended: Future[None]) -> None:
    if ended.cancelled():
        raise NybbleError(CLOSED)
    ended.result()
