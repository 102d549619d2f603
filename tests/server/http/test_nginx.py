"""deploy/nginx.conf in a real nginx. The engine gives a token only once the last has reached the client."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import pytest

from nybble.server.engine.ipc.messages import Output, Token

EXAMPLE = Path(__file__).parents[3] / "deploy/nginx.conf"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
BODY = {"prompt": "a", "max_tokens": 100}
TEMPORARY = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture
def proxy(client, engine, tmp_path):
    """A session with an nginx that runs the example on a free port, after the given replacements."""
    if not NGINX:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("nginx is not installed")
    engine.say(b"", finish=None)

    @asynccontextmanager
    async def proxy(*changes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address, site = f"127.0.0.1:{probe.getsockname()[1]}", EXAMPLE.read_text()
        ports = [("127.0.0.1:8080", address), ("127.0.0.1:23333", client.url.removeprefix("http://"))]
        for old, new in (*ports, *changes):
            assert site.count(old) == 1
            site = site.replace(old, new)
        paths = "".join(f"{kind}_temp_path {kind};" for kind in TEMPORARY)
        main = "daemon off; master_process off; pid pid; error_log stderr; events {}"
        (tmp_path / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{site} }}")
        nginx = subprocess.Popen([NGINX, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"])
        try:
            while not (tmp_path / "pid").exists():  # which it writes once it listens
                assert nginx.poll() is None
                await asyncio.sleep(0.01)
            async with aiohttp.ClientSession(f"http://{address}", timeout=client.session.timeout) as session:
                yield session, f"http://{address}"
        finally:
            nginx.kill()
            nginx.wait()

    return proxy


async def in_lockstep(engine, receive, seconds=60):
    generation = await asyncio.wait_for(engine.started.get(), 60)
    for letter in "xyz":
        generation.outputs.put_nowait(Output(0, (Token(ord(letter), -1.0, ()),)))
        try:
            chunk = await asyncio.wait_for(receive(), seconds)
        except TimeoutError:
            raise AssertionError(f"the token {letter} was held back") from None
        assert chunk["choices"][0]["text"] == letter
    return generation


async def events_in_lockstep(session, engine, seconds=60):
    """Hangs up at the end."""
    posted = asyncio.ensure_future(session.post("/v1/completions", json=BODY | {"stream": True}))

    async def receive():
        event = await (await posted).content.readuntil(b"\n\n")
        return json.loads(event.removeprefix(b"data: "))

    generation = await in_lockstep(engine, receive, seconds)
    (await posted).close()
    return generation


async def test_events_pass_one_by_one_and_a_hang_up_reaches_the_engine(proxy, engine):
    # The server's own header would turn buffering off, whatever the example said.
    async with proxy(("gzip off;", "gzip off; proxy_ignore_headers X-Accel-Buffering;")) as (session, _):
        generation = await events_in_lockstep(session, engine)
        await asyncio.wait_for(generation.cancelled.wait(), 60)


async def test_an_nginx_that_buffers_fails_that_check(proxy, engine):
    """Under HTTP/1.1, nginx passes each chunk on even with buffering on."""
    buffering = ("proxy_buffering off;", "proxy_buffering on; proxy_ignore_headers X-Accel-Buffering;")
    async with proxy(buffering, ("version 1.1", "version 1.0")) as (session, _):
        with pytest.raises(AssertionError, match="held back"):
            await events_in_lockstep(session, engine, seconds=1)


async def test_the_chat_pages_websocket_passes_one_by_one(proxy, engine):
    async with proxy() as (session, url), session.ws_connect("/v1/ws", origin=url) as websocket:

        async def receive():
            return (await websocket.receive_json())["body"]

        await websocket.send_json({"id": "a", "type": "completions", "body": BODY})
        await in_lockstep(engine, receive)


@pytest.mark.parametrize(
    "change", [("Upgrade $http_upgrade", 'Upgrade ""'), ("Host $http_host", "Host $host")]
)
async def test_the_websocket_needs_each_header(proxy, change):
    async with proxy(change) as (session, url):
        with pytest.raises(aiohttp.WSServerHandshakeError):
            await session.ws_connect("/v1/ws", origin=url)


async def test_a_large_body_reaches_the_server(proxy, engine):
    engine.say(b"ok")
    padded = json.dumps(BODY).ljust(2 << 20)
    async with proxy() as (session, _), session.post("/v1/completions", data=padded) as response:
        assert (await response.json())["choices"][0]["text"] == "ok"
