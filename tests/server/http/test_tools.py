"""Tool calls, reasoning and formats, from the request to the reply."""

import asyncio
import json
import random

import httpx2
import openai
import pytest

from nybble.server.text.grammar import check as grammar_check
from support.call_templates import TEMPLATES
from support.replies import gather

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "X"}]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THINKING = "{# </think> #}{{ messages[0].content }}"
COLOGNE, MUNICH = '{"city":"Köln"}', '{"city":"München\u2028"}'


def tool(name="weather", parameters=SCHEMA, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def regex(pattern):
    return {"response_format": {"type": "regex_schema", "regex_schema": pattern}}


def call(arguments, name="weather"):
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


def earlier(arguments):
    calls = [{"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}]
    result = {"role": "tool", "tool_call_id": "a", "content": "Rain"}
    return {"messages": [*CHAT["messages"], {"role": "assistant", "tool_calls": calls}, result]}


TOOLS = CHAT | {"tools": [tool(), tool("time", {})]}


async def agreed(client, body):
    body = body | {"stream_options": {"include_usage": True}}
    ways = [[await client.plain(body)], await client.sse(body), await client.websocket(body)]
    assert ways[0][-1]["usage"] == ways[1][-1]["usage"] == ways[2][-1]["usage"]
    plain, *streamed = map(gather, ways)
    assert streamed == [plain, plain]
    return tuple(plain[0].values())


@pytest.mark.parametrize("together", [1, 5, 1000])
@pytest.mark.parametrize(
    ("said", "finish", "fields", "wanted"),
    [
        (call(COLOGNE) + call(MUNICH), "stop", {}, ("", "", [COLOGNE, MUNICH], "tool_calls")),
        (f"<think>Hm</think>So{call('{}')}Done", "stop", {}, ("SoDone", "Hm", ["{}"], "tool_calls")),
        (call(COLOGNE) + call(MUNICH)[:30], "length", {}, (call(MUNICH)[:30], "", [COLOGNE], "length")),
        (f"<think>Or {call('{}')} if", "length", {}, ("", f"Or {call('{}')} if", [], "length")),
        (f"So ```{call('{}')}", "length", {}, (f"So ```{call('{}')}", "", [], "length")),
        (call("{oops}"), "stop", {}, (call("{oops}"), "", [], "stop")),
        (call(COLOGNE), "stop", {"tool_choice": "none"}, (call(COLOGNE), "", [], "stop")),
        (call(COLOGNE), None, {"stop": "ty"}, (call(COLOGNE).partition("ty")[0], "", [], "stop")),
        ("<think>A. B.</think>C. B.", None, {"stop": "B"}, ("C. ", "A. B.", [], "stop")),
        ("<think>A. B.</think>C. B.", None, {"stop": "</think>"}, ("", "A. B.", [], "stop")),
        (call(COLOGNE) * 2, None, {"parallel_tool_calls": False}, ("", "", [COLOGNE], "tool_calls")),
    ],
)
async def test_the_three_ways_agree(client, engine, serve_checkpoint, together, said, finish, fields, wanted):
    serve_checkpoint(THINKING)
    engine.say(said.encode(), finish, together=together)
    content, reasoning, calls, reason = wanted
    calls = [("weather", arguments) for arguments in calls]
    assert await agreed(client, TOOLS | fields) == (content, reasoning, calls, reason)


async def test_a_call_that_breaks_off_is_content_and_what_was_streamed_stays_unfinished(client, engine):
    engine.say(call(COLOGNE).encode(), None)
    body, said = TOOLS | {"stop": "ln"}, call(COLOGNE).partition("ln")[0]
    assert tuple(gather([await client.plain(body)])[0].values()) == (said, "", [], "stop")
    chunks = await client.sse(body)
    assert tuple(gather(chunks)[0].values()) == (said, "", [("weather", '{"city":"Kö')], "stop")
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) == 4


async def test_a_stream_with_a_broken_call_does_not_ask_for_its_calls_to_be_run(client, engine):
    broken = call(MUNICH)[:-16]
    engine.say((call(COLOGNE) + broken).encode(), "stop")
    whole = [("weather", COLOGNE)]
    assert tuple(gather([await client.plain(TOOLS)])[0].values()) == (broken, "", whole, "tool_calls")
    _, _, calls, reason = gather(await client.sse(TOOLS))[0].values()
    assert (len(calls), reason) == (2, "stop")


async def test_harmonys_channels_and_the_token_that_ends_a_call(client, engine, sent, serve_checkpoint):
    serve_checkpoint(TEMPLATES["channels"], special=["<|channel|>", "<|call|>"])
    thought = [317, *b"analysis<|message|>Hm<|end|><|start|>assistant", 317]
    engine.say([*thought, *b"commentary to=functions.time <|constrain|>json<|message|>{}", 318], "stop")
    assert 318 in (await sent(TOOLS)).stop_ids
    silenced = [
        (await sent(body | {"reasoning_effort": "none"})).rules.thinking.end for body in (CHAT, TOOLS)
    ]
    assert silenced == [b"<|end|><|start|>assistant<|channel|>final<|message|>", b"<|end|>"]
    assert await agreed(client, TOOLS) == ("", "Hm", [("time", "{}")], "tool_calls")
    engine.say([*thought, *b"final<|message|>Yes"], "stop")
    assert await agreed(client, CHAT) == ("Yes", "Hm", [], "stop")
    assert await agreed(client, CHAT | {"stop": ["final", "s"]}) == ("Ye", "Hm", [], "stop")


async def test_markers_that_are_special_tokens(client, engine, sent, serve_checkpoint):
    serve_checkpoint("{# [TOOL_CALLS] #}{{ messages[0].content }}", special=["[TOOL_CALLS]"])
    engine.say([317, *b'[{"name":"time","arguments":{}}]', 318], "stop")
    assert "<[317]>" in (await sent(TOOLS | {"tool_choice": "required"})).grammar
    assert await agreed(client, TOOLS) == ("", "", [("time", "{}")], "tool_calls")
    engine.say([317, *b"[oops"], "stop")
    assert (await agreed(client, TOOLS))[0] == "[TOOL_CALLS][oops"
    assert (await agreed(client, CHAT))[0] == "[oops"


@pytest.mark.parametrize(
    ("end_of_prompt", "wanted"),
    [("<think>\n", ("Yes", "Hm")), ("<think></think>\n\n", ("Hm</think>Yes", ""))],
)
async def test_reasoning_starts_as_the_prompt_leaves_it(
    client, engine, serve_checkpoint, end_of_prompt, wanted
):
    serve_checkpoint(f"{THINKING}{{{{ {end_of_prompt!r} }}}}")
    engine.say(b"Hm</think>Yes")
    assert (await agreed(client, CHAT))[:2] == wanted


async def test_any_text_reaches_any_reader_of_lines(client, engine, serve_checkpoint):
    """httpx breaks lines where `str.splitlines` does, and the official client only at CR and LF."""
    serve_checkpoint(THINKING)
    rng = random.Random(0)
    awkward = [*'\r\n\v\f\x1c\x1d\x1e\x85\u2028\u2029\ufeff\\"', "data: [DONE]", "\n\n", "EN", "<", "🌧"]

    def text():
        wide = (
            chr(rng.choice([rng.randrange(1, 0xD800), rng.randrange(0xE000, 0x110000)])) for _ in range(3)
        )
        return "".join(rng.sample([*awkward, *wide], 8))

    async with openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="none") as official:
        for together in range(1, 16):
            thought, words, arguments = (
                "." + text(),
                text() + ".",
                json.dumps({"a": text()}, ensure_ascii=False),
            )
            said = f"<think>{thought}</think>\n\n{words}{call(arguments)}END{text()}"
            engine.say(said.encode(), None, together=together)
            body = TOOLS | {"stop": "END"}
            wanted = (words, thought, [("weather", arguments)], "tool_calls")
            assert await agreed(client, body) == wanted
            async with client.post(body | {"stream": True}) as response:
                lines = list(httpx2.Response(200, content=await response.read()).iter_lines())
            events = [json.loads(line[6:]) for line in lines[:-2] if line]
            stream = await official.chat.completions.create(**body, stream=True)
            for chunks in (events, [chunk.to_dict() async for chunk in stream]):
                assert tuple(gather(chunks)[0].values()) == wanted


async def test_the_official_client_assembles_calls(client, engine):
    engine.say((call(COLOGNE) + call("{}", "time")).encode(), "stop")
    async with openai.AsyncOpenAI(base_url=client.url + "/v1", api_key="none") as official:
        plain = (await official.chat.completions.create(**TOOLS)).choices[0].message
        async with official.chat.completions.stream(**TOOLS) as stream:
            streamed = (await stream.get_final_completion()).choices[0].message
    for message in (plain, streamed):
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls]
        assert calls == [("weather", COLOGNE), ("time", "{}")]
        assert len({each.id for each in message.tool_calls}) == 2
    assert plain.content is None


@pytest.mark.parametrize("whole", [True, False])
async def test_a_huge_call_is_sent_in_short_events(client, engine, whole):
    arguments = json.dumps({"city": "\u2028" * 23_000}, ensure_ascii=False)
    said = call(arguments) if whole else call(arguments)[:-20]
    engine.say(said.encode(), "stop", together=100_000)
    chunks = await client.sse(TOOLS)
    assert max(len(json.dumps(chunk)) for chunk in chunks) < 32 << 10
    (got,) = gather(chunks)
    streamed = arguments if whole else said.partition('"arguments":')[2]
    assert (got["content"], got["calls"]) == ("" if whole else said, [("weather", streamed)])


async def test_earlier_arguments_reach_the_template_as_an_object(sent, serve_checkpoint, model):
    serve_checkpoint("{{ messages[1].tool_calls[0].function | tojson }}")
    for given, wanted in [(COLOGNE, '{"city": "Köln"}'), ({"a": 1}, '{"a": 1}'), ("", "{}")]:
        prompt = model.tokenizer.encode(f'{{"name": "weather", "arguments": {wanted}}}')
        assert (await sent(earlier(given))).prompt == prompt


async def test_an_assistant_turn_with_calls_needs_no_content(sent):
    absent, null = earlier(COLOGNE), earlier(COLOGNE)
    null["messages"][1]["content"] = None
    assert (await sent(absent)).prompt == (await sent(null)).prompt


async def test_what_is_enforced(sent):
    assert (await sent(TOOLS)).grammar is None
    both = (await sent(TOOLS | {"tool_choice": "required"})).grammar
    assert "weather" in both and "time" in both and '"city"' in both
    one = (await sent(TOOLS | {"tool_choice": named("time"), "parallel_tool_calls": False})).grammar
    assert "time" in one and "weather" not in one
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("time")]}}
    assert (await sent(TOOLS | {"tool_choice": allowed, "parallel_tool_calls": False})).grammar == one
    assert '"city"' in (await sent(CHAT | {"tools": [tool(strict=True)]})).grammar
    assert '"city"' in (await sent(CHAT | formatted(SCHEMA))).grammar
    assert '"object"' in (await sent(CHAT | {"response_format": {"type": "json_object"}})).grammar
    assert "/a+/" in (await sent({"prompt": "X"} | regex("a+"))).grammar
    assert (await sent(TOOLS | {"tool_choice": "none"})).prompt == (await sent(CHAT)).prompt


def chain_of_references(length):
    links = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(length)}
    return {"$defs": links | {f"a{length}": {}}, "$ref": "#/$defs/a0"}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (formatted({"type": "dict"}), "response_format", "Invalid type: dict"),
        (formatted({"uniqueItems": True}), "response_format", "uniqueItems"),
        (formatted({"uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format", "uniqueItems"),
        (formatted({"$ref": "#/nowhere"}), "response_format", "/nowhere"),
        (formatted({"$ref": "#"}), "response_format", "no text can match"),
        (formatted({"type": "integer", "minimum": 3, "maximum": 1}), "response_format", "greater than"),
        (formatted({"const": "x" * 300_000}), "response_format", "too large"),
        (formatted(nested(200)), "response_format", "recursion limit"),
        (formatted(chain_of_references(5000)), "response_format", "nested too deeply"),
        (regex("(a"), "response_format", "unclosed group"),
        (regex("(?=a)"), "response_format", "look-around"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "`json_schema`"),
        ({"response_format": {"type": "yaml"}}, "response_format", "yaml"),
        (regex("a") | {"ignore_eos": True}, "ignore_eos", "where the answer ends"),
        (regex("a") | {"min_tokens": 2}, "min_tokens", "where the answer ends"),
        ({"tools": [tool(), tool("bad", {"required": 1}, strict=True)]}, "tools", "parameters of 'bad'"),
        ({"tools": [tool("bad", {"type": "string"})], "tool_choice": "required"}, "tools", "type 'object'"),
        ({"tools": [tool(), tool()]}, "tools", "2 tools named"),
        ({"tools": [tool('a"b')]}, "tools", "function's name"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools", "custom"),
        ({"tools": [tool(f"t{n}") for n in range(513)]}, "tools", "<= 512"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [tool()], "tool_choice": named("time")}, "tool_choice", "'time'"),
    ],
)
async def test_what_cannot_be_enforced_is_a_400_that_says_why(client, engine, fields, param, words):
    error = (await client.plain(CHAT | fields | {"stream": True}, 400))["error"]
    assert error["param"] == param and words in error["message"] and len(error["message"]) < 500
    assert engine.started.empty()


async def test_llama_cannot_choose_between_a_call_and_a_format(client, serve_checkpoint):
    serve_checkpoint("<|start_header_id|>")
    assert "bare JSON" in (await client.plain(TOOLS | formatted(SCHEMA), 400))["error"]["message"]


async def test_a_pattern_that_compiles_for_ever_holds_up_nobody(client, monkeypatch):
    monkeypatch.setattr(grammar_check, "COMPILE_SECONDS", 0.3)
    llm = client.server.llm
    llm._grammars = grammar_check.GrammarChecker()
    try:
        slow = asyncio.create_task(client.plain(CHAT | regex("a?" * 30_000), 400))
        while llm._grammars._queues[0]._process is None:
            await asyncio.sleep(0.001)
        await client.plain(CHAT)
        assert not slow.done()
        assert "too complex" in (await slow)["error"]["message"]
        await client.plain(CHAT | regex("a?"))
    finally:
        llm._grammars.close()
