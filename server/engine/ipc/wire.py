"""How messages cross the socket between the front and the engine: a length, then that much msgpack.

Down go the `EngineOptions`, the `Pieces`, and then commands. Up comes `Ready`, and then the `News` of each
step. `Failed` may come at any time, and is the last.
"""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Callable

import msgspec

from .messages import Cancel, EngineOptions, Failed, Generate, News, Pieces, Ready

Command = Generate | Cancel
Report = Ready | Failed | News

LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_IDLE_MILLISECONDS = 500


def frame(message: EngineOptions | Pieces | Command | Report | None) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class FrontGone(BaseException):
    """The front has closed its end. Like `SystemExit`, this is a way to end and not a fault to report."""


class Channel:
    """The engine's end of the socket. `send` and `poll` never block: a slow front's backlog is kept."""

    def __init__(self, front: socket.socket) -> None:
        front.setblocking(False)
        self.waiting = False  # for the front, in `receive`
        self.while_idle: Callable[[], None] | None = None  # called now and then in `receive`, until `Failed`
        self._front = front
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def send(self, report: Report) -> None:
        if isinstance(report, Failed):
            self.while_idle = None
        self._outgoing += frame(report)
        self._write()

    def poll(self) -> bytes | None:
        """The body of the next message, if all of it has come."""
        self._write()
        while (body := self._take()) is None and self._read():
            pass
        return body

    def receive(self) -> bytes:
        """Sleep until a message has come, and return its body."""
        self.waiting = True
        while (body := self.poll()) is None:
            ready = select.poll()
            ready.register(self._front, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
            if not ready.poll(_IDLE_MILLISECONDS) and self.while_idle:
                self.while_idle()
        self.waiting = False
        return body

    def _take(self) -> bytes | None:
        if len(self._incoming) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._incoming)[0]
        if len(self._incoming) < end:
            return None
        body = bytes(self._incoming[LENGTH.size : end])
        del self._incoming[:end]
        return body

    def _read(self) -> bool:
        try:
            data = self._front.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError as error:
            raise FrontGone from error
        if not data:
            raise FrontGone
        self._incoming += data
        return True

    def _write(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self._front.send(self._outgoing)]
        except BlockingIOError:
            pass
        except ConnectionError as error:
            raise FrontGone from error
