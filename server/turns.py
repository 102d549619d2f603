"""A semaphore that one caller cannot monopolize."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .round_robin import RoundRobin


class Turns:
    """A place that comes free goes round-robin to the callers who wait."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting = RoundRobin[asyncio.Future[None]]()

    @asynccontextmanager
    async def take(self, caller: bytes) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(caller)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, caller: bytes) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.push(caller, turn)
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._waiting.discard(caller, turn)
            else:  # the place came just before the cancellation
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.pop()).cancelled():
                turn.set_result(None)
                return
        self._free += 1
