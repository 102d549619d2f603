"""Events go straight to the transport, which must not cost a stream its back-pressure or its order."""

import asyncio

import aiohttp
from aiohttp import web

from nybble.server.api.openai.errors import OPENAI
from nybble.server.http.context import HttpContext
from nybble.server.http.sse import EventStream
from nybble.tools.dev.front import served

EVENTS = [b"%d" % number * 16_000 for number in range(1000)]  # far more than a socket's buffers hold


async def test_a_stream_waits_for_its_reader():
    unsent = []

    async def handler(request):
        async def stream(send):
            for event in EVENTS:
                await send(event)
                unsent.append(request.transport.get_write_buffer_size())

        return await EventStream(request, HttpContext("GET", "/", None, OPENAI, b"")).send(stream)

    app = web.Application()
    app.router.add_get("/", handler)
    async with asyncio.timeout(60), served(web.AppRunner(app)) as port, aiohttp.ClientSession() as session:
        received = await (await session.get(f"http://127.0.0.1:{port}/")).read()
    assert received.split()[1::2] == [*EVENTS, b"[DONE]"]
    assert 0 < max(unsent) < 1 << 20
