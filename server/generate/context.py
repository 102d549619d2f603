"""What goes with a request besides its content: who sent it, and its share of the server."""

from __future__ import annotations

import secrets
import time


class Ticket:
    """Is told what a request holds, and raises if there is no room. The base class has no limit."""

    bytes = 0

    def hold_bytes(self, total: int) -> None:
        """For the request itself. `total` replaces what it held before."""

    def hold_sequences(self, prompts: int, n: int) -> None:
        """This too replaces what it held before."""

    def hold_reply(self, more: int) -> None:
        """For output that is not yet sent. `more` is negative when some has gone."""


class RequestContext:
    def __init__(self, caller: bytes = b"") -> None:
        self.caller = caller  # a digest of its API key, which is never logged
        self.id = secrets.token_hex(12)
        self.arrived = time.monotonic()
        self.body_bytes = 0  # the estimate of how much work it is to parse and to tokenize
        self.ticket = Ticket()
        self.log_fields: dict[str, object] = {}
