"""The bounded queue: which requests are let in, decided before any work is spent on them."""

from __future__ import annotations

import asyncio
from typing import Any, Self

from ..limits import DEFAULT_QUEUE, MAX_CHOICES, MAX_SAMPLES, QUEUE_BODIES, QUEUE_BYTES
from .errors import ApiError


class Admission:
    """Counts what the open requests hold, from the first byte of a body to the last of its reply."""

    def __init__(self, max_sequences: int = DEFAULT_QUEUE) -> None:
        self.max_sequences = max_sequences
        self.sequences = 0
        self.bytes = 0
        self.places: set[Place] = set()
        self.departures = 0  # places given up so far, for tidy.py
        self.draining = False
        self._drained = asyncio.Event()

    def check_open(self) -> None:
        if self.draining:
            raise ApiError("The server is stopping.", status=503)

    def enter(self, max_body_bytes: int) -> Place:
        self.check_open()
        place = Place(self, max(QUEUE_BYTES, QUEUE_BODIES * max_body_bytes))
        self.places.add(place)
        return place

    def leave(self, place: Place) -> None:
        self.places.remove(place)
        self.departures += 1
        self.sequences -= place.sequences
        self.bytes -= place.bytes
        if self.draining and not self.places:
            self._drained.set()

    async def drain(self) -> None:
        """Let no more in, and wait for the last to leave."""
        self.draining = True
        if self.places:
            await self._drained.wait()


class Place:
    """One request's share of the queue. It grows as the request is read, and may be refused at any point."""

    def __init__(self, queue: Admission, max_queue_bytes: int) -> None:
        self.sequences = 0
        self.bytes = 0
        self._queue = queue
        self._max_queue_bytes = max_queue_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *fault: object) -> None:
        self._queue.leave(self)

    def hold_bytes(self, total: int) -> None:
        """`total` replaces what it held before."""
        if self._queue.bytes + total - self.bytes > self._max_queue_bytes:
            raise _full(f"{self._max_queue_bytes} bytes of requests")
        self._queue.bytes += total - self.bytes
        self.bytes = total

    def hold_sequences(self, body: dict[str, Any]) -> None:
        """Call it once the body's bytes are held. Each sample is sent its own copy of the prompt."""
        queue, (prompts, samples) = self._queue, _asked(body)
        if prompts * samples > queue.max_sequences:  # no retry would help
            raise ApiError(
                f"The request has {prompts * samples} choices, and the server holds at most "
                f"{queue.max_sequences} (--max-queue). Split it.",
                param="n" if samples > 1 else "prompt",
            )
        if queue.sequences + prompts * samples > queue.max_sequences:
            raise _full(f"{queue.max_sequences} sequences (--max-queue)")
        # Never over half of the limit, or the largest requests could not get into an empty queue.
        self.hold_bytes(min(self.bytes * samples, self._max_queue_bytes // 2))
        self.sequences = prompts * samples
        queue.sequences += self.sequences


def _asked(body: dict[str, Any]) -> tuple[int, int]:
    """Prompts and samples, from a body not yet checked. One that the check will refuse counts as one."""
    prompt, samples = body.get("prompt"), body.get("n")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    samples = int(samples) if isinstance(samples, int | float) and 1 <= samples <= MAX_SAMPLES else 1
    return (prompts, samples) if prompts * samples <= MAX_CHOICES else (1, 1)


def _full(limit: str) -> ApiError:
    return ApiError(f"The queue is full: it holds at most {limit}. Try again.", status=429, code="queue_full")
