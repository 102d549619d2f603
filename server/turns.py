"""A semaphore that one caller cannot monopolize."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    """A place that comes free goes round-robin to the callers who wait, and each one's waiters keep order."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: OrderedDict[bytes, OrderedDict[asyncio.Future[None], None]] = OrderedDict()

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
        self._waiting.setdefault(caller, OrderedDict())[turn] = None
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the place came just before the cancellation
                self._pass_on()
            elif turn in self._waiting.get(caller, ()):
                self._remove(caller, turn)
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            caller, turns = next(iter(self._waiting.items()))
            turn = next(iter(turns))
            self._waiting.move_to_end(caller)
            self._remove(caller, turn)
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1

    def _remove(self, caller: bytes, turn: asyncio.Future[None]) -> None:
        del self._waiting[caller][turn]
        if not self._waiting[caller]:
            del self._waiting[caller]
