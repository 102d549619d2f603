"""The engine process as the front process sees it: a socket for messages, a watchdog, and its shutdown."""

from __future__ import annotations

import asyncio
import socket
import time
from typing import Self

import msgspec

from ...limits import EXIT_SECONDS, UNHEALTHY_SECONDS
from ...orphans import kill_group
from .messages import EngineOptions, Failed, TokenBytes
from .spawn import ChildProcess, describe_exit
from .watchdog import BEAT_SECONDS, Watchdog
from .wire import LENGTH, Command, Report, frame


class EngineProcess:
    def __init__(
        self,
        process: ChildProcess | asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        watchdog: Watchdog | None = None,
    ) -> None:
        self._process, self._reader, self._writer, self._watchdog = process, reader, writer, watchdog
        self._decoder: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
        self._hang: Failed | None = None
        self._watching = watchdog and asyncio.create_task(self._watch(watchdog))

    @classmethod
    async def spawn(cls) -> Self:
        (messages, heartbeats), theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        reader, writer = await asyncio.open_unix_connection(sock=messages)
        try:
            process = ChildProcess(f"{__package__}.process", theirs)
        except BaseException:
            writer.close()
            heartbeats.close()
            raise
        return cls(process, reader, writer, Watchdog(heartbeats, process.activity))

    @property
    def unresponsive(self) -> bool:
        """Whether /health should fail. The engine may still come back."""
        return self._watchdog is not None and self._watchdog.silent_seconds >= UNHEALTHY_SECONDS

    def send(self, message: EngineOptions | TokenBytes | Command | None) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Report | None:
        """The next report, or None once the socket has closed. A process that has hung is `Failed`."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return self._hang

    def disconnect(self) -> None:
        """Close the sockets, which tells the process to exit."""
        self._writer.transport.abort()
        if self._watchdog and self._watching:
            self._watching.cancel()
            self._watchdog.close()

    def kill(self) -> None:
        kill_group(self._process.pid)

    async def end(self) -> str:
        """Make the process end, and describe how it did."""
        self.disconnect()
        await self._wait()
        self.kill()
        if (status := await self._wait()) is None:
            return "the engine process cannot be killed; the driver of a hung GPU may be holding it"
        return f"the engine process {describe_exit(status)}"

    async def _wait(self) -> int | None:
        deadline = time.monotonic() + EXIT_SECONDS
        while self._process.returncode is None and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return self._process.returncode

    async def _watch(self, watchdog: Watchdog) -> None:
        while not (hang := watchdog.tick()):
            await asyncio.sleep(BEAT_SECONDS)
        self._hang = Failed(f"the engine process {hang}")
        self.kill()
        self.disconnect()
