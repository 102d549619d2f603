"""The bounded queue: which requests are let in, and how much memory each may go on to take."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Self

from ..generate.context import Ticket
from ..generate.errors import RequestError, overloaded
from ..limits import DEFAULT_QUEUE, MAX_REPLY_BYTES, QUEUE_BODIES, QUEUE_BYTES, REPLIES_BYTES


class Budget:
    """How much of one thing the open requests hold. No single client can take it all from the others.

    Large requests leave an eighth of the limit to small ones. And a caller that holds at most a sixteenth
    may pass the limit by an eighth, so that it gets in when another has filled the queue.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held = Counter[bytes]()

    def resize(self, caller: bytes, before: int, after: int, limit: int) -> bool:
        """Change what one request holds. False, with no change, if there is no room."""
        total, held = self.total + after - before, self._held[caller] + after - before
        if after > before:
            if held <= limit // 16:
                limit += limit // 8
            elif after > max(limit // 256, 32) and total > after:
                limit -= limit // 8
            if total > limit:
                return False
        self.total, self._held[caller] = total, held
        if not held:
            del self._held[caller]
        return True


class Admission:
    """Counts what the open requests hold, from the first byte of a body to the last of its reply."""

    def __init__(self, max_sequences: int = DEFAULT_QUEUE) -> None:
        self.max_sequences = max_sequences
        self.sequences, self.bytes, self.reply_bytes = Budget(), Budget(), Budget()
        self.tickets: set[QueueTicket] = set()
        self.departures = 0  # requests that have left so far
        self.draining = False
        self._drained = asyncio.Event()

    def check_open(self) -> None:
        if self.draining:
            raise RequestError("The server is stopping.", status=503)

    def enter(self, max_body_bytes: int, caller: bytes = b"") -> QueueTicket:
        self.check_open()
        ticket = QueueTicket(self, max(QUEUE_BYTES, QUEUE_BODIES * max_body_bytes), caller)
        self.tickets.add(ticket)
        return ticket

    def leave(self, ticket: QueueTicket) -> None:
        self.tickets.remove(ticket)
        self.departures += 1
        self.sequences.resize(ticket.caller, ticket.sequences, 0, 0)
        self.bytes.resize(ticket.caller, ticket.bytes, 0, 0)
        self.reply_bytes.resize(ticket.caller, ticket.reply_bytes, 0, 0)
        if self.draining and not self.tickets:
            self._drained.set()

    async def drain(self) -> None:
        """Let no more in, and wait for the last to leave."""
        self.draining = True
        if self.tickets:
            await self._drained.wait()


class QueueTicket(Ticket):
    """One request's share of the queue. It grows with the request and its reply, until it is refused."""

    def __init__(self, queue: Admission, max_queue_bytes: int, caller: bytes) -> None:
        self.caller = caller
        self.sequences = self.bytes = self.reply_bytes = 0
        self._queue = queue
        self._max_queue_bytes = max_queue_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._queue.leave(self)

    def hold_bytes(self, total: int) -> None:
        """It counts as the limit at most, or no retry would help."""
        total = min(total, self._max_queue_bytes)
        if not self._queue.bytes.resize(self.caller, self.bytes, total, self._max_queue_bytes):
            raise _full(f"{self._max_queue_bytes} bytes of requests")
        self.bytes = total

    def hold_sequences(self, prompts: int, n: int) -> None:
        queue, total = self._queue, prompts * n
        if total > queue.max_sequences:  # no retry would help
            raise RequestError(
                f"The request has {total} choices, and the server holds at most "
                f"{queue.max_sequences} (--max-queue). Split it.",
                param="n" if n > 1 else "prompt",
            )
        if not queue.sequences.resize(self.caller, self.sequences, total, queue.max_sequences):
            raise _full(f"{queue.max_sequences} sequences (--max-queue)")
        self.sequences = total

    def hold_reply(self, more: int) -> None:
        if (total := self.reply_bytes + more) > MAX_REPLY_BYTES:
            raise reply_too_large("has passed")
        if not self._queue.reply_bytes.resize(self.caller, self.reply_bytes, total, REPLIES_BYTES):
            raise _full(f"{REPLIES_BYTES} bytes of replies that are not yet sent")
        self.reply_bytes = total


def reply_too_large(verb: str, param: str | None = None) -> RequestError:
    return RequestError(
        f"The reply {verb} the limit of {MAX_REPLY_BYTES >> 20} MiB that the server holds for one request. "
        "Stream it and read it as it comes, or ask for fewer choices, tokens or log-probabilities.",
        param=param,
        code="reply_too_large",
    )


def _full(limit: str) -> RequestError:
    return overloaded(f"The queue is full: it holds at most {limit}.")
