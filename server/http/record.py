"""Whose a request is, what it holds, and its one line in the log, which has nothing that a client wrote."""

from __future__ import annotations

import logging
import secrets
import time

from ..api.openai.errors import ApiError, ErrorBody
from .admission import QueueTicket

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx writes it


class Record:
    def __init__(self, route: str, caller: bytes = b"") -> None:
        self.caller = caller  # a digest of its API key, which is never logged
        self.place: QueueTicket | None = None  # in the queue; a pipeline has none
        self.id = secrets.token_hex(12)
        self.arrived = time.monotonic()
        self.status = CLIENT_LEFT
        self.notes: dict[str, object] = {}
        self._route = route

    def failed(self, error: ApiError) -> ErrorBody:
        """The message may quote the request, so only the field and the code are kept."""
        self.status = error.status
        self.notes |= {"param": error.body.error.param, "code": error.body.error.code}
        return error.body

    def write(self) -> None:
        notes = "".join(f" {name}={value}" for name, value in self.notes.items() if value is not None)
        seconds = time.monotonic() - self.arrived
        log.info("%s %d id=%s%s seconds=%.3f", self._route, self.status, self.id, notes, seconds)
