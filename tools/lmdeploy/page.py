"""`serve gradio URL`: the chat page on a port of its own, in front of a server that runs elsewhere."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import partial

import aiohttp
import click
from aiohttp import web

from ...server.generate.errors import RequestError
from ...server.http.access import Access
from ...server.http.listener import listen, url_of
from ...server.page.files import add_page
from ..chat_remote import CONNECT_SECONDS, server_root
from ..serve import allow_origins_flag

log = logging.getLogger(__name__)

# All that the page calls.
FORWARDED = {"/v1/models": "GET", "/metrics": "GET", "/v1/chat/completions": "POST"}
MAX_BODY_BYTES = 16 << 20


@click.command(hidden=True)
@click.argument("url")
@click.option("--host", default="127.0.0.1", help="Address to listen on. 0.0.0.0 is open to the network.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 takes any free port.")
@allow_origins_flag
def page(url: str, host: str, port: int, allow_origins: list[str]) -> None:
    """Serve the chat page for the server at URL. A nybble server has its own, at /."""
    root = server_root(url)
    with listen(host, port) as listener:
        log.info("the chat page for %s is at %s", root, url_of(listener))
        settings = {"handler_cancellation": True, "shutdown_timeout": 1, "access_log": None, "print": None}
        access = Access(origins=allow_origins, host=host)
        web.run_app(_application(root, access), sock=listener, **settings)  # type: ignore[arg-type]


async def _application(root: str, access: Access) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
    session = aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0))
    app.on_cleanup.append(lambda _: session.close())
    add_page(app.router)
    for path, method in FORWARDED.items():
        app.router.add_route(method, path, partial(_forward, access, session, root + path))
    return app


async def _forward(
    access: Access, session: aiohttp.ClientSession, url: str, request: web.Request
) -> web.StreamResponse:
    try:
        access.check_origin(request)  # the server sees only us, so it cannot
    except RequestError as error:
        return web.json_response({"error": {"message": str(error)}}, status=error.status)
    names = ("Authorization", "Content-Type")
    headers = {name: request.headers[name] for name in names if name in request.headers}
    body = await request.read()
    try:
        answer = await session.request(request.method, url, data=body, headers=headers, allow_redirects=False)
    except aiohttp.ClientError as error:
        return web.json_response({"error": {"message": f"{url} cannot be reached: {error}"}}, status=502)
    # The page needs no type to read it by, and with this one a browser never runs what comes through.
    inert = {"Content-Type": "text/plain", "X-Content-Type-Options": "nosniff"}
    response = web.StreamResponse(status=answer.status, headers=inert)
    with suppress(aiohttp.ClientError, ConnectionError):  # the page notices a stream that is cut short
        async with answer:
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
    return response
