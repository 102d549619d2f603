"""Where msgspec, left to itself, would drop, refuse or garble what a client sends or is sent."""

import json
import math
import subprocess
import sys

import pytest

from nybble.server.api.openai.requests import ChatRequest, CompletionRequest
from nybble.server.api.openai.unsupported import UNSUPPORTED, has_images
from nybble.server.engine.ipc.messages import Output, Token

CHAT = {"messages": [{"role": "user", "content": "X"}]}
COMPLETION = {"prompt": "X"}


@pytest.mark.parametrize(("body", "shape"), [(CHAT, ChatRequest), (COMPLETION, CompletionRequest)])
async def test_no_field_that_would_change_the_answer_is_dropped(client, body, shape):
    names = set(UNSUPPORTED) - set(shape.__struct_fields__)
    assert {"audio", "functions", "grammar", "modalities", "suffix", "web_search_options"} <= names
    body = body | {"logprobs": True if shape is ChatRequest else 0, "presence_penalty": 1}
    body |= {"response_format": {"type": "json_object"}}
    about_images = {name for name in names if UNSUPPORTED[name].matters is has_images}
    for name in names - about_images:
        error = (await client.plain(body | {name: "set"}, 400))["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


async def test_of_two_equal_keys_the_last_is_both_checked_and_used(client, engine):
    async def status(fields):
        return (await client.session.post("/v1/completions", data=f'{{"prompt": "X", {fields}}}')).status

    assert await status('"top_p": 0.5, "top_p": 7') == await status('"suffix": "", "suffix": "a"') == 400
    assert await status('"top_p": 7, "top_p": 0.5') == 200
    assert engine.started.get_nowait().request.sampling.top_p == 0.5


@pytest.mark.parametrize(
    "fields", [{"ignore_eos": 1}, {"max_tokens": True}, {"top_k": "3"}, {"min_p": "nan"}]
)
async def test_one_type_is_not_taken_for_another(client, fields):
    assert (await client.plain(COMPLETION | fields, 400))["error"]["param"] == next(iter(fields))


@pytest.mark.parametrize("field", ["ignored", "chat_template_kwargs", "response_format"])
async def test_no_depth_of_nesting_is_a_500(client, serve_checkpoint, field):
    """Between the depths that pass and those that the decoder refuses, a later step could overflow."""
    serve_checkpoint("X{{ [schema | default(0)] | tojson }}")
    statuses = []
    for depth in [1, *range(100, 900, 100), *range(900, 1020, 10), 5000]:
        nested = '{"type": "json_object", "schema": ' + '{"items":' * depth + "{}" + "}" * (depth + 1)
        data = json.dumps(CHAT)[:-1] + f', "{field}": {nested}}}'
        statuses.append((await client.session.post("/v1/chat/completions", data=data)).status)
    assert set(statuses) == {200, 400} and statuses == sorted(statuses)


async def test_half_an_emoji_in_a_field_that_is_ignored_or_sent_back(client):
    await client.plain(COMPLETION | {"user": "\ud83c", "\udf27": 1})
    assert "\ufffd" in (await client.plain(COMPLETION | {"model": "\ud83c"}, 404))["error"]["message"]
    async with client.session.ws_connect("/v1/ws") as socket:
        await socket.send_json({"id": "\ud83c", "type": "completions", "body": COMPLETION})
        assert (await socket.receive_json())["id"] == "\ufffd"


async def test_a_completions_wire_form_has_no_null_for_a_number_and_drops_no_default(client, engine):
    engine.script = [Output(0, (Token(97, -math.inf, ((98, -math.inf),)),), finish="length")]
    body = COMPLETION | {"logprobs": 1}
    for reply in (await client.plain(body), *await client.sse(body)):
        (choice,) = reply["choices"]
        assert (reply["object"], choice["finish_reason"]) == ("text_completion", "length")
        assert choice["logprobs"]["token_logprobs"] == [-9999]
        assert choice["logprobs"]["top_logprobs"] == [{"a": -9999, "b": -9999}]


def test_unseeded_requests_differ_across_restarts():
    script = "from nybble.server.generate.prepare import engine_seed; print(engine_seed(-1))"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 2
