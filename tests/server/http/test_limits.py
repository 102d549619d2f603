"""The queue, the drain, and bodies that are large, deep, compressed or slow."""

import asyncio
import gzip
import io
import json
import tracemalloc
import zlib
from contextlib import asynccontextmanager

import aiohttp
import pytest

from nybble.server.engine.ipc.messages import Output, Token
from nybble.server.http import admission, server, upload

BODY = {"prompt": "X"}
DATA = json.dumps(BODY).encode()
LAST = Output(0, (Token(33, 0.0),), finish="length")
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
async def queue(client):
    """It must be empty again after every test."""
    queue = client.server.admission
    yield queue
    await until(lambda: not queue.tickets)
    assert (queue.sequences.total, queue.bytes.total, queue.reply_bytes.total) == (0, 0, 0)


@asynccontextmanager
async def raw(client, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(client.url.rpartition(":")[2]))
    writer.write(data)
    try:
        async with asyncio.timeout(60):
            yield reader, writer
    finally:
        writer.close()


async def over_websocket(connection, body):
    await connection.send_json({"id": 0, "type": "completions", "body": body})
    return (await connection.receive_json())["body"]


async def test_the_queue_counts_sequences_and_refuses_before_tokenizing(client, engine, queue, own_tokenizer):
    queue.max_sequences = 7
    engine.say(b"", None)
    async with client.post({"prompt": ["X", "Y"], "n": 3.0, "stream": True}):
        encode, own_tokenizer.encode = own_tokenizer.encode, None
        for body in (BODY | {"n": 2}, {"prompt": [[1], [2]]}):
            async with client.post(body) as refused:
                assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
                assert (await refused.json())["error"]["code"] == "queue_full"
        async with client.session.ws_connect("/v1/ws") as connection:
            assert (await over_websocket(connection, BODY | {"n": 2}))["error"]["code"] == "queue_full"
        own_tokenizer.encode = encode

        async with client.post({"prompt": [1, 2, 3], "stream": True}) as last:
            assert (last.status, queue.sequences.total) == (200, 7)
            assert (await client.session.post("/generate", json=BODY)).status == 429
            assert (await client.session.post("/tokenize", json=BODY)).status == 200
            assert (await client.session.get("/ready")).status == 200
    await until(lambda: not queue.sequences.total)
    engine.say(b"ok")
    assert len((await client.plain(BODY | {"n": 7}))["choices"]) == 7
    assert "Split it" in (await client.plain(BODY | {"n": 8}, 400))["error"]["message"]


async def test_the_queue_bounds_the_bytes_of_bodies_even_as_they_arrive(client, engine, queue, monkeypatch):
    monkeypatch.setattr(admission, "QUEUE_BYTES", 10_000)
    monkeypatch.setattr(admission, "QUEUE_BODIES", 0)
    engine.say(b"", None)
    waiting = BODY | {"user": "x" * 3000, "stream": True}
    async with raw(client, HEAD + b"Content-Length: 9000\r\n\r\n" + b" " * 4500) as (reader, writer):
        await until(lambda: queue.bytes.total == 4500)
        async with client.post(waiting | {"n": 128}) as accepted:  # its choices share its prompt
            assert accepted.status == 200
            assert "10000 bytes" in (await client.plain(waiting, 429))["error"]["message"]
            writer.write(b" " * 2000)
            assert b" 429 " in await reader.readline()
    await until(lambda: not queue.bytes.total)
    async with client.post(waiting | {"user": "," * 3000}) as accepted:  # no retry could make more room
        assert accepted.status == 200


async def test_an_idle_websocket_keeps_nothing_of_its_last_message(client, queue):
    async with client.session.ws_connect("/v1/ws") as connection:
        tracemalloc.start()
        try:
            await over_websocket(connection, BODY | {"padding": "x" * (2 << 20)})
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept < 1 << 20


async def test_a_drain_lets_open_requests_end_and_takes_no_more(client, engine, queue):
    engine.say(b"", None)
    async with client.session.ws_connect("/v1/ws") as idle:
        running = asyncio.create_task(client.plain(BODY))
        generation = await engine.started.get()
        drained = asyncio.create_task(queue.drain())
        await until(lambda: queue.draining)

        async with client.post(BODY) as refused:
            assert (refused.status, refused.headers["Connection"]) == (503, "close")
        assert "stopping" in (await over_websocket(idle, BODY))["error"]["message"]
        with pytest.raises(aiohttp.WSServerHandshakeError, match="503"):
            await client.session.ws_connect("/v1/ws")
        statuses = [(await client.session.get(path)).status for path in ("/ready", "/health", "/metrics")]
        assert statuses == [503, 200, 200] and not drained.done()

        generation.outputs.put_nowait(LAST)
        await asyncio.wait_for(drained, 60)
        assert (await running)["choices"][0]["text"] == "!"


async def test_both_probes_fail_while_the_engine_is_in_doubt(client, engine):
    for engine.health_error, status in (("it does not respond", 503), (None, 200)):
        assert [(await client.session.get(path)).status for path in ("/health", "/ready")] == [status] * 2


@pytest.mark.parametrize(
    ("encoding", "data", "status"),
    [
        pytest.param("gzip", gzip.compress(DATA), 200, id="gzip"),
        pytest.param("Deflate", zlib.compress(DATA), 200, id="zlib"),
        pytest.param("deflate", zlib.compress(DATA, wbits=-15), 200, id="bare deflate"),
        pytest.param("identity", DATA, 200, id="identity"),
        pytest.param("gzip", DATA, 400, id="not compressed"),
        pytest.param("gzip", gzip.compress(DATA)[:-4], 400, id="cut"),
        pytest.param("gzip", gzip.compress(DATA)[:-8] + bytes(8), 400, id="checksum"),
        pytest.param("gzip", gzip.compress(DATA) + b"more", 400, id="trailing"),
        pytest.param("gzip", gzip.compress(DATA + b" " * (5 << 20), 1), 413, id="large once inflated"),
        pytest.param("br", DATA, 415, id="brotli"),
    ],
)
async def test_compressed_bodies(client, queue, caplog, encoding, data, status):
    response = await client.session.post("/v1/completions", data=data, headers={"Content-Encoding": encoding})
    assert (response.status, "error" in await response.json()) == (status, status != 200)
    await client.plain(BODY)
    assert not caplog.records


async def test_a_large_body_is_refused_before_it_has_come(client, queue):
    client.server.llm.max_body_bytes = 1000
    for rest in (
        b"Content-Length: 1001\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nFFFF\r\n" + bytes(1001),
    ):
        async with raw(client, HEAD + rest) as (reader, _):
            assert b" 413 " in await reader.readline()
    assert (await client.session.post("/v1/completions", data=DATA.ljust(1000))).status == 200


@pytest.mark.parametrize(("levels", "status"), [(256, 200), (257, 400)])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
async def test_nesting(client, levels, status, opening, closing):
    deep = opening * (levels - 1) + "0" + closing * (levels - 1)
    data = f'{{"prompt": "{"[" * 300}", "unknown": {deep}}}'
    assert (await client.session.post("/v1/completions", data=data)).status == status


@pytest.mark.parametrize(
    ("item", "count", "words"),
    [
        (0, 4 << 20, "commas and quotes"),
        ([], 1 << 18, "arrays and objects"),
        ('"' + "[" * 64 + "\\", 8192, None),
    ],
)
async def test_the_values_in_a_body_are_bounded_whatever_its_size(client, item, count, words):
    llm = client.server.llm
    llm.max_body_bytes = 64 << 20
    data = json.dumps(BODY | {"a": "\\", "unknown": "*"}).replace(
        '"*"', f"[{(json.dumps(item) + ',') * count}0]"
    )
    response = await client.session.post("/v1/completions", data=io.BytesIO(data.encode()))
    assert response.status == (413 if words else 200) and (words or "ok") in await response.text()


async def test_a_slow_body_has_a_deadline_which_its_bytes_put_off(client, queue, monkeypatch):
    monkeypatch.setattr(upload, "BODY_SECONDS", 0.1)
    monkeypatch.setattr(upload, "BODY_BYTES_PER_SECOND", 100)
    head = HEAD + b"Content-Length: %d\r\n\r\n" % (6000 + len(DATA))
    async with raw(client, head + b" " * 6000) as (steady, writer), raw(client, head + b" ") as (slow, _):
        assert b" 408 " in await slow.readline()
        await asyncio.sleep(0.2)
        writer.write(DATA)
        assert b" 200 " in await steady.readline()


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(server, "HEADER_SECONDS", 0.3)


async def test_slow_headers_have_a_deadline_and_a_slow_answer_has_none(short_patience, client, engine):
    engine.say(b"", None)
    running = asyncio.create_task(client.plain(BODY))
    generation = await engine.started.get()
    for sent in (b"", HEAD, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" + HEAD):
        async with raw(client, sent) as (reader, _):
            assert (await reader.read()).count(b"HTTP/1.1") == sent.count(b"GET")
    generation.outputs.put_nowait(LAST)
    await running


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(HEAD + b"Bad Header\r\n\r\n", id="header"),
        pytest.param(HEAD + b"Long: " + b"x" * 9000 + b"\r\n\r\n", id="long header"),
        pytest.param(HEAD + b"Transfer-Encoding: chunked\r\n\r\nnot a size\r\n", id="chunk"),
    ],
)
async def test_malformed_http_is_a_400_and_logs_nothing(client, queue, caplog, data):
    async with raw(client, data) as (reader, _):
        assert b" 400 " in await reader.readline()
    assert not caplog.records
