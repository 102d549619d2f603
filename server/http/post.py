"""A POST, from the first byte of its body to the last of its reply."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from ..api.openai.requests import RequestType
from ..api.openai.whole import Fragments
from ..generate.service import Service
from .admission import Admission
from .record import Record
from .sse import EventStream, Stream
from .upload import receive_body

Result = msgspec.Struct | Fragments | Stream
Route = Callable[[Service, dict[str, Any], int, Record], Awaitable[Result]]  # the int is the body's size

TEXT_ONLY = ("/tokenize", "/detokenize", "/v1/encode")  # which ask nothing of the engine
WRITE_BYTES = 256 << 10


async def serve_post(
    route: Route, service: Service, admission: Admission, request: web.Request, record: Record
) -> web.StreamResponse:
    """The request keeps its place until its reply is written, so that a drain waits for that too."""
    with admission.enter(service.max_body_bytes, record.caller) as place:
        record.place = place
        data = await receive_body(request, service.max_body_bytes, place)
        (body, held), size = await service.parse(data, record.caller), len(data)
        del data
        place.hold_bytes(held)
        if request.path not in TEXT_ONLY:
            place.hold_sequences(body)
        result = await route(service, body, size, record)
        body.clear()
        if callable(result):
            return await EventStream(request).send(result, record)
        if not isinstance(result, list):
            result = [msgspec.json.encode(result)]
            place.hold_reply(len(result[0]))
        return await _send(request, result)


async def _send(request: web.Request, fragments: Fragments) -> web.StreamResponse:
    size = sum(map(len, fragments))
    if size <= WRITE_BYTES:
        response: web.StreamResponse = web.Response(body=b"".join(fragments), content_type="application/json")
        fragments.clear()
    else:
        response = web.StreamResponse(
            headers={"Content-Type": "application/json", "Content-Length": str(size)}
        )
    with suppress(ConnectionError):
        await response.prepare(request)
        for fragment in fragments:
            for start in range(0, len(fragment), WRITE_BYTES):
                await response.write(fragment[start : start + WRITE_BYTES])
                await asyncio.sleep(0)  # for a client that reads quickly, the write itself never waits
        await response.write_eof()
    return response


async def answer(
    shape: RequestType, service: Service, body: dict[str, Any], size: int, record: Record
) -> Result:
    """The route of a chat or a completion."""
    reply = await service.accept(body, shape, size, record)
    body.clear()  # parsed JSON can take many times its size
    return reply.stream if reply.streams else await reply.whole()
