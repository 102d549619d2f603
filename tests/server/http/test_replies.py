"""What comes back, in each of the three ways."""

import json
import math

import openai
import pytest

from nybble.server.engine.ipc.messages import Output, Token

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "X"}]}
COMPLETION = {"model": "tiny", "prompt": "XY"}
USAGE = {"stream_options": {"include_usage": True}}
START, END = 318, 319


def text_of(choice):
    return choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]


def digest(replies):
    """What a client makes of one plain reply, or of the chunks of a stream."""
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    logprobs = {}
    for choice in choices:
        for key, values in (choice["logprobs"] or {}).items():
            logprobs.setdefault(key, []).extend(values or [])
    return {
        "text": "".join(map(text_of, choices)),
        "finish": choices[-1]["finish_reason"],
        "ids": [token for choice in choices for token in choice["token_ids"]],
        "logprobs": logprobs,
        "usage": replies[-1]["usage"],
    }


async def agreed(client, body):
    body = body | USAGE | {"return_token_ids": True}
    plain = digest([await client.plain(body)])
    assert digest(await client.sse(body)) == digest(await client.websocket(body)) == plain
    return plain


@pytest.mark.parametrize(
    "body", [CHAT | {"logprobs": True}, COMPLETION | {"logprobs": 0}], ids=["chat", "raw"]
)
@pytest.mark.parametrize("together", [1, 3, 100])
@pytest.mark.parametrize(
    ("said", "finish", "fields", "wanted"),
    [
        ("a🌧北\u2028\x85".encode(), "length", {}, ("a🌧北\u2028\x85", "length", 13)),
        ("a🌧".encode()[:-1], "length", {}, ("a\ufffd", "length", 4)),
        (b"x" * 40, "length", {}, ("x" * 40, "length", 40)),
        ([97, END], "stop", {}, ("a", "stop", 2)),
        ([97, 0], "stop", {}, ("a", "stop", 2)),  # a stop id that is not a special token
        ([END], "stop", {}, ("", "stop", 1)),
        ([97, END, 0, START], "length", {"ignore_eos": True}, ("a\0", "length", 4)),
        (b"aENdENDxyz", None, {"stop": "END"}, ("aENd", "stop", 7)),
        (b"aEND", "length", {"stop": ["", "END"]}, ("a", "stop", 4)),
        (b"aEN", "length", {"stop": ["END"]}, ("aEN", "length", 3)),
        ([*b"aEN", END], "stop", {"stop": ["END"]}, ("aEN", "stop", 4)),
        ([97, 98], "stop", {"stop_token_ids": [98]}, ("a", "stop", 2)),
        ([START, 97, END], "stop", {"skip_special_tokens": False}, ("<|im_start|>a", "stop", 3)),
        (b"a.b.c", None, {"stop": ".", "min_tokens": 3}, ("a.b", "stop", 4)),
        ("a北京".encode(), None, {"stop": "京"}, ("a北", "stop", 7)),
    ],
)
async def test_the_three_ways_agree(client, engine, body, together, said, finish, fields, wanted):
    engine.say(said, finish, together=together)
    got = await agreed(client, body | fields)
    text, reason, count = wanted
    assert (got["text"], got["finish"], got["ids"]) == (text, reason, list(said[:count]))
    assert len(got["logprobs"].get("content") or got["logprobs"]["tokens"]) == count
    generation = await engine.started.get()
    prompt = len(generation.request.prompt)
    assert got["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": count,
        "total_tokens": prompt + count,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert generation.cancelled.is_set()


async def test_the_wire_form_of_a_chat_stream(client):
    chunks = await client.sse(CHAT)
    head = {key: chunks[0][key] for key in ("id", "created")}
    head |= {"object": "chat.completion.chunk", "model": "tiny"}
    choice = {"index": 0, "logprobs": None, "finish_reason": None}
    assert chunks == [
        head | {"choices": [choice | {"delta": {"role": "assistant", "content": "o"}}]},
        head | {"choices": [choice | {"delta": {"content": "k"}, "finish_reason": "length"}]},
    ]
    assert [len(chunk["choices"]) for chunk in await client.sse(CHAT | USAGE)] == [1, 1, 0]


async def test_chat_logprobs(client, engine):
    engine.say(b"a", top=((0xE5, -0.5), (END, -math.inf)))
    got = await agreed(client, CHAT | {"logprobs": True, "top_logprobs": 2})
    top = [
        {"token": "bytes:\\xe5", "logprob": -0.5, "bytes": [0xE5]},
        {"token": "<|im_end|>", "logprob": -9999, "bytes": list(b"<|im_end|>")},
    ]
    assert got["logprobs"]["content"] == [{"token": "a", "logprob": -1, "bytes": [97], "top_logprobs": top}]
    assert (await engine.started.get()).request.sampling.top_logprobs == 2


async def test_echo_with_a_prompt_scored_over_two_steps(client, engine):
    engine.script = [
        Output(0, prompt_tokens=(Token(0xC3, -1, ((98, -0.5),)),)),
        Output(0, (Token(97, -3, ((97, -3),)),), (Token(0xA9, -2, ((0xA9, -2),)),), finish="length"),
    ]
    got = await agreed(client, {"prompt": [START, 0xC3, 0xA9], "echo": True, "logprobs": 1, "stop": "é"})
    assert (got["text"], got["ids"]) == ("<|im_start|>éa", [97])
    assert got["logprobs"] == {
        "tokens": ["<|im_start|>", "bytes:\\xc3", "bytes:\\xa9", "a"],
        "token_logprobs": [None, -1, -2, -3],
        "top_logprobs": [None, {"b": -0.5, "bytes:\\xc3": -1}, {"bytes:\\xa9": -2}, {"a": -3}],
        "text_offset": [0, 12, 12, 13],
    }


async def test_echo_alone_does_not_score_or_print_an_added_bos(client, engine, own_tokenizer):
    own_tokenizer.missing_prefix = lambda ids: [START]
    assert (await agreed(client, {"prompt": "X" * 40, "echo": True}))["text"] == "X" * 40 + "ok"
    request = (await engine.started.get()).request
    assert (request.prompt, request.score_prompt) == ([START, *b"X" * 40], False)


@pytest.mark.parametrize(
    ("fields", "text"), [({}, ""), ({"echo": True}, "X"), ({"echo": True, "logprobs": 1}, "X")]
)
async def test_no_tokens_and_nothing_to_score_needs_no_engine(client, engine, fields, text):
    got = await agreed(client, {"prompt": "X", "max_tokens": 0} | fields)
    assert (got["text"], got["finish"], got["ids"]) == (text, "length", [])
    assert engine.started.empty()


async def test_a_backlog_is_sent_in_short_events(client, engine):
    engine.say(b"x" * 500, together=500, top=((END, -1.2345678901234567),) * 20)
    chunks = await client.sse(CHAT | {"logprobs": True, "top_logprobs": 20})
    assert max(len(json.dumps(chunk)) for chunk in chunks) < 64 << 10


async def test_an_engine_error_is_never_a_normal_finish(client, engine):
    engine.say(b"ab", "error", error="the logits were not finite")
    error = {"message": "the logits were not finite", "type": "server_error", "param": None, "code": None}
    assert await client.plain(CHAT, 500) == {"error": error}
    seen = []
    async with openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="none") as official:
        with pytest.raises(openai.APIError, match="not finite"):
            async for chunk in await official.chat.completions.create(**CHAT, stream=True):
                seen.append((chunk.choices[0].delta.content, chunk.choices[0].finish_reason))
    assert seen == [("a", None), ("b", None)]


async def test_a_bug_is_a_500_that_gives_nothing_away(client, engine, caplog):
    engine.generate = lambda *_, **__: 1 / 0
    assert "division" not in json.dumps(await client.plain(CHAT, 500))
    assert [event["error"]["type"] for event in await client.sse(CHAT)] == ["server_error"]
    assert "ZeroDivisionError" in caplog.text


async def test_replies_pass_the_official_clients_own_types(client, engine):
    engine.say(b"ab", top=((97, -1.0),))
    chat = CHAT | USAGE | {"logprobs": True, "top_logprobs": 1}
    openai.types.chat.ChatCompletion.model_validate(await client.plain(chat), strict=True)
    for chunk in await client.sse(chat):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk, strict=True)
    openai.types.Completion.model_validate(await client.plain(COMPLETION | {"logprobs": 1}), strict=True)
    model, _ = (await (await client.session.get("/v1/models")).json())["data"]
    assert openai.types.Model.model_validate(model, strict=True).id == "tiny"
