"""Keeps the front's memory from creeping up.

A request that is cancelled or refused leaves reference cycles. After a wait in the queue they are in an old
generation, which `tune_collector` has Python look at very seldom. Python all but never gives back the arenas
that they fill meanwhile, so the process would stay as large as its worst moment.
"""

from __future__ import annotations

import asyncio
import ctypes
import gc
from typing import NoReturn

from .admission import Admission

QUIET_SECONDS = 0.25
BUSY_REQUESTS = 4096


async def keep_tidy(queue: Admission) -> NoReturn:
    """Collect once in each quiet spell, and every so many requests."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc keeps freed pages until it is asked
    seen = tidied = 0
    while True:
        await asyncio.sleep(QUIET_SECONDS)
        quiet = not queue.places and seen == queue.departures
        seen = queue.departures
        if seen - tidied >= (1 if quiet else BUSY_REQUESTS):
            tidied = seen
            gc.collect()
            if quiet and trim:
                trim(0)
