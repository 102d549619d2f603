"""Many requests at once on one WebSocket.

    in   {"id", "type": "chat.completions" | "completions", "body"}, or {"id", "type": "cancel"}
    out  {"id", "type": "chunk", "body"} ..., then {"id", "type": "done"} or {"id", "type": "error", "body"}

Each request ends exactly once, and its id is then free. An error that belongs to no request has a null id.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, cast

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from msgspec import UNSET, Raw

from ..generate.errors import RequestError
from ..generate.llm import AsyncLLM
from ..generate.request import Json
from ..limits import HEARTBEAT_SECONDS, MAX_ID_CHARACTERS, MAX_OPEN_REQUESTS, OUTBOX_MESSAGES
from .access import caller_of, offered_protocols
from .admission import Admission
from .body import parse_body
from .context import HttpContext
from .route import Dialect, Handler, Stream

CANCELS_PER_PASS = 64  # of the event loop, when a connection is lost with thousands of requests open

RequestId = str | int


class Outgoing(msgspec.Struct):
    id: RequestId | None
    type: Literal["chunk", "done", "error"]
    body: object = UNSET


class WebSocketSession:
    """One task reads, one writes, and each request has its own.

    Requests do not write for themselves. In aiohttp, writes that wait for a slow reader share one future,
    so cancelling one request would cancel the others.
    """

    def __init__(
        self,
        llm: AsyncLLM,
        admission: Admission,
        handlers: Mapping[str, Handler],
        dialect: Dialect,
        request: web.Request,
    ) -> None:
        """`handlers` are by a message's type."""
        self._llm, self._admission, self._request = llm, admission, request
        self._handlers, self._dialect = handlers, dialect
        self._caller = caller_of(request)
        self._socket = web.WebSocketResponse(
            heartbeat=HEARTBEAT_SECONDS,
            max_msg_size=llm.max_body_bytes + 1,  # the least that aiohttp refuses
            compress=False,
            # A browser wants one of its offers back. aiohttp would log those that it refused, key and all.
            protocols=offered_protocols(request),
        )
        self._outbox: asyncio.Queue[Outgoing] = asyncio.Queue(OUTBOX_MESSAGES)
        self._open: dict[RequestId, asyncio.Task[None]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._open) or not self._outbox.empty()

    async def serve(self) -> web.StreamResponse:
        if not self._socket.can_prepare(self._request):
            raise RequestError("This route takes a WebSocket connection.")
        await self._socket.prepare(self._request)
        writer = asyncio.create_task(self._write())
        try:
            async for message in self._socket:
                if message.type is WSMsgType.TEXT:
                    await self._receive(message.data.encode())
                elif message.type is WSMsgType.BINARY:
                    await self._receive(message.data)
                del message  # or an idle socket would keep its last one, which the queue no longer counts
        finally:
            _cancel_in_batches([*self._open.values(), writer])
            # For a lost peer this never waits. Its heartbeat would keep all of the connection for a minute.
            if self._request.transport is None:
                await self._socket.close()
        return self._socket

    async def close(self) -> None:
        """Close it, once the open requests have sent their last messages."""
        await asyncio.gather(*self._open.values(), return_exceptions=True)
        await self._outbox.join()
        await self._socket.close(code=WSCloseCode.GOING_AWAY)

    async def _write(self) -> None:
        while True:
            message = await self._outbox.get()
            with suppress(ConnectionError):
                await self._socket.send_frame(msgspec.json.encode(message), WSMsgType.TEXT)
            self._outbox.task_done()

    async def _receive(self, data: bytes) -> None:
        id = None  # an error ends only a request that this message would have begun
        try:
            message, held = await parse_body(self._llm.workers, data, self._caller)
            given = _read_id(message)
            if message.get("type") == "cancel":
                await self._cancel(given)
            elif given in self._open:
                raise RequestError(f"The id {given!r} belongs to a request that is still open.", param="id")
            else:
                self._start(id := given, message, len(data), held)
        except RequestError as error:
            await self._outbox.put(Outgoing(id, "error", self._dialect.error_body(error)))

    async def _cancel(self, id: RequestId) -> None:
        # An unknown id is no error: the request may have ended while the cancel was on its way.
        if task := self._open.pop(id, None):
            task.cancel()
            await self._outbox.put(Outgoing(id, "done"))

    def _start(self, id: RequestId, message: Json, size: int, held: int) -> None:
        """`size` is that of the message, and `held` what it takes now that it is parsed."""
        kind, body = message.get("type"), message.get("body")
        if not isinstance(kind, str) or kind not in self._handlers:
            kinds = ", ".join(map(repr, self._handlers))
            raise RequestError(f"`type` must be {kinds} or 'cancel'.", param="type")
        if not isinstance(body, dict):
            raise RequestError("`body` must be a JSON object.", param="body")
        if len(self._open) >= MAX_OPEN_REQUESTS:
            reason = f"A WebSocket carries at most {MAX_OPEN_REQUESTS} requests at once."
            raise RequestError(reason, status=429)
        context = HttpContext("WS", kind, self._request.remote, self._dialect, self._caller)
        context.body_bytes, body["stream"] = size, True
        self._open[id] = asyncio.create_task(self._answer(id, kind, body, held, context))

    async def _answer(self, id: RequestId, kind: str, body: Json, held: int, context: HttpContext) -> None:
        last = Outgoing(id, "done")
        try:
            with self._admission.enter(self._llm.max_body_bytes, self._caller) as context.ticket:
                context.ticket.hold_bytes(held)
                context.ticket.hold_sequences(1, 1)  # until it is known how many
                await self._stream(id, self._handlers[kind], body, context)
            context.status = 200
        except Exception as error:
            last = Outgoing(id, "error", context.fail(error))
        finally:
            context.write_log()
        body.clear()  # it has no ticket now, and may wait long for the reader
        await self._outbox.put(last)
        del self._open[id]

    async def _stream(self, id: RequestId, handler: Handler, body: Json, context: HttpContext) -> None:
        stream = cast(Stream, await handler(self._llm, body, context))
        body.clear()  # parsed JSON can take many times its size
        await stream(lambda chunk: self._outbox.put(Outgoing(id, "chunk", Raw(chunk))))


def _cancel_in_batches(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks[-CANCELS_PER_PASS:]:
        task.cancel()
    if rest := tasks[:-CANCELS_PER_PASS]:
        asyncio.get_running_loop().call_soon(_cancel_in_batches, rest)


def _read_id(message: Json) -> RequestId:
    given = message.get("id")
    if isinstance(given, str | int) and not isinstance(given, bool) and len(str(given)) <= MAX_ID_CHARACTERS:
        return given
    reason = f"`id` must be an integer or a string of at most {MAX_ID_CHARACTERS} characters."
    raise RequestError(reason, param="id")
