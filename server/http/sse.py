"""A reply as server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import msgspec
from aiohttp import hdrs, web

from .context import HttpContext
from .route import Stream

PING_SECONDS = 15.0  # proxies drop a connection that stays silent, as one does while it waits its turn
HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_TYPE_START = len('{"type":"')


def named_event(data: bytes) -> bytes:
    """For the APIs that repeat an event's `type` as its name. The JSON must begin with that field."""
    return b"event: %b\ndata: %b\n\n" % (data[_TYPE_START : data.index(b'"', _TYPE_START)], data)


class EventStream:
    def __init__(self, request: web.Request, context: HttpContext) -> None:
        self._request, self._context, self._event = request, context, context.dialect.sse_event
        self._response = web.StreamResponse(headers=HEADERS)
        self._transport: asyncio.Transport | None = None  # once chunks may be written straight to it
        self._sent = asyncio.get_running_loop().create_future()
        self._sent.set_result(None)
        self._events = 0

    async def send(self, stream: Stream) -> web.StreamResponse:
        pings = asyncio.create_task(self._ping_while_silent())
        try:
            with suppress(ConnectionError):
                await self._response.prepare(self._request)
                if self._response.headers.get(hdrs.TRANSFER_ENCODING) == "chunked":
                    self._transport = self._request.transport
                else:  # in HTTP/1.0, only that ends the reply
                    self._response.force_close()
                await self._send_chunks(stream)
                await self._response.write(self._context.dialect.end_of_stream)
        finally:
            pings.cancel()
        return self._response

    async def _send_chunks(self, stream: Stream) -> None:
        try:
            await stream(self._send_event)
            self._context.status = 200
        except ConnectionError:
            raise
        except Exception as error:  # too late for a status, so the error is an event
            event = self._context.dialect.error_event(self._context.fail(error), self._events)
            await self._send_event(msgspec.json.encode(event))

    def _send_event(self, data: bytes) -> Awaitable[None]:
        if not data.isascii():  # JSON allows these three raw, but clients that use `splitlines` break at them
            data = data.replace(b"\xc2\x85", rb"\u0085")
            data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
        self._events += 1
        event, transport = self._event(data), self._transport
        if not transport or transport.get_write_buffer_size() or transport.is_closing():
            return self._response.write(event)  # which waits for a slow reader, and raises if it has left
        transport.write(b"%x\r\n%b\r\n" % (len(event), event))  # it saves a coroutine and three calls
        return self._sent

    async def _ping_while_silent(self) -> None:
        seen = 0
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(PING_SECONDS)
                # Never behind unsent data: blocked writes share one future, and cancelling this task while
                # it waited would cancel the reply too.
                transport = self._request.transport
                if self._events == seen and transport and not transport.get_write_buffer_size():
                    await self._response.write(b": ping\n\n")
                seen = self._events
