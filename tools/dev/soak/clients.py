"""Clients that behave as a visit says, on each transport, and hold the server to its protocol."""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from msgspec import Raw

from ...bench.load_transports import explain, read_events
from .answers import Fault, SoakReply
from .judge import route_of
from .traffic import Malformed, SoakCase, Visit

SHARED_SOCKETS = 8
BUSY_CODE = "queue_full"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Busy(Exception):
    """A 429, with the seconds after which to try again."""


def new_session(url: str, **settings: Any) -> aiohttp.ClientSession:
    connector = settings.pop("connector", None) or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(), **settings)


class Clients:
    """Clients share connections, but for those that stall one, or drop or garble a WebSocket."""

    def __init__(self, session: aiohttp.ClientSession, url: str, sockets: list[Socket]) -> None:
        self.strays: list[Any] = []  # of the shared WebSockets, once they have closed
        self._session, self._url, self._sockets = session, url, itertools.cycle(sockets)

    @staticmethod
    @asynccontextmanager
    async def open(url: str, timeout: float) -> AsyncIterator[Clients]:
        async with new_session(url) as session:
            async with asyncio.timeout(timeout):
                sockets = [Socket(await session.ws_connect("/v1/ws")) for _ in range(SHARED_SOCKETS)]
            yield (clients := Clients(session, url, sockets))
            for each in sockets:
                await each.close()
                clients.strays += each.strays

    async def visit(self, visit: Visit, reply: SoakReply, patience_seconds: float) -> None:
        """What arrives goes into `reply`."""
        broken_frame = isinstance(visit.asks, Malformed) and not visit.asks.is_object
        if visit.transport == "websocket":
            if visit.ending != "leave" and not visit.stall_seconds and not broken_frame:
                return await next(self._sockets).visit(visit, reply, patience_seconds)
        elif not visit.stall_seconds:
            return await _post(self._session, visit, reply, patience_seconds)

        async with _Line.open(self._url, narrow=bool(visit.stall_seconds)) as line:
            if visit.transport != "websocket":
                return await _post(line.session, visit, reply, patience_seconds, line)
            own = Socket(await line.session.ws_connect("/v1/ws"))
            try:
                await own.visit(visit, reply, patience_seconds, line)
            finally:
                own.reader.cancel()


class _Line:
    """A connection of its own, which is dropped with no goodbye."""

    session: aiohttp.ClientSession
    _response: aiohttp.ClientResponse | None = None

    @staticmethod
    @asynccontextmanager
    async def open(url: str, *, narrow: bool) -> AsyncIterator[_Line]:
        line, connector = _Line(), aiohttp.TCPConnector(socket_factory=_narrow_socket if narrow else None)
        async with new_session(url, connector=connector, middlewares=[line._note]) as line.session:
            try:
                yield line
            finally:
                if line._response:
                    line._response.close()

    async def stall(self, seconds: float) -> None:
        connection = self._response.connection if self._response else None
        if connection and (transport := connection.transport):
            transport.pause_reading()
            await asyncio.sleep(seconds)
            transport.resume_reading()

    async def _note(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        self._response = await send(request)
        return self._response


def _narrow_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Loopback would otherwise buffer megabytes, and the server never notice that nobody reads."""
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
    return narrow


def _patience(visit: Visit, seconds: float) -> asyncio.Timeout:
    """A plain request has no chunks to count."""
    timed = visit.ending != "read" and not visit.stall_seconds
    return asyncio.timeout(seconds if timed and (not visit.chunks or visit.transport == "plain") else None)


async def _post(
    session: aiohttp.ClientSession, visit: Visit, reply: SoakReply, patience: float, line: _Line | None = None
) -> None:
    asks, streamed = visit.asks, visit.transport == "sse"
    if isinstance(asks, SoakCase):
        route, data = route_of(asks), msgspec.json.encode(asks.body | STREAMED if streamed else asks.body)
    else:
        route, data = "/v1/completions", asks.data
    with suppress(TimeoutError):
        async with _patience(visit, patience), session.post(route, data=data) as response:
            if response.status != 200 or isinstance(asks, Malformed):
                _check_refusal(response, await response.read(), asks)
            else:
                await (_read_stream if streamed else _read_plain)(response, visit, reply, line)


def _check_refusal(response: aiohttp.ClientResponse, body: bytes, asks: SoakCase | Malformed) -> None:
    if response.status == 429:
        if not (wait := response.headers.get("Retry-After", "")).isdigit():
            raise Fault("a 429 had no Retry-After")
        raise Busy(int(wait))
    if not isinstance(asks, Malformed) or response.status != asks.status:
        raise Fault(f"HTTP {response.status}: {explain(body)}")
    if not msgspec.json.decode(body)["error"]["message"]:
        raise Fault("a refusal gave no reason")


async def _read_plain(
    response: aiohttp.ClientResponse, visit: Visit, reply: SoakReply, line: _Line | None
) -> None:
    if line:
        await line.stall(visit.stall_seconds)
    if not line or visit.ending == "read":
        reply.add(msgspec.json.decode(await response.read()))
        reply.whole = True


async def _read_stream(
    response: aiohttp.ClientResponse, visit: Visit, reply: SoakReply, line: _Line | None
) -> None:
    async for data in read_events(response.content.iter_any()):
        if data == b"[DONE]":
            reply.whole = True
            continue
        reply.add(msgspec.json.decode(data))
        if reply.chunks == visit.chunks:
            if line:
                await line.stall(visit.stall_seconds)
            if visit.ending == "leave":
                return
    if not reply.whole:
        raise Fault("a stream ended with no [DONE]")


class Socket:
    """A WebSocket. Each request must end exactly once, so a message after its end is a stray."""

    def __init__(self, opened: aiohttp.ClientWebSocketResponse) -> None:
        self.strays: list[Any] = []
        self._socket = opened
        self._ids = itertools.count()
        self._inboxes: dict[int | None, asyncio.Queue[Any]] = {}
        self.reader = asyncio.create_task(self._read())

    async def close(self) -> None:
        await self._socket.close()
        await self.reader

    async def visit(self, visit: Visit, reply: SoakReply, patience: float, line: _Line | None = None) -> None:
        asks, id = visit.asks, next(self._ids)
        message: dict[str, Any] = {"id": id, "type": "completions"}
        if isinstance(asks, SoakCase):
            data = msgspec.json.encode(message | {"type": asks.kind, "body": asks.body | STREAMED})
        else:
            data = msgspec.json.encode(message | {"body": Raw(asks.data)}) if asks.is_object else asks.data
        inbox = self._inboxes[id if isinstance(asks, SoakCase) or asks.is_object else None] = asyncio.Queue()
        await self._socket.send_bytes(data)
        with suppress(TimeoutError):
            async with _patience(visit, patience):
                if await _read_messages(inbox, asks, reply, visit.chunks):
                    reply.whole = True
                    return
        if line and visit.stall_seconds:
            await line.stall(visit.stall_seconds)
        if visit.ending == "cancel":
            await self._socket.send_json({"id": id, "type": "cancel"})
        if visit.ending != "leave":
            await _read_messages(inbox, asks, reply, None)
            reply.whole = visit.ending == "read"

    async def _read(self) -> None:
        async for frame in self._socket:
            if frame.type is not aiohttp.WSMsgType.TEXT:
                break
            message = msgspec.json.decode(frame.data)
            find = self._inboxes.get if message["type"] == "chunk" else self._inboxes.pop
            if inbox := find(message["id"], None):
                inbox.put_nowait(message)
            else:
                self.strays.append(message)
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)


async def _read_messages(
    inbox: asyncio.Queue[Any], asks: SoakCase | Malformed, reply: SoakReply, chunks: int | None
) -> bool:
    """Until the request ends, which is True, or has had so many chunks."""
    while reply.chunks != chunks:
        if (message := await inbox.get()) is None:
            raise Fault("the server closed a WebSocket")
        if message["type"] == "error":
            error = message["body"]["error"]
            if error["code"] == BUSY_CODE:
                raise Busy(1)
            if isinstance(asks, SoakCase) or error["type"] != "invalid_request_error":
                raise Fault(f"an error on a WebSocket: {error['message']}")
            return True
        if isinstance(asks, Malformed):
            raise Fault(f"a malformed request was answered: {asks.data!r:.80}")
        if message["type"] == "done":
            return True
        reply.add(message["body"])
    return False
