"""A semaphore that one caller cannot monopolize."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .round_robin import RoundRobin


class FairSemaphore:
    """A permit that is released goes round-robin to the callers who wait."""

    def __init__(self, permits: int) -> None:
        self._free = permits
        self._waiting = RoundRobin[asyncio.Future[None]]()

    @asynccontextmanager
    async def acquire(self, caller: bytes) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(caller)
        try:
            yield
        finally:
            self._release()

    async def _wait(self, caller: bytes) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.push(caller, turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._waiting.discard(caller, turn)
            else:  # the permit came just before the cancellation
                self._release()
            raise

    def _release(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.pop()).cancelled():
                turn.set_result(None)
                return
        self._free += 1
