"""What the gateway sends a replica, and what comes back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...server.api.responses.store import home_of_store
from .prefix_hashes import Prefixes

Headers = list[tuple[str, str]]

# These describe one connection, or are written anew by each hop's server.
HOP_BY_HOP_HEADERS = frozenset(
    ("connection", "content-length", "date", "expect", "keep-alive", "server", "te", "trailer")
) | {"transfer-encoding", "upgrade"}


@dataclass(slots=True)
class ProxiedRequest:
    """An HTTP request. The replica yields `Accepted`, the `ResponseHead`, and then chunks of the body.

    The router runs in the gateway's process, and shares the last three fields with it.
    """

    method: str
    target: str  # the path and the query, as the client spelt them
    headers: Headers
    body: bytearray
    prefixes: Prefixes = field(default_factory=Prefixes)
    home: str | None = None  # of a stored response that it needs
    replica: str | None = None  # where the router has sent it
    refused_by: set[str] = field(default_factory=set)
    is_open: bool = True

    def candidates(self, replicas: list[str]) -> list[str]:
        """The one that has its stored response. If that is gone, any can say so."""
        return [name for name in replicas if self.home and home_of_store(name) == self.home] or replicas


@dataclass(frozen=True, slots=True)
class Accepted:
    """Shows that the replica is alive. A reply that is not streamed has no head until it is complete."""


@dataclass(frozen=True, slots=True)
class ResponseHead:
    status: int
    headers: Headers


def end_to_end_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.lower(), value) for name, value in headers if name.lower() not in HOP_BY_HOP_HEADERS]
