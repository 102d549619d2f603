"""Receives a request's body, within limits on its size and on the time that it takes."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterable, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..generate.errors import RequestError
from ..limits import BODY_BYTES_PER_SECOND, BODY_SECONDS
from ..pacer import Pacer
from .admission import QueueTicket

_ANY_WRAPPER = zlib.MAX_WBITS | 32  # gzip's or zlib's
Admit = Callable[[int], Awaitable[None]]


async def receive_body(request: web.Request, limit: int, ticket: QueueTicket, pacer: Pacer) -> bytes:
    """Decompressed here: aiohttp would inflate all of a body that had been refused, only to drop it."""

    async def admit(size: int) -> None:
        check_size(size, limit)
        ticket.hold_bytes(size)
        await pacer.spend(ticket.caller + b"upload", (size - len(buffer)) // 128)

    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise RequestError("The Content-Encoding must be gzip or deflate, or absent.", status=415)
    check_size(request.content_length or 0, limit)
    try:
        if request.content.is_eof():  # as for most, which need no timer
            data = request.content.read_nowait()
        else:
            await read_in_time(request.content.iter_any(), buffer := bytearray(), admit)
            data = bytes(buffer)
            buffer.clear()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise RequestError("The body is cut short, or its chunks are malformed.") from None
    check_size(len(data), limit)
    if encoding not in ("", "identity"):
        data = await asyncio.to_thread(_inflate, data, limit)
    ticket.hold_bytes(len(data))
    return data


async def read_in_time(chunks: AsyncIterable[bytes], data: bytearray, admit: Admit) -> None:
    """Read a body into `data`. `admit` is told each size that it is about to reach, and may raise."""
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timer:
            async for chunk in chunks:
                await admit(len(data) + len(chunk))
                data += chunk
                timer.reschedule(deadline + len(data) / BODY_BYTES_PER_SECOND)
    except TimeoutError:
        allowed = f"{BODY_SECONDS:g} s, and a second more for each {BODY_BYTES_PER_SECOND} bytes"
        raise RequestError(f"The body came too slowly. It has {allowed}.", status=408) from None


def _inflate(data: bytes, limit: int) -> bytes:
    for wrapper in (_ANY_WRAPPER, -zlib.MAX_WBITS):  # some clients' "deflate" has none
        inflater = zlib.decompressobj(wrapper)
        try:
            plain = inflater.decompress(data, limit + 1)
        except zlib.error:
            continue
        check_size(len(plain), limit)
        if inflater.eof and not inflater.unused_data:
            return plain
    raise RequestError("The body is cut short, or does not match its Content-Encoding.")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(f"The body is larger than the limit of {limit} bytes.", status=413)
