"""Garbage collection in the front process: too seldom to stall streams, but enough to bound memory.

A request that is cancelled or refused leaves reference cycles. After a wait in the queue they are in an old
generation, which `tune_collector` has Python look at very seldom. Python all but never gives back the arenas
that they fill meanwhile, so the process would stay as large as its worst moment.
"""

from __future__ import annotations

import asyncio
import ctypes
import gc
import sys
from typing import NoReturn

from .admission import Admission

IDLE_SECONDS = 0.25
BUSY_REQUESTS = 4096


def tune_collector() -> None:
    """For a process that has finished loading, and will now hold thousands of requests' objects.

    Otherwise Python would walk all of them, and every module, again and again, and hold up each stream.
    And the loop would wait 5 ms for a busy thread to give up the GIL, at each of its events.
    """
    gc.freeze()
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.001)


async def collect_garbage(queue: Admission) -> NoReturn:
    """Collect once whenever the server goes idle, and every so many requests."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc keeps freed pages until it is asked
    seen = collected = 0
    while True:
        await asyncio.sleep(IDLE_SECONDS)
        idle = not queue.tickets and seen == queue.departures
        seen = queue.departures
        if seen - collected >= (1 if idle else BUSY_REQUESTS):
            collected = seen
            gc.collect()
            if idle and trim:
                trim(0)
