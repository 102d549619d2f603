"""Accepts connections, and keeps them under the limit on open files.

At the cap, the connection that has been idle longest is evicted for a new one. If none is idle, new ones wait
in the listener's backlog. The event loop's own server accepts without limit, and tells of a TLS connection
only after its handshake, so this accepts for itself.
"""

from __future__ import annotations

import asyncio
import logging
import math
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, takewhile

from aiohttp import web

from ..generate.errors import overloaded

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 65_536
OTHER_FILES = 1024  # left for all else, or a quarter of the limit if that is less
PROBE_SHARE = 16  # one connection in so many is never given to a POST or a WebSocket
IDLE_SECONDS = 0.5  # that a connection has to send its next request, before it may be evicted
ACCEPTS_AT_ONCE = 64
PAUSE_SECONDS = 0.02
LOG_SECONDS = 60.0


def max_connections() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(files - min(files // 4, OTHER_FILES), MAX_CONNECTIONS)


class _Peer(asyncio.Protocol):
    """aiohttp's protocol for one connection, watched for its end."""

    def __init__(self, sock: socket.socket, http: asyncio.Protocol, ended: Callable[[_Peer], None]) -> None:
        self.http = http
        self.since = time.monotonic()  # when it opened, or a request last began or ended
        self.transport: asyncio.Transport | None = None  # until any TLS handshake is over
        self._socket, self._ended = sock, ended
        for name in ("data_received", "eof_received", "pause_writing", "resume_writing"):
            setattr(self, name, getattr(http, name))  # the transport calls these directly

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self.http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended(self)
        self.http.connection_lost(exc)


class Connections:
    """Each open connection is in `_waiting` for a request, the oldest first, or else in `_serving`."""

    def __init__(self) -> None:
        self._peers: dict[object, _Peer] = {}  # by aiohttp's protocol
        self._waiting: OrderedDict[_Peer, None] = OrderedDict()
        self._serving: dict[_Peer, Callable[[], bool]] = {}  # with a test of whether it is busy
        self._logged = -math.inf

    async def accept(
        self, listener: socket.socket, server: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as openings:
            while True:
                await _readable(listener)
                room = min(max_connections() - len(self._peers), ACCEPTS_AT_ONCE)
                if room <= 0 and not self._evict_idle():
                    await asyncio.sleep(PAUSE_SECONDS)
                    continue
                try:
                    for _ in range(max(room, 1)):
                        sock = listener.accept()[0]
                        peer = _Peer(sock, server(), self._forget)
                        self._peers[peer.http], self._waiting[peer] = peer, None
                        openings.create_task(self._open(peer, sock, tls))
                except (BlockingIOError, ConnectionAbortedError):
                    pass
                except OSError as error:  # something else has used up the files, or the kernel's memory
                    self._warn(f"a connection cannot be accepted: {error.strerror}")
                    self._evict_idle()
                    await asyncio.sleep(PAUSE_SECONDS)

    @contextmanager
    def serving(self, request: web.Request, is_busy: Callable[[], bool]) -> Iterator[None]:
        """For a request that may last. Its connection can be evicted only while it is not busy."""
        peer = self._peers.get(request.protocol)
        if peer is None:  # it has ended, or another listener accepted it
            yield
            return
        self._keep_room_for_probes()
        del self._waiting[peer]
        self._serving[peer], peer.since = is_busy, time.monotonic()
        try:
            yield
        finally:
            if self._serving.pop(peer, None):
                self._waiting[peer], peer.since = None, time.monotonic()

    def _keep_room_for_probes(self) -> None:
        limit = max_connections()
        limit -= math.ceil(limit / PROBE_SHARE)
        if len(self._serving) >= limit and sum(is_busy() for is_busy in self._serving.values()) >= limit:
            self._warn(f"{limit} connections are busy, so requests get a 429")
            raise overloaded(f"The server has {limit} busy connections.")

    async def _open(self, peer: _Peer, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: peer, sock, ssl=tls)
        except OSError:  # the client has left, or has failed the handshake
            pass
        except asyncio.CancelledError:
            # uvloop has closed a plain transport without telling its protocol, which may have a request
            # by now. Nor does the transport say that it `is_closing`, so the reply would raise.
            if peer.transport and not tls:
                peer.connection_lost(None)
            raise
        except Exception:
            log.exception("a connection could not be opened")
        finally:
            if peer.transport is None:
                self._forget(peer)
                sock.close()

    def _evict_idle(self) -> bool:
        before = time.monotonic() - IDLE_SECONDS
        waiting = takewhile(lambda peer: peer.since < before, self._waiting)
        stalled = (peer for peer, is_busy in self._serving.items() if peer.since < before and not is_busy())
        for peer in chain(waiting, stalled):
            if not (peer.transport and peer.transport.get_write_buffer_size()):  # the end of a reply
                self._warn(f"{len(self._peers)} connections are open, so idle ones give way to new ones")
                self._forget(peer)
                peer.drop()
                return True
        return False

    def _forget(self, peer: _Peer) -> None:
        self._peers.pop(peer.http, None)
        self._waiting.pop(peer, None)
        self._serving.pop(peer, None)

    def _warn(self, message: str) -> None:
        if time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            log.warning("%s. The cap follows the limit on open files (`ulimit -Hn`)", message)


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
