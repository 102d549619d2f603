"""The engine's process as the front sees it: a socket to talk on, a watchdog, and a sure end."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Self

import msgspec

from ...limits import EXIT_SECONDS
from .messages import EngineOptions, Failed, Pieces
from .watchdog import BEAT_SECONDS, Watchdog
from .wire import LENGTH, Command, Report, frame

STDERR = 2  # takes our children's output: NCCL and Ray log to standard output, which is for results


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        beats: int | None = None,
    ) -> None:
        """`beats` is the watchdog's pipe, which this then owns."""
        self._process = process
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
        self._hang: Failed | None = None
        self._watchdog: Watchdog | None = None
        self._watching: asyncio.Task[None] | None = None
        if beats is not None:
            self._watchdog = Watchdog(beats, process.pid)
            self._watching = asyncio.create_task(self._watch(self._watchdog))
            self._watching.add_done_callback(lambda _: os.close(beats))

    @classmethod
    async def spawn(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            beats, their_beats = os.pipe()
            descriptors = [theirs.fileno(), their_beats]
            # -P keeps the working directory, and any models.py in it, off the module path.
            command = [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, descriptors)]
            try:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=STDERR,
                    pass_fds=descriptors,
                    start_new_session=True,  # the terminal's Ctrl-C is for the front alone
                )
            except BaseException:
                writer.close()
                os.close(beats)
                raise
            finally:
                os.close(their_beats)
        return cls(process, reader, writer, beats)

    @property
    def doubt(self) -> str | None:
        return self._watchdog.doubt if self._watchdog else None

    def send(self, message: EngineOptions | Pieces | Command | None) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Report | None:
        """The next report, or None once the socket has closed. A process that has hung is `Failed`."""
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return self._hang

    def hang_up(self) -> None:
        """Close the socket, which is the process's signal to exit."""
        self._writer.transport.abort()

    def kill(self) -> None:
        """With any compiler that it has started. Ranks have groups of their own, and die with it."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def end(self) -> str:
        """Make the process end, and describe how it did."""
        if self._watching:
            self._watching.cancel()
        self.hang_up()
        await self._exit()
        self.kill()
        if (status := await self._exit()) is None:
            return "the engine process cannot be killed; the driver of a hung card may be holding it"
        if status >= 0:
            return f"the engine process exited with status {status}"
        hint = "; the machine may have run out of memory" if -status == signal.SIGKILL else ""
        return f"the engine process was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    async def _exit(self) -> int | None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        return self._process.returncode

    async def _watch(self, watchdog: Watchdog) -> None:
        reason = None
        while not reason:
            await asyncio.sleep(BEAT_SECONDS)
            reason = watchdog.tick()
        self._hang = Failed(reason)
        self.kill()
        self.hang_up()
