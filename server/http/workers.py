"""Threads for work that would hold the event loop too long."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..turns import Turns

_Result = TypeVar("_Result")


class Workers:
    """Callers take turns at them."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._turns = Turns(threads)

    async def run(self, caller: bytes, task: Callable[[], _Result]) -> _Result:
        async with self._turns.take(caller):
            return await asyncio.get_running_loop().run_in_executor(self._threads, _run, task)


def _run(task: Callable[[], _Result]) -> _Result:
    try:
        return task()
    except Exception as fault:
        # Or a refused prompt's ids would live on in the traceback, and be freed on the loop with the others'.
        traceback.clear_frames(fault.__traceback__)
        raise
