"""/v1/messages, through the official client. A prompt must be the one that the same chat makes."""

from functools import partial

import anthropic
import pytest
from msgspec.structs import replace

from support.official import streamed_message

ROUTE = "/v1/messages"
USER = {"role": "user", "content": "X"}
ASK = {"model": "tiny", "max_tokens": 500, "messages": [USER]}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "f", "description": "d", "input_schema": SCHEMA}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
CACHED = {"cache_control": {"type": "ephemeral"}}
SHOWS_ALL = (
    "{# </think> #}{{ enable_thinking }}/{{ reasoning_effort }}/{% for m in messages %}"
    "<{{ m.role }}>{{ m.reasoning_content }}|{{ m.content }}{{ m.tool_call_id }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ '>' if add_generation_prompt }}"
)
CALL = '<tool_call>{"name": "f", "arguments": {"city": "%s"}}</tool_call>'


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.fixture
async def official(client):
    async with anthropic.AsyncAnthropic(base_url=client.url, api_key="k", max_retries=0, timeout=60) as sdk:
        yield sdk


@pytest.fixture
def both_ways(official):
    """The plain message, which must be the streamed one but for its ids."""

    def bare(message):
        fields = message.model_dump(exclude={"id": True, "content": {"__all__": {"id"}}}, exclude_none=True)
        return fields | {"content": [{**block, "parsed_output": None} for block in fields["content"]]}

    async def both_ways(**fields):
        plain = await official.messages.create(**ASK | fields)
        anthropic.types.Message.model_validate_json(plain.to_json(), strict=True)
        assert bare(await streamed_message(official, **ASK | fields)) == bare(plain)
        assert plain.id == f"msg_{plain._request_id}"
        return plain

    return both_ways


@pytest.mark.parametrize("together", [1, 5, 999])
async def test_thinking_text_and_calls_are_blocks(engine, serve_checkpoint, both_ways, together):
    serve_checkpoint(SHOWS_ALL)
    said = f"<think>é 100%</think>So\u2028{CALL % 'Köln'}\n{CALL % 'Bonn'}".encode()
    engine.say(said, "stop", together=together)
    message = await both_ways(tools=TOOLS)
    thought, words, *calls = message.content
    assert (thought.thinking, words.text, message.stop_reason) == ("é 100%", "So\u2028", "tool_use")
    assert thought.signature and message.usage.output_tokens == len(said)
    assert [(call.name, call.input["city"]) for call in calls] == [("f", "Köln"), ("f", "Bonn")]
    assert calls[0].id != calls[1].id
    one = await both_ways(tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in one.content] == ["thinking", "text", "tool_use"]


@pytest.mark.parametrize(
    ("said", "finish", "fields", "wanted"),
    [
        (b"\0", "stop", {}, ("", "end_turn", None)),
        ([97, 318], "stop", {"stop_sequences": ["<|im_start|>"]}, ("a", "stop_sequence", "<|im_start|>")),
        ([318, 0], "stop", {"stop_sequences": ["<|im_end|>"]}, ("", "end_turn", None)),
        (b"abcd", "length", {}, ("abcd", "max_tokens", None)),
        (b"abcd", "length", {"max_tokens": 64_000}, ("abcd", "model_context_window_exceeded", None)),
        (b"abcd", "length", {"stop_sequences": ["d", "bc"]}, ("a", "stop_sequence", "bc")),
    ],
)
async def test_why_it_stopped(engine, both_ways, said, finish, fields, wanted):
    engine.say(said, finish)
    message = await both_ways(**fields)
    assert (*(block.text for block in message.content), message.stop_reason, message.stop_sequence) == wanted


async def test_a_call_that_breaks_off_is_no_call_unless_the_tools_are_eager(engine, official, both_ways):
    said = (CALL % 'Bonn", "dry_run": "yes').partition("yes")[0]
    engine.say(said.encode(), "length")
    assert [block.text for block in (await both_ways(tools=TOOLS)).content] == [said]
    eager = await streamed_message(official, **ASK, tools=[TOOLS[0] | {"eager_input_streaming": True}])
    assert (eager.content[0].input, eager.stop_reason) == ({"city": "Bonn"}, "max_tokens")


async def test_usage_sets_cache_hits_apart_and_adds_up_to_the_count(engine, official, both_ways):
    engine.script[0] = replace(engine.script[0], cached_tokens=64)
    ask = {"system": [text("S" * 99, **CACHED)], "tools": TOOLS}
    usage = (await both_ways(**ask)).usage
    count = partial(official.messages.count_tokens, model="tiny", messages=[USER])
    prompt = len(engine.started.get_nowait().request.prompt)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt - 64, 64)
    assert (await count(**ask)).input_tokens == prompt
    assert (await count(system="\1" * 30_000)).input_tokens > 30_000  # which is past the session


async def test_what_claude_code_sends(serve_checkpoint, prompt_of):
    serve_checkpoint(SHOWS_ALL)
    calls = [{"type": "tool_use", "id": id, "name": "f", "input": {"city": id}} for id in "ab"]
    thoughts = [
        {"type": "thinking", "thinking": "T", "signature": "x"},
        {"type": "redacted_thinking", "data": ""},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("R")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "E", "is_error": True, **CACHED},
    ]
    body = {
        "max_tokens": 32_000,
        "stream": True,
        "metadata": {"user_id": "u"},
        "system": [text("x-anthropic-billing-header: cch=1;"), text("S1", **CACHED), text("S2")],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tools": [TOOLS[0] | CACHED],
        "messages": [
            user(text("U1"), text("U2")),
            {"role": "assistant", "content": [*thoughts, text("A"), *calls]},
            user(*results, text("U3")),
            {"role": "user", "content": "U4"},
        ],
    }
    made = [{"id": id, "function": {"name": "f", "arguments": {"city": id}}} for id in "ab"]
    messages = [
        {"role": "system", "content": "S1\nS2"},
        user(text("U1"), text("U2")),
        {"role": "assistant", "content": "A", "reasoning_content": "T", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "R"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: E"},
        {"role": "user", "content": "U3\n\nU4"},
    ]
    chat = {"messages": messages, "tools": CHAT_TOOLS, "reasoning_effort": "high"}
    assert await prompt_of(body, f"{ROUTE}?beta=true") == await prompt_of(chat)


async def test_each_form_of_thinking(client, engine, serve_checkpoint, prompt_of):
    serve_checkpoint(SHOWS_ALL)
    for thinking, opening, budget in [
        (None, "//", None),
        ({"type": "adaptive"}, "True//", None),
        ({"type": "enabled", "budget_tokens": 9}, "True//", 9),
        ({"type": "disabled"}, "False/none/", 0),
    ]:
        assert await prompt_of(ASK | {"thinking": thinking}, ROUTE) == f"{opening}<user>|X>"
        await client.session.post(ROUTE, json=ASK | {"thinking": thinking})
        await client.plain({"messages": [USER], "thinking_token_budget": budget})
        ours, chats = (engine.started.get_nowait().request.rules for _ in range(2))
        assert ours == chats and (ours is None) == (budget is None)


async def test_omitted_thinking_comes_back_in_its_signature(engine, serve_checkpoint, both_ways, prompt_of):
    serve_checkpoint(SHOWS_ALL)
    engine.say("<think>é</think>A".encode(), "stop")
    message = await both_ways(thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""
    messages = [USER, {"role": "assistant", "content": message.to_dict()["content"]}, USER]
    assert "<assistant>é|A<user>" in await prompt_of(ASK | {"messages": messages}, ROUTE)


async def test_prefill_and_documents(serve_checkpoint, prompt_of):
    async def prompt(*messages):
        return (await prompt_of(ASK | {"messages": messages}, ROUTE)).removeprefix("//")

    serve_checkpoint(SHOWS_ALL)
    assert await prompt(USER, {"role": "assistant", "content": "{"}) == "<user>|X<assistant>|{"
    assert await prompt(USER, {"role": "assistant", "content": ""}) == "<user>|X>"
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    assert await prompt(user(document, text("Q"))) == "<user>|T\nD\nQ>"


async def test_a_later_system_message_is_never_lost(serve_checkpoint, prompt_of):
    body = ASK | {"messages": [USER, {"role": "system", "content": "S"}]}
    serve_checkpoint(SHOWS_ALL)
    assert await prompt_of(body, ROUTE) == "//<user>|X<system>|S>"
    serve_checkpoint(SHOWS_ALL.replace("in messages", "in messages if m.role != 'system'"))
    assert await prompt_of(body, ROUTE) == "//<user>|X\n\nS>"


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "tool", "name": "f"}}, {"tool_choice": CHAT_TOOLS[0]}),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"guided_json": SCHEMA}),
        ({"output_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        2 * ({"temperature": 0.5, "top_k": 3, "top_p": 0.5, "cache_salt": "s", "priority": 2},),
    ],
)
async def test_the_engine_is_asked_as_for_a_chat(client, engine, sent, ours, chats):
    assert (await client.session.post(ROUTE, json=ASK | {"tools": TOOLS, "seed": 1} | ours)).status == 200
    chat = ASK | {"tools": CHAT_TOOLS, "seed": 1}
    assert engine.started.get_nowait().request == await sent(chat | chats) != await sent(chat)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "X"}]}, "role"),
        ({"messages": [user({"type": "text"})]}, "needs `text`"),
        ({"messages": [user({"type": "search_result", "source": "s"})]}, "'search_result' is not served"),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "PDF"),
        ({"messages": [user({"type": "image", "source": {"type": "file"}})]}, "'base64' or 'url'"),
        ({"messages": [user(text("\1" * 30_000))]}, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [TOOLS[0] | {"name": "a b"}]}, "'a b'"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [TOOLS[0] | {"allowed_callers": ["code_execution_20260120"]}]}, "allowed_callers"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "g"}}, "'g'"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"n": 2}, "$.n"),
        ({"mirostat": 2}, "mirostat"),
    ],
)
async def test_refusals_come_before_the_stream(client, engine, fields, words):
    response = await client.session.post(ROUTE, json=ASK | {"stream": True} | fields)
    error = anthropic.types.ErrorResponse.model_validate(await response.json()).error
    assert (response.status, error.type) == (400, "invalid_request_error") and words in error.message
    assert engine.started.empty()


async def test_the_clients_tool_runner_does_without_a_thread(engine, official):
    @anthropic.beta_async_tool
    async def f(city: str) -> str:
        engine.say(f"{city}: rain".encode(), "stop")
        return "rain"

    engine.say((CALL % "Bonn").encode(), "stop")
    message = await official.beta.messages.tool_runner(**ASK, tools=[f]).until_done()
    assert message.content[0].text == "Bonn: rain"


async def test_a_failure_in_mid_stream_raises(engine, official):
    engine.say(b"ab", "error", error="broken")
    with pytest.raises(anthropic.APIStatusError, match="broken") as raised:
        await streamed_message(official, **ASK)
    assert raised.value.body == {"type": "error", "error": {"type": "api_error", "message": "broken"}}
