"""The framing of messages between the front process and the engine: a length, then that much msgpack.

The front process sends `EngineOptions`, `TokenBytes`, and then commands. The engine sends `Ready`, and then
`StepOutputs` for each step. `Failed` may come at any time, and is its last message.
"""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Callable

import msgspec

from .messages import Cancel, EngineOptions, Failed, Generate, Ready, StepOutputs, TokenBytes
from .watchdog import BEAT_SECONDS

Command = Generate | Cancel
Report = Ready | Failed | StepOutputs

LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16


def frame(message: EngineOptions | TokenBytes | Command | Report | None) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class FrontDisconnected(BaseException):
    """The front process has closed its end. Like `SystemExit`, this is a normal exit and not an error."""


class Channel:
    """The engine's end of the socket. `send` and `poll` never block: what cannot be sent is buffered."""

    def __init__(self, front: socket.socket) -> None:
        front.setblocking(False)
        self.waiting = False  # for the front process, in `receive`
        self.while_idle: Callable[[], None] | None = None  # called every BEAT_SECONDS of that wait
        self._front = front
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def send(self, report: Report) -> None:
        if isinstance(report, Failed):
            self.while_idle = None
        self._outgoing += frame(report)
        self._write()

    def poll(self) -> bytes | None:
        """The body of the next message, if all of it has arrived."""
        self._write()
        while (body := self._take()) is None and self._read():
            pass
        return body

    def receive(self) -> bytes:
        """Sleep until a message has arrived, and return its body."""
        self.waiting = True
        while (body := self.poll()) is None:
            ready = select.poll()
            ready.register(self._front, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
            if not ready.poll(BEAT_SECONDS * 1000) and self.while_idle:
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
            raise FrontDisconnected from error
        if not data:
            raise FrontDisconnected
        self._incoming += data
        return True

    def _write(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self._front.send(self._outgoing)]
        except BlockingIOError:
            pass
        except ConnectionError as error:
            raise FrontDisconnected from error
