"""What reaches the engine, and what is refused before it does."""

import copy
import io
import logging
import threading

import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.http.requests import UNSUPPORTED, ChatRequest, CompletionRequest
from nybble.server.text.template import ChatTemplate

CHAT = {"messages": [{"role": "user", "content": "XY"}]}
COMPLETION = {"prompt": "XY"}
SESSION = 20_000


@pytest.fixture
def sent(client, engine):
    async def sent(body):
        await client.plain(body)
        return engine.started.get_nowait().request

    return sent


@pytest.fixture
def own_tokenizer(client):
    client.routes.service.tokenizer = copy.copy(client.routes.service.tokenizer)
    return client.routes.service.tokenizer


def chat(content, role="user", **fields):
    return {"messages": [{"role": role, "content": content, **fields}]}


async def test_every_sampling_field_arrives(sent):
    fields = {"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2, "temperature": 0.5}
    fields |= {"top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 0}
    request = await sent(COMPLETION | fields | {"logprobs": 3})
    assert request.sampling == Sampling(**fields, top_logprobs=3)
    assert request.stop_ids == {0, 319}
    assert (await sent(COMPLETION | {"ignore_eos": True})).stop_ids == set()


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("temperature", 1e-4, 0),
        ("temperature", 1e-300, 0),
        ("top_k", -1, 0),
        ("top_k", 10**30, 0),
        ("top_k", 40.0, 40),
        ("seed", -1, 2**64 - 1),
        ("seed", 2**64 + 5, 5),
    ],
)
async def test_awkward_values_are_made_safe(sent, name, given, wanted):
    assert getattr((await sent(CHAT | {name: given})).sampling, name) == wanted


async def test_unseeded_requests_differ(sent):
    assert (await sent(CHAT)).sampling.seed != (await sent(CHAT)).sampling.seed


@pytest.mark.parametrize(("body", "shape"), [(CHAT, ChatRequest), (COMPLETION, CompletionRequest)])
async def test_null_and_harmless_values_are_as_if_absent(sent, body, shape):
    body = body | {"seed": 1}
    nulls = dict.fromkeys([*shape.__struct_fields__, *UNSUPPORTED])
    harmless = {
        "n": 1,
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "logit_bias": {},
    }
    harmless |= {"stream_options": {"include_usage": None, "continuous_usage_stats": True}, "stop": []}
    assert await sent(nulls | body) == await sent(harmless | body) == await sent(body)


async def test_unknown_fields_are_logged_once_as_text(sent, caplog):
    caplog.set_level(logging.INFO)
    for _ in range(2):
        await sent(CHAT | {"num_ctx": 1, "a\n\x1b[2J": 1})
    assert [message.split()[-1] for message in caplog.messages] == ["'num_ctx'", "'a\\n\\x1b[2J'"]
    await sent(CHAT | {f"field{n}": 1 for n in range(500)})
    assert len(caplog.messages) == 100


@pytest.mark.parametrize("prompt", ["XY", ["XY"], [88, 89], [[88, 89]]])
async def test_the_forms_of_one_prompt(sent, prompt):
    assert (await sent({"prompt": prompt})).prompt == [88, 89]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
async def test_text_parts_give_the_prompt_of_a_string(sent, role):
    parts = [{"type": "text", "text": "X"}, {"type": "text", "text": "Y"}]
    assert (await sent(chat(parts, role))).prompt == (await sent(chat("XY", role))).prompt


async def test_the_limits_on_an_answer(sent):
    assert (await sent(COMPLETION)).max_tokens == 16
    assert (await sent({"prompt": [1] * (SESSION - 3)})).max_tokens == 3
    assert (await sent(COMPLETION | {"max_tokens": SESSION - 2})).max_tokens == SESSION - 2
    assert (await sent(CHAT | {"max_tokens": 9, "max_completion_tokens": 5})).max_tokens == 5
    request = await sent(CHAT)
    assert len(request.prompt) + request.max_tokens == SESSION


async def test_only_a_long_prompt_is_tokenized_off_the_loop(sent, own_tokenizer):
    threads = []
    own_tokenizer.encode = lambda text: threads.append(threading.current_thread()) or [1]
    await sent(chat("X"))
    await sent(chat("X" * 10_000))
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, None, "`prompt`"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": ["a", "b"]}, "prompt", "one prompt"),
        ({"prompt": [1, "b"]}, "prompt", "one prompt"),
        ({"prompt": [True]}, "prompt", "bool"),
        ({"prompt": [1, 320]}, "prompt", "id 320 is outside the model's vocabulary of 320"),
        ({"prompt": [-1, 1]}, "prompt", "id -1"),
        ({"prompt": [1] * SESSION}, "prompt", "20000 for the prompt and 1 for the answer"),
        (COMPLETION | {"max_tokens": SESSION - 1}, "prompt", "20000 tokens, but the request needs 20001"),
        (chat("X" * 30_000), "messages", "maximum context length"),
        (COMPLETION | {"max_tokens": -1}, "max_tokens", ">= 0"),
        (COMPLETION | {"max_tokens": 1.5}, "max_tokens", "int"),
        (COMPLETION | {"logprobs": 21}, "logprobs", "<= 20"),
        (COMPLETION | {"suffix": "x"}, "suffix", "not supported"),
        (CHAT | {"max_tokens": 0}, "max_tokens", ">= 1"),
        (CHAT | {"temperature": -1}, "temperature", ">= 0"),
        (CHAT | {"temperature": 1e39}, "temperature", "<= 100"),
        (CHAT | {"temperature": 10**400}, "temperature", "out of range"),
        (CHAT | {"temperature": "nan"}, "temperature", "str"),
        (CHAT | {"repetition_penalty": 0}, "repetition_penalty", ">= 0.01"),
        (CHAT | {"top_p": 1.1}, "top_p", "<= 1"),
        (CHAT | {"stop": ["x"] * 65}, "stop", "<= 64"),
        (CHAT | {"stop": "x" * 1025}, "stop", "<= 1024"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
        (CHAT | {"echo": True}, "echo", "/v1/completions"),
        (CHAT | {"n": 2}, "n", "not supported"),
        (CHAT | {"tools": [{"type": "function"}]}, "tools", "not supported"),
        (CHAT | {"tool_choice": "required"}, "tool_choice", "not supported"),
        (CHAT | {"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        (CHAT | {"logit_bias": {"1": 5}}, "logit_bias", "not supported"),
        ({"messages": []}, "messages", ">= 1"),
        (chat(None), "messages", "needs content"),
        (chat("X", "robot"), "messages", "robot"),
        (chat("X", "tool"), "messages", "Tool calls"),
        (chat(None, "assistant", tool_calls=[{}]), "messages", "Tool calls"),
        (chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages", "image_url"),
        (chat([{"type": "text"}]), "messages", "needs `text`"),
    ],
)
async def test_a_bad_request_is_a_400_before_any_stream(client, engine, body, param, words):
    error = (await client.plain(body | {"stream": True}, 400))["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]
    assert engine.started.empty()


async def test_a_template_that_refuses_or_is_missing(client, own_tokenizer):
    own_tokenizer.template = ChatTemplate("{{ raise_exception('Roles must alternate') }}", {})
    assert "Roles must alternate" in (await client.plain(CHAT, 400))["error"]["message"]
    own_tokenizer.template = None
    assert "no chat template" in (await client.plain(CHAT, 400))["error"]["message"]
    await client.plain(COMPLETION)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b'\xef\xbb\xbf{"prompt": "X"}', "X"),
        (rb'{"prompt": "X\ud83c"}', "X\ufffd"),
        (rb'{"prompt": "\uDF27\ud83c\udf27\\ud83c"}', "\ufffd🌧\\ud83c"),
    ],
)
async def test_a_byte_order_mark_or_half_an_emoji_is_mended(client, sent, engine, data, text):
    assert (await client.session.post("/v1/completions", data=data)).status == 200
    assert engine.started.get_nowait().request.prompt == (await sent({"prompt": text})).prompt


@pytest.mark.parametrize(
    ("method", "path", "data", "status"),
    [
        pytest.param("POST", "/v1/completions", b"", 400, id="empty"),
        pytest.param("POST", "/v1/completions", b'{"prompt": "X', 400, id="cut"),
        pytest.param("POST", "/v1/completions", b'{"prompt": "\xff"}', 400, id="latin-1"),
        pytest.param("POST", "/v1/completions", b'{"prompt": "X", "top_p": NaN}', 400, id="nan"),
        pytest.param("POST", "/v1/completions", b'{"prompt": "X", "top_p": 1e999}', 400, id="infinite"),
        pytest.param("POST", "/v1/completions", b"[]", 400, id="list"),
        pytest.param("POST", "/v1/completions", b'{"x": ' + b"[" * 100_000, 400, id="deep"),
        pytest.param("POST", "/v1/completions", b" " * (5 << 20), 413, id="large"),
        pytest.param("GET", "/v1/ws", b"", 400, id="no upgrade"),
        pytest.param("GET", "/v1/nothing%0A", b"", 404, id="route"),
        pytest.param("GET", "/v1/completions", b"", 405, id="method"),
    ],
)
async def test_other_refusals_have_the_same_shape(client, method, path, data, status):
    response = await client.session.request(method, path, data=io.BytesIO(data))
    assert response.status == status
    assert set((await response.json())["error"]) == {"message", "type", "param", "code"}
    assert response.headers.get("Allow") == ("POST" if status == 405 else None)
    await client.plain(COMPLETION)


async def test_a_body_may_be_larger_than_a_mebibyte(sent):
    await sent(COMPLETION | {"user": "x" * (2 << 20)})


async def test_everything_is_503_until_the_model_is_ready(client):
    assert (await client.session.get("/health")).status == 200
    client.routes.service = None
    assert (await client.session.get("/health")).status == 503
    await client.plain(COMPLETION, 503)
