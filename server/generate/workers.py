"""Where a request's CPU work runs: paced on the event loop if it is small, or else on a thread."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from ..fair_semaphore import FairSemaphore
from ..limits import LARGE_TEXT_BYTES, TOKENIZER_THREADS
from ..pacer import Pacer
from ..text.templates.budget import RenderTimeout, render_timeout
from .errors import RequestError

_Result = TypeVar("_Result")

# A body up to this size is tokenized in less time than it takes to hand it to a thread and get it back.
INLINE_BYTES = 8 << 10
INLINE_SECONDS = 0.02  # a chat template that takes longer even so is started again, on a thread
INLINE_PARSE_BYTES = 64 << 10


class Workers:
    """Each stage of each caller has a queue of its own, and the queues are served round-robin.

    In one queue, all of a burst would be parsed before any was tokenized, and a parsed body takes the most
    memory.
    """

    def __init__(self) -> None:
        self.pacer = Pacer()
        self._parser = _FairExecutor(1, "parser")
        self._tokenizers = _FairExecutor(TOKENIZER_THREADS, "tokenizer")
        self._large_tokenizer = _FairExecutor(1, "large")

    async def parse(self, task: Callable[[], _Result], size: int, queue: bytes) -> _Result:
        if size > INLINE_PARSE_BYTES:
            return await self._parser.run(queue, task)
        await self.pacer.spend(queue, 20 + size // 32)
        return _run(task)

    async def tokenize(
        self, task: Callable[[], _Result], size: int, text_bytes: int, caller: bytes
    ) -> _Result:
        """The task may be run twice."""
        if size <= INLINE_BYTES:
            await self.pacer.spend(caller + b"tokenize", 200 + size // 4)
            with suppress(RenderTimeout), render_timeout(INLINE_SECONDS):
                return _run(task)
        executor = self._large_tokenizer if text_bytes > LARGE_TEXT_BYTES else self._tokenizers
        return await executor.run(caller, task)


class _FairExecutor:
    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._semaphore = FairSemaphore(threads)

    async def run(self, queue: bytes, task: Callable[[], _Result]) -> _Result:
        async with self._semaphore.acquire(queue):
            return await asyncio.get_running_loop().run_in_executor(self._threads, _run, task)


def _run(task: Callable[[], _Result]) -> _Result:
    try:
        return task()
    except RecursionError:  # the JSON decoder allowed it, with less on the stack
        raise RequestError("The body is nested too deeply.") from None
    except Exception as error:
        # Or a refused prompt's ids would live on in the traceback, and be freed on the loop with the others'.
        traceback.clear_frames(error.__traceback__)
        raise
