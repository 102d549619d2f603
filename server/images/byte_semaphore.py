"""A semaphore that counts bytes. Callers are served round-robin, and each one's tasks in order."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..fair_semaphore import FairSemaphore


class ByteSemaphore:
    def __init__(self, total: int) -> None:
        self.free = self._total = total
        self._queue = FairSemaphore(
            1
        )  # held by the first that waits, so small requests cannot starve a large one
        self._released = asyncio.Event()

    @asynccontextmanager
    async def acquire(self, caller: bytes, amount: int) -> AsyncIterator[None]:
        """One that wants more than there is waits until it can have it all."""
        amount = min(amount, self._total)
        async with self._queue.acquire(caller):
            while amount > self.free:
                self._released.clear()
                await self._released.wait()
            self.free -= amount
        try:
            yield
        finally:
            self.free += amount
            self._released.set()
