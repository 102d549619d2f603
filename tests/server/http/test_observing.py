"""/metrics, the log, and the routes that only look at tokens."""

import asyncio
import logging
import re

import pytest
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from nybble import __version__
from nybble.server.api.responses.store import NAME_VARIABLE
from nybble.server.api.routes import make_server
from nybble.server.engine.ipc.messages import Output, Stats, Token
from nybble.server.http.access import Access

SECRET = {"messages": [{"role": "user", "content": "SECRET"}]}


async def scrape(client):
    """By name, with any label of its own after it."""
    samples = {}
    for family in text_string_to_metric_families(await (await client.session.get("/metrics")).text()):
        for name, labels, value, *_ in family.samples:
            if name.startswith("vllm:"):
                assert (labels.pop("model_name"), labels.pop("engine")) == ("tiny", "0")
                samples[" ".join([name.removeprefix("vllm:"), *labels.values()])] = value
    return samples


async def test_the_engines_state_under_the_names_that_gateways_read(client, engine):
    engine.stats = Stats(2, 3, 0.25, cache_queries=7, cache_hits=5, preemptions=1, drafted=9, accepted=6)
    wanted = {
        "num_requests_running": 2,
        "num_requests_waiting": 3,
        "kv_cache_usage_perc": 0.25,
        "cache_config_info 64 40": 1,
        "prefix_cache_queries_total": 7,
        "prefix_cache_hits_total": 5,
        "num_preemptions_total": 1,
        "spec_decode_num_draft_tokens_total": 9,
        "spec_decode_num_accepted_tokens_total": 6,
    }
    assert wanted.items() <= (await scrape(client)).items()


async def test_requests_are_counted_and_timed(client, engine):
    tokens = (Token(97, 0.0),)
    engine.script = [Output(0, tokens, queue_seconds=0.25), Output(0, tokens * 2, finish="length")]
    await client.plain({"prompt": [1] * 5, "n": 2})
    await client.plain({"prompt": [1], "stop": "a"})
    engine.say(b"", "error")
    await client.plain({"prompt": [1]}, 500)
    engine.say(b"a", None)
    async with client.post({"prompt": [1], "stream": True}) as response:
        await response.content.readline()
    await asyncio.gather(*[engine.started.get_nowait().cancelled.wait() for _ in range(4)])

    got = await scrape(client)
    assert [got[f"request_success_total {end}"] for end in ("length", "stop", "error", "abort")] == [
        2,
        1,
        1,
        1,
    ]
    assert (got["prompt_tokens_total"], got["generation_tokens_total"]) == (12, 8)
    assert [got[f"request_prompt_tokens_bucket {bound}"] for bound in ("1.0", "2.0", "5.0", "+Inf")] == [
        1,
        1,
        3,
        3,
    ]
    assert (got["request_generation_tokens_sum"], got["request_queue_time_seconds_sum"]) == (7, 0.75)
    counts = {"time_to_first_token": 4, "inter_token_latency": 2, "request_time_per_output_token": 2}
    counts |= {"e2e_request_latency": 3, "request_prefill_time": 3, "request_decode_time": 3}
    assert {name: got[f"{name}_seconds_count"] for name in counts} == counts
    assert 0 < got["request_decode_time_seconds_sum"] < got["e2e_request_latency_seconds_sum"]


async def logged(caplog, count):
    async with asyncio.timeout(60):
        while len(caplog.messages) < count:
            await asyncio.sleep(0.001)
    return caplog.messages


async def test_one_line_for_each_request_with_its_id_and_without_its_text(client, engine, caplog):
    caplog.set_level(logging.INFO, "nybble")
    engine.say(b"SECRET")
    async with client.post(SECRET) as response:
        id = response.headers["X-Request-Id"]
        assert (await response.json())["id"] == f"chatcmpl-{id}"
    streamed = (await client.sse(SECRET))[0]["id"].removeprefix("chatcmpl-")
    await client.plain(SECRET | {"model": "SECRET"}, 404)
    for path in ("/a%0Ab?SECRET", "/v1/models/M", "/health", "/metrics"):
        await client.session.get(path)
    engine.say(b"a", "error", error="broken")
    await client.sse(SECRET)
    engine.say(b"ok")
    await client.websocket({"prompt": "SECRET"})
    await logged(caplog, 8)

    assert id in caplog.messages[0] and streamed in caplog.messages[1]
    lines = [
        re.sub(r" client=127.0.0.1 id=\w{24}| seconds=[\d.]+$| prompt_tokens=\d+ cached_tokens=0", "", m)
        for m in caplog.messages
    ]
    assert lines == [
        *["POST /v1/chat/completions 200 new_tokens=6 finish=length"] * 2,
        "POST /v1/chat/completions 404 param=model code=model_not_found",
        "GET /a%0Ab 404",
        "GET /v1/models/M 404 param=model code=model_not_found",
        "POST /v1/chat/completions 500 new_tokens=1 finish=none",
        "WS completions 200 new_tokens=2 finish=length",
        "GET /v1/ws 101",
    ]


@pytest.mark.parametrize(
    ("sent", "kept"), [("req-7:a", "req-7:a"), ('a b"\t<é', "a%20b%22%09%3C%C3%A9"), ("x" * 999, "x" * 200)]
)
async def test_a_clients_own_id_is_kept_as_one_word(client, caplog, sent, kept):
    caplog.set_level(logging.INFO, "nybble")
    async with client.session.post(
        "/v1/chat/completions", json=SECRET, headers={"X-Request-Id": sent}
    ) as reply:
        assert (reply.headers["X-Request-Id"], (await reply.json())["id"]) == (kept, f"chatcmpl-{kept}")
    assert f" id={kept} " in (await logged(caplog, 1))[0]


async def test_requests_are_counted_by_route_and_status(client):
    await client.plain(SECRET)
    for name in "ab":
        await client.plain(SECRET | {"model": name}, 404)
        await client.session.get(f"/{name}")
    async with client.session.get("/version") as response:
        assert await response.json() == {"version": __version__}
    async with client.session.get("/metrics") as response:
        families = {each.name: each for each in text_string_to_metric_families(await response.text())}
    names = ("method", "handler", "status", "code")
    assert {tuple(map(each.labels.get, names)): each.value for each in families["http_requests"].samples} == {
        ("POST", "/v1/chat/completions", "2xx", "200"): 1,
        ("POST", "/v1/chat/completions", "4xx", "404"): 2,
        ("GET", "none", "4xx", "404"): 2,
        ("GET", "/version", "2xx", "200"): 1,
    }


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_is_logged_as_such(client, engine, caplog, stream):
    caplog.set_level(logging.INFO, "nybble")
    engine.say(b"a", None)
    asking = asyncio.create_task(client.plain({"prompt": "X", "stream": stream}))
    generation = await engine.started.get()
    asking.cancel()
    await generation.cancelled.wait()
    (line,) = await logged(caplog, 1)
    assert " 499 " in line and "new_tokens=1 finish=none" in line


async def post(client, route, status=200, **body):
    async with client.session.post(route, json=body) as response:
        assert response.status == status
        return await response.json()


async def test_tokenize_gives_what_the_engine_would_get(client, sent, own_tokenizer):
    own_tokenizer.missing_prefix = lambda ids: [318]
    tools = [{"type": "function", "function": {"name": "f"}}]
    for body in (
        {"prompt": "é the"},
        {"prompt": "X", "add_special_tokens": False},
        SECRET | {"tools": tools},
    ):
        prompt = (await sent(body)).prompt
        wanted = {"count": len(prompt), "max_model_len": 20_000, "tokens": prompt, "token_strs": None}
        assert await post(client, "/tokenize", **body) == wanted
    named = await post(client, "/tokenize", prompt="Xé", return_token_strs=True)
    assert named["token_strs"] == ["<|im_start|>", "X", "bytes:\\xc3", "bytes:\\xa9"]


@pytest.mark.parametrize("text", ["", " the 北京🌧<|im_end|>\n", "X" * 30_000], ids=len)
async def test_detokenize_undoes_tokenize(client, text):
    tokens = (await post(client, "/tokenize", prompt=text))["tokens"]
    assert await post(client, "/detokenize", tokens=tokens) == {"prompt": text}


async def test_their_refusals(client):
    assert "either" in (await post(client, "/tokenize", 400))["error"]["message"]
    assert "either" in (await post(client, "/tokenize", 400, prompt="X", **SECRET))["error"]["message"]
    assert "id 320" in (await post(client, "/detokenize", 400, tokens=[320]))["error"]["message"]
    await post(client, "/detokenize", 404, tokens=[1], model="other")


@pytest.mark.parametrize(("replica", "logged"), [("", "127.0.0.1"), ("one", "127.0.0.7")])
async def test_only_a_replica_believes_a_forwarded_address(monkeypatch, caplog, replica, logged):
    monkeypatch.setenv(NAME_VARIABLE, replica)
    caplog.set_level(logging.INFO, "nybble")
    async with TestClient(TestServer(make_server(Access([])).runner().app)) as session:
        await session.get("/nowhere", headers={"X-Forwarded-For": "127.0.0.7"})
    assert f" client={logged} " in caplog.text
