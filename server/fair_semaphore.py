"""A semaphore that one caller cannot monopolize."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .round_robin import RoundRobin

_Waiter = tuple[asyncio.Future[None], int]


class FairSemaphore:
    """Permits go round-robin to the callers who wait, and to each one's tasks in order."""

    def __init__(self, permits: int) -> None:
        self.free = self._total = permits
        self._waiting = RoundRobin[_Waiter]()
        self._next: _Waiter | None = None  # it keeps its turn, so small requests cannot starve a large one

    @asynccontextmanager
    async def acquire(self, caller: bytes, permits: int = 1) -> AsyncIterator[None]:
        """One that wants more than there are waits until it can have them all."""
        turn, permits = waiter = asyncio.get_running_loop().create_future(), min(permits, self._total)
        self._waiting.push(caller, waiter)
        self._grant()
        try:
            await turn
            yield
        finally:
            self._waiting.discard(caller, waiter)
            self.free += 0 if turn.cancelled() else permits  # they may have come just before a cancellation
            self._grant()

    def _grant(self) -> None:
        while self._next or (self.free and self._waiting):
            turn, permits = self._next = self._next or self._waiting.pop()
            if not turn.cancelled():
                if permits > self.free:
                    return
                self.free -= permits
                turn.set_result(None)
            self._next = None
