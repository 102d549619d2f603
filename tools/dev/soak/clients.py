"""Clients that behave as an action says, on each transport, and hold the server to its protocol."""

from __future__ import annotations

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp import ClientResponse
from msgspec import Raw

from ...bench.load_transports import explain, read_events
from .answers import Fault, SoakReply
from .dialects import DIALECTS
from .judge import route_of
from .traffic import ClientAction, Malformed, SoakCase

SHARED_SOCKETS = 8
BUSY_CODE = "queue_full"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Busy(Exception):
    """A 429, with the seconds after which to try again."""


def new_session(url: str, socket_factory: Any = None, **settings: Any) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=socket_factory)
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
                await each.connection.close()
                await each.reader
                clients.strays += each.strays

    async def perform(self, action: ClientAction, reply: SoakReply, patience_seconds: float) -> None:
        """What arrives goes into `reply`."""
        attempt, websocket = _Attempt(action, reply, patience_seconds), action.transport == "websocket"
        if action.stall_seconds or (websocket and (action.ending == "leave" or _is_garbled(action.case))):
            await attempt.alone(self._url)
        elif websocket:
            await attempt.over_websocket(next(self._sockets))
        else:
            await attempt.over_http(self._session)


class Socket:
    """A WebSocket. Each request must end exactly once, so a message after its end is a stray."""

    def __init__(self, connection: aiohttp.ClientWebSocketResponse) -> None:
        self.connection, self.ids = connection, itertools.count()
        self.inboxes: dict[int | None, asyncio.Queue[Any]] = {}
        self.strays: list[Any] = []
        self.reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        async for frame in self.connection:
            if frame.type is not aiohttp.WSMsgType.TEXT:
                break
            message = msgspec.json.decode(frame.data)
            find = self.inboxes.get if message["type"] == "chunk" else self.inboxes.pop
            if inbox := find(message["id"], None):
                inbox.put_nowait(message)
            else:
                self.strays.append(message)
        for inbox in self.inboxes.values():
            inbox.put_nowait(None)


class _Attempt:
    """One sending of an action's request."""

    def __init__(self, action: ClientAction, reply: SoakReply, patience_seconds: float) -> None:
        self._action, self._reply = action, reply
        counts_chunks = action.chunks and action.transport != "plain"
        waits = action.ending == "read" or action.stall_seconds or counts_chunks
        self._patience = None if waits else patience_seconds
        self._dialect = DIALECTS.get(action.api)
        self._own: ClientResponse | None = None  # if the connection is not shared

    async def alone(self, url: str) -> None:
        """On a connection of its own, which is dropped without a closing handshake."""
        async with AsyncExitStack() as cleanup:

            async def note(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> ClientResponse:
                self._own = await send(request)
                cleanup.callback(self._own.close)
                return self._own

            factory = _narrow_socket if self._action.stall_seconds else None
            session = await cleanup.enter_async_context(new_session(url, factory, middlewares=[note]))
            if self._action.transport == "websocket":
                websocket = Socket(await session.ws_connect("/v1/ws"))
                cleanup.callback(websocket.reader.cancel)
                await self.over_websocket(websocket)
            else:
                await self.over_http(session)

    async def over_http(self, session: aiohttp.ClientSession) -> None:
        case, streamed = self._action.case, self._action.transport == "sse"
        if isinstance(case, Malformed):
            route, data = case.route, case.data
        elif dialect := self._dialect:
            route, data = dialect.route, msgspec.json.encode(dialect.body(case.body) | {"stream": streamed})
        else:
            route, data = route_of(case), msgspec.json.encode(case.body | STREAMED if streamed else case.body)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience), session.post(route, data=data) as response:
                if response.status != 200 or isinstance(case, Malformed):
                    _check_refusal(response, await response.read(), case)
                else:
                    await (self._read_stream if streamed else self._read_plain)(response)

    async def over_websocket(self, websocket: Socket) -> None:
        action, case, id = self._action, self._action.case, next(websocket.ids)
        message: dict[str, Any] = {"id": id, "type": "completions"}
        if isinstance(case, SoakCase):
            data = msgspec.json.encode(message | {"type": case.kind, "body": case.body | STREAMED})
        else:
            data = msgspec.json.encode(message | {"body": Raw(case.data)}) if case.is_object else case.data
        inbox = websocket.inboxes[None if _is_garbled(case) else id] = asyncio.Queue()
        await websocket.connection.send_bytes(data)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                if await self._read_messages(inbox, action.chunks):
                    self._reply.whole = True
                    return
        await self._stall()
        if action.ending == "cancel":
            await websocket.connection.send_json({"id": id, "type": "cancel"})
        if action.ending != "leave":
            await self._read_messages(inbox, None)
            self._reply.whole = action.ending == "read"

    async def _stall(self) -> None:
        connection = self._own.connection if self._own and self._action.stall_seconds else None
        if connection and (transport := connection.transport):
            transport.pause_reading()
            await asyncio.sleep(self._action.stall_seconds)
            transport.resume_reading()

    async def _read_plain(self, response: ClientResponse) -> None:
        await self._stall()
        if not self._own or self._action.ending == "read":
            reply = msgspec.json.decode(await response.read())
            self._reply.add(self._dialect.whole(reply) if self._dialect else reply)
            self._reply.whole = True

    async def _read_stream(self, response: ClientResponse) -> None:
        events = read_events(response.content.iter_any())
        async for chunk in self._dialect.chunks(events) if self._dialect else _chunks(events):
            if chunk is None:
                self._reply.whole = True
                continue
            self._reply.add(chunk)
            if self._reply.chunks == self._action.chunks:
                await self._stall()
                if self._action.ending == "leave":
                    return
        if not self._reply.whole:
            raise Fault("a stream ended without its last event")

    async def _read_messages(self, inbox: asyncio.Queue[Any], chunks: int | None) -> bool:
        """Until the request ends, which is True, or has had so many chunks."""
        case = self._action.case
        while self._reply.chunks != chunks:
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
            self._reply.add(message["body"])
        return False


async def expect(response: ClientResponse, status: int) -> None:
    if response.status != status:
        raise Fault(f"HTTP {response.status} from {response.url.path}: {explain(await response.read())}")


async def _chunks(events: AsyncIterator[bytes]) -> AsyncIterator[Any]:
    async for data in events:
        yield None if data == b"[DONE]" else msgspec.json.decode(data)


def _is_garbled(case: SoakCase | Malformed) -> bool:
    return isinstance(case, Malformed) and not case.is_object


def _narrow_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Loopback would otherwise buffer megabytes, and the server never notice that nobody reads."""
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
    return narrow


def _check_refusal(response: ClientResponse, body: bytes, case: SoakCase | Malformed) -> None:
    if response.status == 429:
        if not (wait := response.headers.get("Retry-After", "")).isdigit():
            raise Fault("a 429 had no Retry-After")
        raise Busy(int(wait))
    if not isinstance(case, Malformed) or response.status != case.status:
        raise Fault(f"HTTP {response.status}: {explain(body)}")
    refusal = msgspec.json.decode(body)
    if not refusal["error"]["message"]:
        raise Fault("a refusal gave no reason")
    if (refusal.get("type") == "error") != (case.route == "/v1/messages"):
        raise Fault(f"a refusal on {case.route} had another API's shape")
