"""A POST, from the first byte of its body to the last of its reply."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import msgspec
from aiohttp import web

from ..generate.llm import AsyncLLM
from .admission import Admission
from .body import parse_body
from .context import HttpContext
from .route import Fragments, Route
from .sse import EventStream
from .upload import receive_body

WRITE_BYTES = 256 << 10


async def serve_post(
    route: Route, llm: AsyncLLM, admission: Admission, request: web.Request, context: HttpContext
) -> web.StreamResponse:
    """The request keeps its ticket until its reply is written, so that a drain waits for that too."""
    with admission.enter(llm.max_body_bytes, context.caller) as ticket:
        data = await receive_body(request, llm.max_body_bytes, ticket, llm.workers.pacer)
        context.ticket, context.body_bytes = ticket, len(data)
        body, held = await parse_body(llm.workers, data, context.caller)
        del data
        ticket.hold_bytes(held)
        if route.uses_engine:
            ticket.hold_sequences(1, 1)  # until it is known how many
        result = await route.handler(llm, body, context)
        body.clear()  # parsed JSON can take many times its size
        if callable(result):
            return await EventStream(request, context).send(result)
        reply = await result if isinstance(result, Awaitable) else result
        del result
        if not isinstance(reply, list):
            reply = [msgspec.json.encode(reply)]
            ticket.hold_reply(len(reply[0]))
        return await send_json(request, reply)


async def send_json(request: web.Request, fragments: Fragments) -> web.StreamResponse:
    size = sum(map(len, fragments))
    if size <= WRITE_BYTES:
        response: web.StreamResponse = web.Response(body=b"".join(fragments), content_type="application/json")
        fragments.clear()
    else:
        headers = {"Content-Type": "application/json", "Content-Length": str(size)}
        response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):
        await response.prepare(request)
        for fragment in fragments:
            for start in range(0, len(fragment), WRITE_BYTES):
                await response.write(fragment[start : start + WRITE_BYTES])
                await asyncio.sleep(0)  # for a client that reads quickly, the write itself never waits
        await response.write_eof()
    return response
