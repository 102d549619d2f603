"""`nybble serve --device cpu` from end to end, against the float64 oracle and the official client."""

import asyncio
import json
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import anthropic
import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.official import streamed_message, streamed_response
from support.replies import gather
from support.served import served

SESSION = 576
PROMPT = np.random.default_rng(0).integers(0, 320, 70).tolist()
MESSAGES = [{"role": "user", "content": "北京"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("awq"), group_size=64)


@pytest.fixture(scope="module")
def server(model):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))  # for it to inherit
    with served(model, "--device", "cpu", "--session-len", str(SESSION), "--kv-tokens", "4096") as server:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        yield server


@pytest.fixture(scope="module")
def numpy_server(model):
    with served(model, "--device", "cpu", "--dtype", "float32", "--session-len", str(SESSION)) as server:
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


async def over_responses(server, messages, max_tokens, **fields):
    async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        ask = {"model": "", "input": messages, "max_output_tokens": max_tokens, "extra_body": fields}
        response = await streamed_response(client, **ask)
    return response.output_text, {"completed": "stop", "incomplete": "length"}[response.status]


async def over_anthropic(server, messages, max_tokens, **fields):
    system = [{"type": "text", "text": each["content"]} for each in messages if each["role"] == "system"]
    ask = {"model": "", "system": system, "messages": messages[len(system) :], "max_tokens": max_tokens}
    async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        message = await streamed_message(client, **ask, extra_body=fields)
    (block,) = message.content
    return block.text, {"end_turn": "stop", "max_tokens": "length"}[message.stop_reason]


OFFICIAL_CLIENTS = (over_openai, over_responses, over_anthropic)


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limit")
def test_it_may_open_as_many_connections_as_the_system_allows(server):
    allowed, most = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    assert allowed == most


def test_it_says_what_it_serves_and_where(server, model):
    with server.open("/v1/models") as response:
        (listed,) = json.load(response)["data"]
    assert (listed["id"], listed["max_model_len"]) == (str(model), SESSION)
    server.wait_until(lambda: f"serving {model} at {server.url} (cpu" in server.log)


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_echoed_and_greedy_logprobs_are_the_oracles(numpy_server, model, max_tokens):
    choice = complete(numpy_server, max_tokens=max_tokens, temperature=0, echo=True, logprobs=3)
    ids = PROMPT + choice["token_ids"]
    rows = oracle.logprobs(model, ids)[:-1]
    assert choice["token_ids"] == rows[len(PROMPT) - 1 :].argmax(1).tolist()
    assert len(choice["token_ids"]) == max_tokens

    values, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert values[0] is None and tops[0] is None
    np.testing.assert_allclose(values[1:], rows[np.arange(len(rows)), ids[1:]], atol=5e-5)
    best = [sorted(top.values())[-3:] for top in tops[1:]]
    np.testing.assert_allclose(best, np.sort(rows)[:, -3:], atol=5e-5)
    assert values[len(PROMPT) :] == [top[-1] for top in best[len(PROMPT) - 1 :]]


def test_the_vector_kernels_are_as_near_as_their_8_bit_activations_allow(server, model):
    values = complete(server, max_tokens=0, echo=True, logprobs=0)["logprobs"]["token_logprobs"]
    errors = np.abs(values[1:] - oracle.logprobs(model, PROMPT)[np.arange(len(PROMPT) - 1), PROMPT[1:]])
    assert errors.max() < 0.25 and errors.mean() < 0.06


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"temperature": 1e-30},
        {"temperature": 0, "top_k": 9, "top_p": 0.9},
    ],
)
def test_the_edges_of_sampling_are_greedy(server, fields):
    assert complete(server, **fields)["token_ids"] == complete(server, temperature=0)["token_ids"]


def test_the_bounds_of_sampling_are_safe(server):
    low = {"temperature": 1e-3, "repetition_penalty": 0.01, "presence_penalty": -2, "frequency_penalty": -2}
    high = {"temperature": 100, "repetition_penalty": 100, "presence_penalty": 2, "frequency_penalty": 2}
    for fields in (low, high):
        assert len(complete(server, seed=-2, **fields)["token_ids"]) == 16


def test_a_seed_gives_one_answer_alone_or_in_a_crowd(server):
    def sample(seed):
        return tuple(complete(server, seed=seed)["token_ids"])

    alone = [sample(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as crowd:
        assert list(crowd.map(sample, range(6))) == alone
    assert len({*alone, sample(None), sample(None)}) == 8


def test_an_answer_may_fill_the_session_and_no_more(server):
    assert len(complete(server, max_tokens=SESSION - len(PROMPT))["token_ids"]) == SESSION - len(PROMPT)
    assert complete(server, prompt=[1] * SESSION, max_tokens=0, echo=True, logprobs=0)["token_ids"] == []
    with server.open(
        "/v1/completions", {"prompt": PROMPT, "max_tokens": SESSION + 1 - len(PROMPT)}
    ) as response:
        assert response.status == 400


async def test_the_official_clients_and_a_websocket_get_the_plain_reply(server):
    bodies = [{"messages": MESSAGES, "max_tokens": 24, "seed": seed} for seed in range(3)]
    choices = [server.post("/v1/chat/completions", **body)["choices"][0] for body in bodies]
    plain = [(choice["message"]["content"], choice["finish_reason"]) for choice in choices]
    for over in OFFICIAL_CLIENTS:
        assert [await over(server, **body) for body in bodies] == plain
    assert await over_websocket(server, bodies) == plain


def test_samples_of_two_prompts_differ_and_repeat(server):
    body = {"prompt": [PROMPT, PROMPT[:9]], "n": 3, "seed": 0, "ignore_eos": True, "return_token_ids": True}
    first, again = (server.post("/v1/completions", **body) for _ in range(2))
    assert [choice["index"] for choice in first["choices"]] == list(range(6))
    assert first["choices"] == again["choices"] and len({str(c["token_ids"]) for c in first["choices"]}) == 6
    assert (again["usage"]["prompt_tokens"], again["usage"]["completion_tokens"]) == (79, 6 * 16)
    assert again["usage"]["prompt_tokens_details"] == {"cached_tokens": 64}


def test_a_bias_forces_or_bans_and_a_minimum_outlasts_it(server):
    best = complete(server, temperature=0)["token_ids"][0]
    assert best not in complete(server, temperature=0, logit_bias={best: -100})["token_ids"]
    assert complete(server, logit_bias={"65": 100})["text"] == "A" * 16
    ids = complete(server, ignore_eos=False, logit_bias={"319": 100}, min_new_tokens=4)["token_ids"]
    assert ids.index(319) == 4 == len(ids) - 1


def test_logprobs_are_finite_whatever_the_filters_remove(server):
    pattern = {"response_format": {"type": "regex_schema", "regex_schema": "a{9}"}, "ignore_eos": False}
    for fields in ({"top_k": 1}, pattern):
        logprobs = complete(server, logprobs=5, **fields)["logprobs"]
        values = [*logprobs["token_logprobs"], *(v for top in logprobs["top_logprobs"] for v in top.values())]
        assert all(-100 < value <= 0 for value in values)


def test_masked_greedy_and_sampled_requests_share_a_batch(server):
    pattern = {
        "response_format": {"type": "regex_schema", "regex_schema": "[a-h]{9,12}é"},
        "ignore_eos": False,
    }
    kinds = [{}, pattern, {"logit_bias": {"65": 4}}, {"min_tokens": 16, "ignore_eos": False}]
    bodies = [kind | {"temperature": heat, "seed": 3} for kind in kinds for heat in (0, 1)]

    def text(body):
        return complete(server, **body)["text"]

    alone = list(map(text, bodies))
    with ThreadPoolExecutor(len(bodies)) as crowd:
        assert list(crowd.map(text, bodies)) == alone
    assert all(re.fullmatch("[a-h]{9,12}é", each) for each in alone[2:4])


def test_what_benchmarks_and_harnesses_send(server):
    guidellm = {"stop": None, "ignore_eos": True, "max_completion_tokens": 5, "stream": True}
    guidellm["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    with server.open("/v1/chat/completions", {"messages": MESSAGES} | guidellm) as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert (gather(chunks)[0]["finish"], chunks[-1]["usage"]["completion_tokens"]) == ("length", 5)

    lm_eval = {"prompt": [PROMPT, PROMPT[:5]], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    scores = [choice["logprobs"] for choice in server.post("/v1/completions", **lm_eval)["choices"]]
    assert [len(each["token_logprobs"]) for each in scores] == [71, 6]
    assert all(each["token_logprobs"][-1] == max(each["top_logprobs"][-1].values()) for each in scores)


class Wind(pydantic.BaseModel):
    force: int = pydantic.Field(ge=0, le=12)
    gusts: list[bool] = pydantic.Field(max_length=2)


class Forecast(pydantic.BaseModel):
    place: str = pydantic.Field(max_length=4)
    wind: Wind | None


def test_the_official_client_gets_objects_and_calls_from_a_model_of_noise(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        ask = {"model": "", "messages": MESSAGES, "seed": 0, "logit_bias": dict.fromkeys(b" \t\n", -100)}
        reply = client.chat.completions.parse(**ask, response_format=Forecast, n=4)
        assert all(isinstance(choice.message.parsed, Forecast) for choice in reply.choices)

        tool = openai.pydantic_function_tool(Wind)
        ask |= {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "Wind"}}}
        with client.chat.completions.stream(**ask, parallel_tool_calls=False) as stream:
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Wind) and choice.finish_reason == "tool_calls"


def metric(server, name):
    with server.open("/metrics") as response:
        return float(re.search(rf"^vllm:{name}.*}} (.*)", response.read().decode(), re.MULTILINE)[1])


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def check_200_samples(server):
    item = closed(t={"enum": ["a", None, 7]})
    schema = closed(s={"type": "array", "items": item, "minItems": 2, "maxItems": 3})
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    body = {"prompt": ["X", '{"s":[{"t":"a"},{"t":null},{"t":7}]}'], "n": 100, "seed": 0, "max_tokens": 30}
    body["logit_bias"] = dict.fromkeys(b" \t\n", -14) | {ord("]"): 6}  # noise would pad, and go on
    choices = server.post("/v1/completions", **body, response_format=format)["choices"]
    finished = [choice["text"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(choices) == 200 and len(finished) > 50
    for text in finished:
        jsonschema.validate(json.loads(text), schema)


def test_200_samples_fit_a_nested_schema_or_run_out(server):
    check_200_samples(server)


def test_200_samples_with_speculation(model):
    flags = (
        "--kv-tokens",
        "4096",
        "--speculate",
        "ngram",
        "--max-batch-size",
        "8",
    )  # a fuller step has no drafts
    with served(model, "--device", "cpu", *flags) as server:
        check_200_samples(server)
        drafted, accepted = (
            metric(server, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")
        )
    assert drafted > accepted > 200


@pytest.mark.parametrize("transport", ["plain", "sse", "websocket"])
async def test_300_clients_leave_and_every_page_comes_back(server, transport):
    def state():
        return [
            metric(server, name)
            for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage")
        ]

    body = {"prompt": PROMPT, "max_tokens": 180, "ignore_eos": True, "stream": transport == "sse"}
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def wait_for_ever():
            if transport == "websocket":
                connection = await session.ws_connect("/v1/ws")
                await connection.send_json({"id": 0, "type": "completions", "body": body})
            else:
                connection = await session.post("/v1/completions", json=body)
            await asyncio.Event().wait()

        clients = [asyncio.create_task(wait_for_ever()) for _ in range(300)]
        while (now := await asyncio.to_thread(state))[1] < 100:
            assert not any(client.done() for client in clients[-100:]), now
        for client in clients:
            client.cancel()
    await asyncio.sleep(0.1)  # for the sockets to close
    before = metric(server, "generation_tokens")
    server.wait_until(lambda: state() == [0, 0, 0])
    assert metric(server, "generation_tokens") - before < 180 * 10, "a tenth of what was still to come"


async def test_smollm2_answers_as_transformers_does(fixtures):
    golden = json.loads((fixtures / "golden/smollm2.json").read_text())
    bodies = [{"messages": case["messages"], "max_tokens": 32, "temperature": 0} for case in golden["cases"]]
    wanted = [(case["greedy_text"], case["finish_reason"]) for case in golden["cases"]]
    with served(golden["model"], "--device", "cpu", "--session-len", "2048", "--kv-tokens", "4096") as server:
        for over in OFFICIAL_CLIENTS:
            assert await asyncio.gather(*(over(server, **body) for body in bodies)) == wanted
        assert await over_websocket(server, bodies) == wanted
