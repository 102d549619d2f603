"""What reaches the engine, and what is refused before it does."""

import io
import logging
import threading

import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.api.openai.requests import ChatRequest, CompletionRequest
from nybble.server.api.openai.unsupported import UNSUPPORTED
from nybble.server.generate import workers

CHAT = {"messages": [{"role": "user", "content": "XY"}]}
COMPLETION = {"prompt": "XY"}
SESSION = 20_000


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
        ("seed", -2, 2**64 - 2),
        ("seed", 2**64 + 5, 5),
    ],
)
async def test_awkward_values_are_made_safe(sent, name, given, wanted):
    assert getattr((await sent(CHAT | {name: given})).sampling, name) == wanted


@pytest.mark.parametrize("body", [CHAT, CHAT | {"seed": -1}])
async def test_unseeded_requests_differ(sent, body):
    assert (await sent(body)).sampling.seed != (await sent(body)).sampling.seed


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
    harmless |= {"stream_options": {"include_usage": None}, "stop": [], "best_of": 1, "echo": False}
    assert await sent(nulls | body) == await sent(harmless | body) == await sent(body)


async def test_unknown_fields_are_logged_once_as_text(sent, caplog):
    caplog.set_level(logging.INFO, "nybble.server.generate.llm")
    for _ in range(2):
        await sent(CHAT | {"num_ctx": 1, "metadata": {}, "a\n\x1b[2J": 1})
    names = [message.split()[-1] for message in caplog.messages]
    assert names == ["'num_ctx'", "'metadata'", "'a\\n\\x1b[2J'"]
    await sent(CHAT | {f"field{n}": 1 for n in range(500)})
    assert len(caplog.messages) == 100


@pytest.mark.parametrize("prompt", ["XY", ["XY"], [88, 89], [[88, 89]]])
async def test_the_forms_of_one_prompt(sent, prompt):
    assert (await sent({"prompt": prompt})).prompt == [88, 89]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
async def test_text_parts_give_the_prompt_of_a_string(sent, role):
    parts = [{"type": "text", "text": "X"}, {"type": "text", "text": "Y"}]
    assert (await sent(chat(parts, role))).prompt == (await sent(chat("X\nY", role))).prompt


async def test_the_limits_on_an_answer(sent):
    assert (await sent(COMPLETION)).max_tokens == 16
    assert (await sent({"prompt": [1] * (SESSION - 3)})).max_tokens == 3
    assert (await sent(COMPLETION | {"max_tokens": SESSION - 2})).max_tokens == SESSION - 2
    assert (await sent(CHAT | {"max_tokens": 9, "max_completion_tokens": 5})).max_tokens == 5
    request = await sent(CHAT)
    assert len(request.prompt) + request.max_tokens == SESSION


async def test_biases_and_the_ends_of_an_answer_arrive(sent):
    request = await sent(CHAT | {"logit_bias": {"5": -100, "319": 0.5}, "min_new_tokens": 2})
    assert (request.logit_bias, request.min_tokens, request.grammar) == ({5: -100, 319: 0.5}, 2, None)
    assert (await sent(CHAT | {"stop_token_ids": [7]})).stop_ids == {0, 7, 319}
    assert (await sent(CHAT | {"stop_token_ids": [7], "ignore_eos": True})).stop_ids == {7}
    request = await sent(COMPLETION | {"min_tokens": 20})
    assert (request.min_tokens, request.max_tokens) == (20, 20)


async def test_a_developer_message_reaches_the_prompt(sent):
    assert (await sent(chat("XY", "developer"))).prompt == (await sent(chat("XY", "system"))).prompt


async def test_the_callers_variables_reach_the_template(sent, serve_checkpoint):
    serve_checkpoint("{{ mood }}{{ 'Y' if enable_thinking is false else 'Z' }}")
    assert (await sent(CHAT | {"chat_template_kwargs": {"mood": "X"}})).prompt == [*b"XZ"]
    assert (await sent(CHAT | {"enable_thinking": False})).prompt == [*b"Y"]
    assert (await sent(CHAT)).prompt == [*b"Z"]


async def test_bos_can_be_left_out(sent, own_tokenizer):
    own_tokenizer.missing_prefix = lambda ids: [318]
    assert (await sent(COMPLETION)).prompt == [318, 88, 89]
    assert (await sent(COMPLETION | {"add_special_tokens": False})).prompt == [88, 89]


async def test_the_checkpoints_defaults_fill_only_what_is_left_out(sent, serve_checkpoint):
    stored = {"temperature": 0.7, "top_k": 20.0, "top_p": 0.8, "repetition_penalty": 1.05}
    serve_checkpoint(generation=stored | {"max_new_tokens": 3})
    request = await sent(CHAT | {"seed": 0, "top_p": None})
    assert request.sampling == Sampling(**stored) and request.max_tokens > 3
    own = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "seed": 0}
    assert (await sent(COMPLETION | own)).sampling == Sampling()


@pytest.mark.parametrize(
    ("stored", "wanted", "warned"),
    [
        ({"top_k": -1}, {}, False),
        ({"top_k": 0, "top_p": None}, {}, False),
        ({"top_k": 5000}, {}, False),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}, False),
        ({"top_p": 7, "min_p": 0.1}, {"min_p": 0.1}, True),
    ],
)
async def test_awkward_defaults(sent, serve_checkpoint, caplog, stored, wanted, warned):
    serve_checkpoint(generation=stored)
    assert (await sent(CHAT | {"seed": 0})).sampling == Sampling(**wanted)
    assert ("generation_config.json" in caplog.text) == warned


@pytest.mark.parametrize("name", ["tiny", "owner/long-name", "long-name", "", None])
async def test_the_names_of_the_model(client, name):
    assert (await client.plain(CHAT | {"model": name}))["model"] == "tiny"


async def test_an_unknown_model_is_a_404(client, engine):
    error = (await client.plain(CHAT | {"model": "gpt-4o", "stream": True}, 404))["error"]
    assert (error["param"], error["code"]) == ("model", "model_not_found")
    assert "'tiny'" in error["message"] and "--model-name" in error["message"]
    assert engine.started.empty()
    assert (await client.session.get("/v1/models/gpt-4o")).status == 404
    assert (await (await client.session.get("/v1/models/owner/long-name")).json())["id"] == "owner/long-name"


async def test_only_a_long_prompt_is_tokenized_off_the_loop(sent, own_tokenizer, monkeypatch):
    monkeypatch.setattr(workers, "INLINE_SECONDS", 60)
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
        ({"prompt": ["a", ""]}, "prompt", "empty"),
        ({"prompt": [1, "b"]}, "prompt", "not both"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt", "at most 1024"),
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
        (CHAT | {"n": 0}, "n", ">= 1"),
        (CHAT | {"n": 129}, "n", "<= 128"),
        (COMPLETION | {"n": 2, "best_of": 3}, "best_of", "not supported"),
        (COMPLETION | {"tools": [{}]}, "tools", "Use /v1/chat/completions"),
        (CHAT | {"functions": [{}]}, "functions", "Use `tools`"),
        (CHAT | {"ebnf": "root"}, "ebnf", "Use `response_format`"),
        (CHAT | {"logit_bias": {"320": 5}}, "logit_bias", "id 320 is outside"),
        (CHAT | {"logit_bias": {"-1": 5}}, "logit_bias", "id -1 is outside"),
        (CHAT | {"logit_bias": {"yes": 5}}, "logit_bias", "token ids"),
        (CHAT | {"logit_bias": {"1": 101}}, "logit_bias", "<= 100"),
        (CHAT | {"logit_bias": {str(n): 1 for n in range(1025)}}, "logit_bias", "<= 1024"),
        (CHAT | {"stop_token_ids": [320]}, "stop_token_ids", "id 320 is outside"),
        (CHAT | {"min_new_tokens": 6, "max_tokens": 5}, "min_new_tokens", "at least 6 tokens and at most 5"),
        (CHAT | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set"),
        ({"messages": []}, "messages", ">= 1"),
        (chat(None), "messages", "needs content"),
        (chat("X", "robot"), "messages", "robot"),
        (chat(None, "assistant", tool_calls=[{}]), "messages", "`function`"),
        (chat(None, "assistant", function_call={"name": "f"}), "messages", "Use `tool_calls`"),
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


async def test_a_template_that_refuses_or_is_missing(client, serve_checkpoint):
    serve_checkpoint("{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in (await client.plain(CHAT, 400))["error"]["message"]
    serve_checkpoint(None)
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
    client.server.llm = None
    assert (await client.session.get("/health")).status == 503
    await client.plain(COMPLETION, 503)
