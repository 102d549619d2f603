"""Two ways to stream a request's chunks: server-sent events, and many requests on one WebSocket."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
import msgspec

from ... import NybbleError
from .load_traffic import Api, Json

# Sends a body and yields each chunk of the reply as parsed JSON, which nothing has checked yet.
Stream = Callable[[Json], AsyncGenerator[object, None]]


class RequestFailed(Exception):
    """The message is the reason that the report gives."""


def explain(error: object) -> str:
    """The message in an error of OpenAI's shape, or the start of anything else."""
    if isinstance(error, bytes):
        error = text = error.decode(errors="replace")
        with suppress(msgspec.DecodeError):
            error = msgspec.json.decode(text)
    for key in ("error", "message"):
        if isinstance(error, dict) and key in error:
            error = error[key]
    return " ".join(str(error).split())[:300]


@asynccontextmanager
async def over_sse(session: aiohttp.ClientSession, url: str, api: Api) -> AsyncIterator[Stream]:
    yield partial(_post, session, f"{url}/v1/chat/completions" if api == "chat" else f"{url}/v1/completions")


async def _post(session: aiohttp.ClientSession, url: str, body: Json) -> AsyncGenerator[object, None]:
    async with session.post(url, json=body) as response:
        if response.status != 200:
            raise RequestFailed(f"HTTP {response.status}: {explain(await response.read())}")
        if response.content_type != "text/event-stream":
            raise RequestFailed(f"the reply is {response.content_type}, not text/event-stream")
        async for data in read_events(response.content.iter_any()):
            if data != b"[DONE]":  # reading on to the end lets the connection be used again
                yield msgspec.json.decode(data)


async def read_events(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event, however the bytes are split into pieces."""
    partial_line = b""
    data: list[bytes] = []
    async for piece in pieces:
        *lines, partial_line = (partial_line + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif data and not line.strip():
                yield b"\n".join(data)
                data = []


@asynccontextmanager
async def over_websocket(session: aiohttp.ClientSession, url: str, api: Api) -> AsyncIterator[Stream]:
    try:
        socket = await session.ws_connect(f"{url}/v1/ws")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NybbleError(f"cannot open a WebSocket at {url}/v1/ws: {str(error) or 'no answer'}") from error
    shared = _Multiplexer(socket, "chat.completions" if api == "chat" else "completions")
    try:
        yield shared.stream
    finally:
        await socket.close()  # the handshake also waits until the server has read our last cancellations
        await shared.reader


class _Message(msgspec.Struct):
    id: str | None
    type: str
    body: object = None


class _Multiplexer:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, request_type: str) -> None:
        self._socket = socket
        self._request_type = request_type
        self._ids = map(str, itertools.count())
        self._inboxes: dict[str | None, asyncio.Queue[_Message]] = {}
        self.reader = asyncio.create_task(self._read())

    async def stream(self, body: Json) -> AsyncGenerator[object, None]:
        if self.reader.done():
            raise RequestFailed(self.reader.result())
        id = next(self._ids)
        inbox = self._inboxes[id] = asyncio.Queue()
        ended = False
        try:
            await self._socket.send_json({"id": id, "type": self._request_type, "body": body})
            while (message := await inbox.get()).type == "chunk":
                yield message.body
            ended = True
            if message.type != "done":
                raise RequestFailed(explain(message.body))
        finally:
            del self._inboxes[id]
            if not ended:  # or the server would go on generating, and slow the other requests
                with suppress(ConnectionError):
                    await self._socket.send_json({"id": id, "type": "cancel"})

    async def _read(self) -> str:
        """Dispatch messages until the socket closes or fails. Then fail the open requests with the reason."""
        decoder = msgspec.json.Decoder(_Message)
        try:
            async for frame in self._socket:
                if frame.type is aiohttp.WSMsgType.ERROR:
                    raise RequestFailed(frame.data)
                message = decoder.decode(frame.data)
                if message.id is None:
                    raise RequestFailed(explain(message.body))
                if inbox := self._inboxes.get(message.id):
                    inbox.put_nowait(message)
            reason = f"the WebSocket closed with code {self._socket.close_code}"
        except (RequestFailed, msgspec.DecodeError) as error:
            reason = f"the WebSocket failed: {error}"
        for id, inbox in self._inboxes.items():
            inbox.put_nowait(_Message(id, "error", reason))
        return reason
