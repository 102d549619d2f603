"""What the gateway sends a replica, and what comes back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from .prefix_hashes import Prefixes

Headers = list[tuple[str, str]]

# They describe one connection, or each hop's server writes its own.
OWN_HEADERS = frozenset(
    ("connection", "content-length", "date", "expect", "keep-alive", "server", "te", "trailer")
) | {"transfer-encoding", "upgrade"}


@dataclass(slots=True)
class ProxiedRequest:
    """An HTTP request. The replica yields `Taken`, then the `Head`, and then the body's bytes as they come.

    The router runs in the gateway's process, and shares the last three fields with it.
    """

    method: str
    target: str  # the path and the query, as the client spelt them
    headers: Headers
    body: bytearray
    prefixes: Prefixes = field(default_factory=Prefixes)
    replica: str | None = None  # where the router has sent it
    refused_by: set[str] = field(default_factory=set)
    is_open: bool = True


@dataclass(frozen=True, slots=True)
class Taken:
    """A plain reply has no head until it is whole, and the wait for a replica must end sooner."""


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: Headers


def passed_on(headers: Iterable[tuple[str, str]]) -> Headers:
    return [(name.lower(), value) for name, value in headers if name.lower() not in OWN_HEADERS]
