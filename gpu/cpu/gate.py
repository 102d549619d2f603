"""A listener that accepts only the peers that were given its key, and reads nothing else from any other."""

from __future__ import annotations

import hmac
import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass, field

LOOPBACK = "127.0.0.1"
KEY_BYTES = 32
HANDSHAKE_SECONDS = 5
DIAL_SECONDS = 20


@dataclass(frozen=True, slots=True)
class Pass:
    host: str
    port: int
    key: bytes = field(repr=False)

    def dial(self, number: int) -> socket.socket:
        """`number`, under 256, tells the gate which caller this is."""
        connection = socket.create_connection((self.host, self.port), DIAL_SECONDS)
        connection.sendall(self.key + bytes([number]))
        return _prepared(connection)


class Gate:
    """It lasts for one `admit`, and so does its key."""

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=256)
        self.pass_ = Pass(host, self._listener.getsockname()[1], secrets.token_bytes(KEY_BYTES))

    def admit(self, numbers: range, seconds: float | None = None) -> list[socket.socket]:
        """Those callers, in order. Raises `TimeoutError` if nobody calls for `seconds`."""
        callers: dict[int, socket.socket] = {}
        with self._listener:
            self._listener.settimeout(seconds)
            while len(callers) < len(numbers):
                caller = self._listener.accept()[0]
                if (number := self._handshake(caller)) in numbers and number not in callers:
                    callers[number] = _prepared(caller)
                else:
                    caller.close()
        return [callers[number] for number in numbers]

    def _handshake(self, caller: socket.socket) -> int:
        """The caller's number, or -1 if its key is wrong."""
        caller.settimeout(HANDSHAKE_SECONDS)
        with suppress(OSError):
            handshake = b""
            while len(handshake) <= KEY_BYTES and (more := caller.recv(KEY_BYTES + 1 - len(handshake))):
                handshake += more
            if hmac.compare_digest(handshake[:-1], self.pass_.key):
                return handshake[-1]
        return -1


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
