"""A real server under a crowd, a long prompt, or SIGTERM."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from collections import Counter

import aiohttp
import pytest

from nybble.server.http.listener import allow_open_files
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.ranks import is_alive
from support.served import served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the engine's process in /proc")

FLAGS = ("--device", "cpu", "--kv-tokens", "65536")
ENDLESS = {"prompt": "X", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
SHORT = {"prompt": "X", "max_tokens": 2, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


@pytest.fixture
def server(model):
    """A new one for each test, since they count its log's lines and its queue's places."""
    with served(model, *FLAGS, "--max-queue", "64") as server:
        yield server


def session_with(server):
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0))


async def test_2048_clients_at_once(server):
    if allow_open_files() < 4096:
        pytest.skip("too few files may be open")
    solo = server.post("/v1/completions", **SHORT)["choices"]
    async with session_with(server) as session:
        responses = await asyncio.gather(
            *(session.post("/v1/completions", json=ENDLESS) for _ in range(2048))
        )
        outcomes = Counter((response.status, response.headers.get("Retry-After")) for response in responses)
        assert outcomes == {(200, None): 64, (429, "1"): 2048 - 64}
        assert (server.health(), server.health("/ready")) == (200, 200)
        for response in responses:
            response.close()
    server.wait_until(lambda: server.log.count(" 499 ") == 64)
    assert server.post("/v1/completions", **SHORT)["choices"] == solo


async def test_a_stream_flows_while_a_long_prompt_is_read(server):
    """The prompt takes eleven steps, and the stream has a token in each."""
    body = ENDLESS | {"return_token_ids": True}
    async with session_with(server) as session, session.post("/v1/completions", json=body) as stream:
        long = await session.post("/v1/completions", json={"prompt": [1] * 2600, "stream": True})
        answered, tokens = asyncio.create_task(long.content.readline()), 0
        while not answered.done():
            if event := (await stream.content.readline()).strip():
                tokens += len(json.loads(event[6:])["choices"][0]["token_ids"])
        assert tokens >= 6 and b"choices" in answered.result()
        long.close()


async def test_sigterm_drains(model):
    """The server exits as soon as its last request has ended, and an idle WebSocket does not hold it."""
    with served(model, *FLAGS, "--grace-period", "600") as server:
        family = server.family()
        async with session_with(server) as session, session.ws_connect("/v1/ws") as idle:
            endless = await session.post("/v1/completions", json=ENDLESS)
            finite = await session.post("/v1/completions", json=ENDLESS | {"max_tokens": 200})
            for _ in range(2):  # as `timeout` does, which signals its child and then its group
                server.process.terminate()
                server.wait_until(lambda: server.health("/ready") == 503)
            assert (await session.post("/v1/completions", json=SHORT)).status == 503

            *_, event, done = filter(None, (await finite.text()).splitlines())
            assert (json.loads(event[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
            assert server.health() == 200
            endless.close()
            assert (await idle.receive()).data == aiohttp.WSCloseCode.GOING_AWAY
        assert server.exit_status() == 0 and not any(map(is_alive, family))


@pytest.mark.parametrize(
    "how", ["the grace period ends", pytest.param("Ctrl-C", marks=pytest.mark.exhaustive)]
)
async def test_what_is_left_of_a_drain_gets_an_error(model, how):
    with served(model, *FLAGS, "--grace-period", "600" if how == "Ctrl-C" else "1") as server:
        async with session_with(server) as session:
            stream = await session.post("/v1/completions", json=ENDLESS)
            began = time.monotonic()
            server.process.terminate()
            if how == "Ctrl-C":
                server.wait_until(lambda: "stopping" in server.log)
                server.process.send_signal(signal.SIGINT)
            *_, event, _ = filter(None, (await stream.text()).splitlines())
        assert "shut down" in json.loads(event[6:])["error"]["message"]
        assert how == "Ctrl-C" or time.monotonic() > began + 1
        assert server.exit_status() == 0


@pytest.mark.exhaustive
def test_neither_a_stalled_reader_nor_a_frozen_engine_holds_up_the_exit(model):
    with served(model, *FLAGS, "--grace-period", "1") as server:
        family = server.family()
        with server.open("/v1/completions", ENDLESS | {"logprobs": 20, "n": 32}):

            def sent():
                with server.open("/metrics") as response:
                    return re.search(rb"generation_tokens_total\S* (\S+)", response.read())[1]

            before = None
            while (now := sent()) != before:  # until the sockets are full
                before = now
                time.sleep(2)
            os.kill(min(family), signal.SIGSTOP)
            began = time.monotonic()
            server.process.terminate()
            assert server.exit_status() == 0 and not any(map(is_alive, family))
            assert time.monotonic() < began + 1 + 5 and "Traceback" not in server.log
