"""Spreads work over the passes of the event loop, so that sockets are served in between."""

from __future__ import annotations

import asyncio

from .round_robin import RoundRobin

PASS_MICROSECONDS = 8000


class Pacer:
    """Each pass has a budget, and callers share it round-robin. Costs are estimates, so no clock is read.

    asyncio runs all that is ready before it looks at its sockets again. Without a budget, a thousand tasks
    that each yielded after a millisecond would still hold it for a second.
    """

    def __init__(self) -> None:
        self._left = PASS_MICROSECONDS  # a debt is carried into the next passes
        self._waiting = RoundRobin[tuple[asyncio.Future[None], int]]()
        self._renewal: asyncio.Handle | None = None

    async def spend(self, caller: bytes, microseconds: int) -> None:
        """Return in a pass that has budget left."""
        loop = asyncio.get_running_loop()
        self._renewal = self._renewal or loop.call_soon(self._renew)
        if self._left > 0:
            self._left -= microseconds
        else:
            self._waiting.push(caller, (turn := loop.create_future(), microseconds))
            await turn

    def _renew(self) -> None:
        self._left = min(self._left + PASS_MICROSECONDS, PASS_MICROSECONDS)
        while self._left > 0 and self._waiting:
            turn, microseconds = self._waiting.pop()
            if not turn.cancelled():
                self._left -= microseconds
                turn.set_result(None)
        spent = self._left < PASS_MICROSECONDS
        self._renewal = asyncio.get_running_loop().call_soon(self._renew) if spent else None
