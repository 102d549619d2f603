"""Clients that wait, leave, stall, or share a WebSocket."""

import asyncio
import gc
import json
import socket
import sys
import weakref

import aiohttp
import openai
import pytest

from nybble.server.engine.ipc.messages import Output, Token
from nybble.server.http import listener, sse, websocket

BODY = {"prompt": "X"}
FLOOD = BODY | {"logprobs": 20, "stream": True}
LAST = Output(0, (Token(33, 0.0),), finish="length")


def ask(request_id, body=BODY):
    return {"id": request_id, "type": "completions", "body": body}


async def cancelled(generation):
    await asyncio.wait_for(generation.cancelled.wait(), 60)


def flood(engine):
    """About 12 MB with FLOOD, which is more than the sockets between us will hold."""
    engine.say(b"x" * 15_000, None, together=15_000, top=tuple((128 + n, -1 / 3) for n in range(20)))


def post_without_reading(client, body):
    data = json.dumps(body).encode()
    raw = socket.create_connection(("127.0.0.1", int(client.url.rpartition(":")[2])))
    raw.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    return raw


@pytest.mark.parametrize("said", [b"", b"abc"], ids=["queued", "decoding"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_lost_client_cancels_its_work(client, engine, caplog, said, stream):
    engine.say(said, None)
    with post_without_reading(client, BODY | {"stream": stream}):
        generation = await engine.started.get()
        assert not generation.cancelled.is_set()
    await cancelled(generation)
    assert not caplog.records


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(listener, "STALLED_READER_SECONDS", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="the deadline is Linux's")
async def test_a_client_that_stops_reading_is_dropped(short_patience, client, engine, caplog):
    flood(engine)
    with post_without_reading(client, FLOOD):
        generation = await engine.started.get()
        engine.say(b"ok")
        assert (await client.plain(BODY))["choices"][0]["text"] == "ok"
        await cancelled(generation)
    assert not caplog.records


async def test_a_waiting_stream_is_kept_alive_through_proxies(client, engine, monkeypatch):
    monkeypatch.setattr(sse, "PING_SECONDS", 0.01)
    engine.say(b"", None)
    async with client.post(BODY | {"stream": True}) as response:
        assert response.content_type == "text/event-stream"
        assert (response.headers["Cache-Control"], response.headers["X-Accel-Buffering"]) == (
            "no-cache",
            "no",
        )
        assert await response.content.readuntil(b"\n\n") == b": ping\n\n"
        (await engine.started.get()).outputs.put_nowait(LAST)
        assert (await response.read()).endswith(b"}\n\ndata: [DONE]\n\n")


async def test_requests_on_a_websocket_are_independent(client, engine):
    engine.say(b"", None)
    async with client.session.ws_connect("/v1/ws") as connection:
        for request_id in ("first", 2, "third"):
            await connection.send_json(ask(request_id))
        first, second, third = [await engine.started.get() for _ in range(3)]

        second.outputs.put_nowait(LAST)
        chunk = await connection.receive_json()
        assert (chunk["id"], chunk["type"], chunk["body"]["choices"][0]["text"]) == (2, "chunk", "!")
        assert await connection.receive_json() == {"id": 2, "type": "done"}

        for request_id in (2, "unknown", "first"):
            await connection.send_json({"id": request_id, "type": "cancel"})
        assert await connection.receive_json() == {"id": "first", "type": "done"}
        await cancelled(first)

        await connection.send_json(ask("first"))  # the id is free again
        (await engine.started.get()).outputs.put_nowait(Output(0, finish="error", error="broken"))
        error = await connection.receive_json()
        assert (error["id"], error["type"], error["body"]["error"]["message"]) == ("first", "error", "broken")
        assert not third.cancelled.is_set()
    await cancelled(third)


async def test_cancelling_behind_a_slow_reader_spares_the_other_requests(client, engine):
    flood(engine)
    async with client.session.ws_connect("/v1/ws") as connection:
        await connection.send_json(ask("a", FLOOD))
        await connection.send_json(ask("b", FLOOD))
        a, b = await engine.started.get(), await engine.started.get()
        await asyncio.sleep(0.5)  # for the sockets to fill
        await connection.send_json({"id": "a", "type": "cancel"})
        await cancelled(a)
        b.outputs.put_nowait(LAST)
        text, done = "", set()
        while len(done) < 2:
            message = await connection.receive_json(timeout=60)
            assert message["id"] not in done
            if message["type"] == "done":
                done.add(message["id"])
            elif message["id"] == "b":
                text += message["body"]["choices"][0]["text"]
    assert text == "x" * 15_000 + "!"


@pytest.mark.parametrize(
    ("message", "request_id", "words"),
    [
        ("{", None, "not valid JSON"),
        ("[]", None, "JSON object"),
        (ask(None), None, "`id`"),
        (ask(True), None, "`id`"),
        (ask("x" * 257), None, "`id`"),
        (ask("open"), None, "still open"),
        (ask("a") | {"type": ["embeddings"]}, "a", "`type`"),
        (ask("a", None), "a", "`body`"),
        (ask("a", {"prompt": [320]}), "a", "vocabulary"),
    ],
)
async def test_a_bad_message_harms_no_other(client, engine, message, request_id, words):
    engine.say(b"", None)
    async with client.session.ws_connect("/v1/ws") as connection:
        await connection.send_json(ask("open"))
        await connection.send_str(message if isinstance(message, str) else json.dumps(message))
        error = await connection.receive_json()
        assert (error["id"], error["type"]) == (request_id, "error")
        assert words in error["body"]["error"]["message"]
        (await engine.started.get()).outputs.put_nowait(LAST)
        assert [(await connection.receive_json())["type"] for _ in range(2)] == ["chunk", "done"]


async def test_the_limits_of_a_websocket(client, engine, monkeypatch):
    monkeypatch.setattr(websocket, "MAX_OPEN_REQUESTS", 1)
    client.server.llm.max_body_bytes = 1000
    engine.say(b"", None)
    async with client.session.ws_connect("/v1/ws") as connection:
        await connection.send_bytes(json.dumps(ask("a")).encode())
        await connection.send_json(ask("b"))
        error = await connection.receive_json()
        assert error["id"] == "b" and "at most 1 " in error["body"]["error"]["message"]
        await connection.send_str(" " * 1001)
        assert (await connection.receive()).data == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
    await cancelled(await engine.started.get())


async def test_nothing_is_kept_of_a_websocket_that_was_dropped(client, engine):
    engine.say(b"a", None)
    socket = await client.session.ws_connect("/v1/ws")
    await socket.send_json({"id": 0, "type": "completions", "body": {"prompt": "X"}})
    generation = await engine.started.get()
    (theirs,) = (weakref.ref(each._socket) for each in client.server._websockets)
    socket._conn.transport.abort()
    await generation.cancelled.wait()
    for _ in range(20):
        await asyncio.sleep(0)
    gc.collect()
    assert theirs() is None


async def test_a_client_lost_during_a_blocked_write_is_no_fault(client, engine, caplog):
    flood(engine)
    with post_without_reading(client, FLOOD):
        generation = await engine.started.get()
        (connection,) = client.runner.server.connections
        while not connection.writing_paused:
            await asyncio.sleep(0.01)
    await cancelled(generation)
    await asyncio.sleep(0.01)
    assert not caplog.records and not client.server.admission.tickets


async def test_a_websocket_is_not_compressed_and_must_answer_pings(client, engine, monkeypatch):
    monkeypatch.setattr(websocket, "HEARTBEAT_SECONDS", 0.2)
    engine.say(b"", None)
    async with client.session.ws_connect("/v1/ws", compress=15, autoping=False) as connection:
        await connection.send_json(ask("a"))
        assert not connection.compress
        assert (await connection.receive(timeout=60)).type is aiohttp.WSMsgType.PING
        await cancelled(await engine.started.get())


async def test_the_official_client_retries_a_full_queue_and_not_a_bad_request(client, engine):
    statuses, queue = [], client.server.admission

    async def saw(response):
        statuses.append(response.status_code)
        queue.sequences.total = 0

    http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [saw]})
    async with openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="none", http_client=http) as official:
        queue.sequences.total = 2 * queue.max_sequences
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "X"}]}
        assert (await official.chat.completions.create(**chat)).choices[0].message.content == "ok"
        with pytest.raises(openai.BadRequestError):
            await official.chat.completions.create(**chat, max_tokens=10**6)
    assert statuses == [429, 200, 400]
