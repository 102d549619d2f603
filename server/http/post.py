"""A POST, from the first byte of its body to the last of its reply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from .admission import Admission
from .body import read_object
from .record import Record
from .requests import RequestType
from .service import Service
from .sse import EventStream, Stream
from .upload import receive_body

Result = msgspec.Struct | Stream
Route = Callable[[Service, dict[str, Any], int, Record], Awaitable[Result]]  # the int is the body's size

TEXT_ONLY = ("/tokenize", "/detokenize", "/v1/encode")  # which ask nothing of the engine


async def serve_post(
    route: Route, service: Service, admission: Admission, request: web.Request, record: Record
) -> web.StreamResponse:
    """The request keeps its place until its reply is written, so that a drain waits for that too."""
    with admission.enter(service.max_body_bytes) as place:
        data = await receive_body(request, service.max_body_bytes, place)
        body, size = read_object(data), len(data)
        del data
        if request.path not in TEXT_ONLY:
            place.hold_sequences(body)
        result = await route(service, body, size, record)
        if callable(result):
            return await EventStream(request).send(result, record)
        response = web.Response(body=msgspec.json.encode(result), content_type="application/json")
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
        return response


async def answer(
    shape: RequestType, service: Service, body: dict[str, Any], size: int, record: Record
) -> Result:
    """The route of a chat or a completion."""
    reply = await service.accept(body, shape, size, record)
    body.clear()  # parsed JSON can take many times its size
    return reply.stream if reply.request.stream else await reply.whole()
