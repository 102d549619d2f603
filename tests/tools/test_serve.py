"""`nybble serve --device cpu` from end to end, against the float64 oracle and the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import numpy as np
import openai
import pytest

from nybble.models.synthetic import write_checkpoint
from support import oracle
from support.served import served

PROMPT = np.random.default_rng(0).integers(0, 320, 70).tolist()
MESSAGES = [{"role": "user", "content": "北京"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("awq"), group_size=64)


@pytest.fixture(scope="module")
def server(model):
    with served(model, "--device", "cpu", "--session-len", "256", "--kv-tokens", "1024") as server:
        yield server


def complete(server, **fields):
    fields = {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True} | fields
    return server.post("/v1/completions", **fields)["choices"][0]


async def over_openai(server, **body):
    async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        model = (await client.models.list()).data[0].id
        stream = await client.chat.completions.create(model=model, stream=True, **body)
        choices = [chunk.choices[0] async for chunk in stream]
    return "".join(choice.delta.content for choice in choices), choices[-1].finish_reason


async def over_websocket(server, bodies):
    """All at once, on one connection."""
    choices = [[] for _ in bodies]
    async with aiohttp.ClientSession() as session, session.ws_connect(server.url + "/v1/ws") as connection:
        for index, body in enumerate(bodies):
            await connection.send_json({"id": index, "type": "chat.completions", "body": body})
        for _ in bodies:
            while (message := await connection.receive_json())["type"] == "chunk":
                choices[message["id"]] += message["body"]["choices"]
            assert message["type"] == "done"
    return [("".join(c["delta"]["content"] for c in each), each[-1]["finish_reason"]) for each in choices]


def test_it_says_what_it_serves_and_where(server, model):
    with server.open("/v1/models") as response:
        (listed,) = json.load(response)["data"]
    assert (listed["id"], listed["max_model_len"]) == (str(model), 256)
    server.wait_until(lambda: f"serving {model} at {server.url} (cpu" in server.log)


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_echoed_and_greedy_logprobs_are_the_oracles(server, model, max_tokens):
    choice = complete(server, max_tokens=max_tokens, temperature=0, echo=True, logprobs=3)
    ids = PROMPT + choice["token_ids"]
    rows = oracle.logprobs(model, ids)[:-1]
    assert choice["token_ids"] == rows[len(PROMPT) - 1 :].argmax(1).tolist()
    assert len(choice["token_ids"]) == max_tokens

    values, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert values[0] is None and tops[0] is None
    np.testing.assert_allclose(values[1:], rows[np.arange(len(rows)), ids[1:]], atol=0.02)
    best = [sorted(top.values())[-3:] for top in tops[1:]]
    np.testing.assert_allclose(best, np.sort(rows)[:, -3:], atol=0.02)
    assert values[len(PROMPT) :] == [top[-1] for top in best[len(PROMPT) - 1 :]]


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_edges_of_sampling_are_greedy(server, fields):
    assert complete(server, **fields)["token_ids"] == complete(server, temperature=0)["token_ids"]


def test_the_bounds_of_sampling_are_safe(server):
    low = {"temperature": 1e-3, "repetition_penalty": 0.01, "presence_penalty": -2, "frequency_penalty": -2}
    high = {"temperature": 100, "repetition_penalty": 100, "presence_penalty": 2, "frequency_penalty": 2}
    for fields in (low, high):
        assert len(complete(server, seed=-1, **fields)["token_ids"]) == 16


def test_a_seed_gives_one_answer_alone_or_in_a_crowd(server):
    def sample(seed):
        return tuple(complete(server, seed=seed)["token_ids"])

    alone = [sample(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as crowd:
        assert list(crowd.map(sample, range(6))) == alone
    assert len({*alone, sample(None), sample(None)}) == 8


def test_an_answer_may_fill_the_session_and_no_more(server):
    assert len(complete(server, max_tokens=256 - len(PROMPT))["token_ids"]) == 256 - len(PROMPT)
    assert complete(server, prompt=[1] * 256, max_tokens=0, echo=True, logprobs=0)["token_ids"] == []
    with server.open("/v1/completions", {"prompt": PROMPT, "max_tokens": 257 - len(PROMPT)}) as response:
        assert response.status == 400


async def test_the_official_client_and_a_websocket_get_the_plain_reply(server):
    bodies = [{"messages": MESSAGES, "max_tokens": 24, "seed": seed} for seed in range(3)]
    choices = [server.post("/v1/chat/completions", **body)["choices"][0] for body in bodies]
    plain = [(choice["message"]["content"], choice["finish_reason"]) for choice in choices]
    assert [await over_openai(server, **body) for body in bodies] == plain
    assert await over_websocket(server, bodies) == plain


async def test_smollm2_answers_as_transformers_does(fixtures):
    golden = json.loads((fixtures / "golden/smollm2.json").read_text())
    bodies = [{"messages": case["messages"], "max_tokens": 32, "temperature": 0} for case in golden["cases"]]
    wanted = [(case["greedy_text"], case["finish_reason"]) for case in golden["cases"]]
    with served(golden["model"], "--device", "cpu", "--session-len", "2048", "--kv-tokens", "4096") as server:
        assert [await over_openai(server, **body) for body in bodies] == wanted
        assert await over_websocket(server, bodies) == wanted
