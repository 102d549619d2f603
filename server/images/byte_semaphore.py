"""A number of bytes that tasks borrow from. Callers take turns, and each one's tasks keep their order."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..turns import Turns


class ByteSemaphore:
    def __init__(self, total: int) -> None:
        self.free = self._total = total
        self._queue = Turns(1)  # held by the first that waits, so small loans cannot starve a large one
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def lend(self, caller: bytes, amount: int) -> AsyncIterator[None]:
        """One that wants more than there is waits until it can have it all."""
        amount = min(amount, self._total)
        async with self._queue.take(caller):
            while amount > self.free:
                self._returned.clear()
                await self._returned.wait()
            self.free -= amount
        try:
            yield
        finally:
            self.free += amount
            self._returned.set()
