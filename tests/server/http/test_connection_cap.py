"""More connections than the server may have open files."""

import asyncio
import resource
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import aiohttp
import pytest

from nybble.server.http import connections
from nybble.server.http.listener import listen, tls_context, url_of
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.served import served

CAP = 8
FLAGS = ("--device", "cpu", "--dtype", "float32")
BODY = {"prompt": "X", "stream": True}
HALF_A_POST = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 99\r\n\r\n{"
UPGRADE = (
    b"GET /v1/ws HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@pytest.mark.skipif(sys.platform != "linux", reason="sets another process's limit")
def test_300_idle_sockets_with_a_limit_of_256_files(tmp_path):
    with served(write_checkpoint(tmp_path), *FLAGS) as server, ExitStack() as sockets:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        idle = [sockets.enter_context(socket.create_connection(address, 60)) for _ in range(300)]
        assert (server.health(), server.health("/metrics")) == (200, 200)
        assert server.post("/v1/completions", prompt="X", max_tokens=1)["usage"]["completion_tokens"] == 1
        assert server.log.count("192 connections are open, so idle ones give way") == 1
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"


@pytest.fixture
async def capped(client, monkeypatch):
    """Opens a port of the same routes that takes CAP connections, and gives its URL."""
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", CAP)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)
    tasks = []
    with listen("127.0.0.1", 0) as listener:

        def capped(tls=None):
            tasks.append(
                asyncio.create_task(client.server.connections.accept(listener, client.runner.server, tls))
            )
            return url_of(listener, "https" if tls else "http")

        yield capped
        tasks[0].cancel()
        await asyncio.wait(tasks)


async def loiter(url, said):
    """Until the server hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(said)
    try:
        with suppress(ConnectionError):
            await reader.read()
    finally:
        writer.close()


async def outlast(crowd, survivors):
    """Wait until all but so many have been hung up on, and end the rest."""
    async with asyncio.timeout(60):
        for _, ended in zip(crowd[survivors:], asyncio.as_completed(crowd), strict=False):
            await ended
    for each in crowd:
        each.cancel()


@pytest.mark.parametrize(
    "said", [b"", b"GET /health HT", b"GET /health HTTP/1.1\r\nHost: h\r\n\r\n", HALF_A_POST, UPGRADE]
)
async def test_idle_connections_give_way_and_busy_ones_never(capped, engine, said):
    url = capped()
    engine.say(b"a", finish=None)
    async with aiohttp.ClientSession(url) as session, session.ws_connect("/v1/ws") as websocket:
        await websocket.send_json({"id": 0, "type": "completions", "body": BODY})
        stream = await session.post("/v1/completions", json=BODY)
        generations = [await engine.started.get() for _ in range(2)]
        crowd = [asyncio.create_task(loiter(url, said)) for _ in range(2 * CAP)]
        await outlast(crowd, CAP - 2)
        assert (await session.get("/health")).status == 200
        assert not any(generation.cancelled.is_set() for generation in generations)
        stream.close()


async def test_probes_get_through_when_requests_have_taken_all_that_they_may(capped, engine, caplog):
    engine.say(b"a", finish=None)
    async with aiohttp.ClientSession(capped()) as session:
        streams = [await session.post("/v1/completions", json=BODY) for _ in range(CAP + 1)]
        assert [stream.status for stream in streams] == [200] * (CAP - 1) + [429] * 2
        assert (await session.get("/health")).status == 200
        assert "7 connections are busy" in caplog.text
        streams[0].close()
        await engine.started.get_nowait().cancelled.wait()
        assert (await session.post("/v1/completions", json=BODY)).status == 200


async def test_a_handshake_that_never_comes_gives_way(capped, tmp_path):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", tmp_path / "c", "-keyout", tmp_path / "k"]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    url = capped(tls_context(tmp_path / "c", tmp_path / "k"))
    await loiter(url, b"this is not TLS\r\n\r\n")
    await outlast([asyncio.create_task(loiter(url, b"")) for _ in range(2 * CAP)], CAP)
    async with aiohttp.ClientSession(url) as session:
        trust = ssl.create_default_context(cafile=tmp_path / "c")
        assert (await session.get("/health", ssl=trust)).status == 200
