"""Clients that behave as an action says, on each transport, and hold the server to its protocol."""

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
from .traffic import ClientAction, Malformed, SoakCase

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

    async def perform(self, action: ClientAction, reply: SoakReply, patience_seconds: float) -> None:
        """What arrives goes into `reply`."""
        broken_frame = isinstance(action.case, Malformed) and not action.case.is_object
        if action.transport == "websocket":
            if action.ending != "leave" and not action.stall_seconds and not broken_frame:
                return await next(self._sockets).perform(action, reply, patience_seconds)
        elif not action.stall_seconds:
            return await _post(self._session, action, reply, patience_seconds)

        async with _Connection.open(self._url, narrow=bool(action.stall_seconds)) as conn:
            if action.transport != "websocket":
                return await _post(conn.session, action, reply, patience_seconds, conn)
            own = Socket(await conn.session.ws_connect("/v1/ws"))
            try:
                await own.perform(action, reply, patience_seconds, conn)
            finally:
                own.reader.cancel()


class _Connection:
    """A connection of its own, which is dropped without a closing handshake."""

    session: aiohttp.ClientSession
    _response: aiohttp.ClientResponse | None = None

    @staticmethod
    @asynccontextmanager
    async def open(url: str, *, narrow: bool) -> AsyncIterator[_Connection]:
        conn = _Connection()
        connector = aiohttp.TCPConnector(socket_factory=_narrow_socket if narrow else None)
        async with new_session(url, connector=connector, middlewares=[conn._note]) as conn.session:
            try:
                yield conn
            finally:
                if conn._response:
                    conn._response.close()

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


def _patience(action: ClientAction, seconds: float) -> asyncio.Timeout:
    """A plain request has no chunks to count."""
    timed = action.ending != "read" and not action.stall_seconds
    return asyncio.timeout(seconds if timed and (not action.chunks or action.transport == "plain") else None)


async def _post(
    session: aiohttp.ClientSession,
    action: ClientAction,
    reply: SoakReply,
    patience: float,
    conn: _Connection | None = None,
) -> None:
    case, streamed = action.case, action.transport == "sse"
    if isinstance(case, SoakCase):
        route, data = route_of(case), msgspec.json.encode(case.body | STREAMED if streamed else case.body)
    else:
        route, data = "/v1/completions", case.data
    with suppress(TimeoutError):
        async with _patience(action, patience), session.post(route, data=data) as response:
            if response.status != 200 or isinstance(case, Malformed):
                _check_refusal(response, await response.read(), case)
            else:
                await (_read_stream if streamed else _read_plain)(response, action, reply, conn)


def _check_refusal(response: aiohttp.ClientResponse, body: bytes, case: SoakCase | Malformed) -> None:
    if response.status == 429:
        if not (wait := response.headers.get("Retry-After", "")).isdigit():
            raise Fault("a 429 had no Retry-After")
        raise Busy(int(wait))
    if not isinstance(case, Malformed) or response.status != case.status:
        raise Fault(f"HTTP {response.status}: {explain(body)}")
    if not msgspec.json.decode(body)["error"]["message"]:
        raise Fault("a refusal gave no reason")


async def _read_plain(
    response: aiohttp.ClientResponse, action: ClientAction, reply: SoakReply, conn: _Connection | None
) -> None:
    if conn:
        await conn.stall(action.stall_seconds)
    if not conn or action.ending == "read":
        reply.add(msgspec.json.decode(await response.read()))
        reply.whole = True


async def _read_stream(
    response: aiohttp.ClientResponse, action: ClientAction, reply: SoakReply, conn: _Connection | None
) -> None:
    async for data in read_events(response.content.iter_any()):
        if data == b"[DONE]":
            reply.whole = True
            continue
        reply.add(msgspec.json.decode(data))
        if reply.chunks == action.chunks:
            if conn:
                await conn.stall(action.stall_seconds)
            if action.ending == "leave":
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

    async def perform(
        self, action: ClientAction, reply: SoakReply, patience: float, conn: _Connection | None = None
    ) -> None:
        case, id = action.case, next(self._ids)
        message: dict[str, Any] = {"id": id, "type": "completions"}
        if isinstance(case, SoakCase):
            data = msgspec.json.encode(message | {"type": case.kind, "body": case.body | STREAMED})
        else:
            data = msgspec.json.encode(message | {"body": Raw(case.data)}) if case.is_object else case.data
        inbox = self._inboxes[id if isinstance(case, SoakCase) or case.is_object else None] = asyncio.Queue()
        await self._socket.send_bytes(data)
        with suppress(TimeoutError):
            async with _patience(action, patience):
                if await _read_messages(inbox, case, reply, action.chunks):
                    reply.whole = True
                    return
        if conn and action.stall_seconds:
            await conn.stall(action.stall_seconds)
        if action.ending == "cancel":
            await self._socket.send_json({"id": id, "type": "cancel"})
        if action.ending != "leave":
            await _read_messages(inbox, case, reply, None)
            reply.whole = action.ending == "read"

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
    inbox: asyncio.Queue[Any], case: SoakCase | Malformed, reply: SoakReply, chunks: int | None
) -> bool:
    """Until the request ends, which is True, or has had so many chunks."""
    while reply.chunks != chunks:
        if (message := await inbox.get()) is None:
            raise Fault("the server closed a WebSocket")
        if message["type"] == "error":
            error = message["body"]["error"]
            if error["code"] == BUSY_CODE:
                raise Busy(1)
            if isinstance(case, SoakCase) or error["type"] != "invalid_request_error":
                raise Fault(f"an error on a WebSocket: {error['message']}")
            return True
        if isinstance(case, Malformed):
            raise Fault(f"a malformed request was answered: {case.data!r:.80}")
        if message["type"] == "done":
            return True
        reply.add(message["body"])
    return False
