"""The server stops accepting while a connection opens. This needs the event loop that it really runs on."""

import asyncio
import socket

import uvloop
from aiohttp import web

from nybble.server.http.connections import Connections


async def stop_after(passes):
    """Of the event loop. Returns the reply, which is written only once accepting has stopped."""
    stopped = asyncio.Event()

    async def handler(request):
        await stopped.wait()
        return web.Response(text="late")

    app = web.Application()
    app.router.add_get("/", handler)
    await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
        accepting = asyncio.create_task(Connections().accept(listener, runner.server, None))
        for _ in range(passes):
            await asyncio.sleep(0)
        accepting.cancel()
        await asyncio.wait([accepting])
    stopped.set()
    try:
        return await asyncio.wait_for(reader.read(), 60)
    except ConnectionResetError:
        return b""
    finally:
        writer.close()
        await runner.cleanup()


def test_a_connection_is_answered_or_closed_and_nothing_is_logged(caplog):
    replies = [uvloop.run(stop_after(passes)) for passes in range(20)]
    assert not caplog.text
    assert {reply[-4:] for reply in replies} == {b"", b"late"}
