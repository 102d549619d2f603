"""/v1/responses, through the official client. A prompt must be the one that the same chat makes."""

import json

import openai
import pytest
from msgspec.structs import replace
from openai.types.responses import Response

from nybble.server.api.responses.store import ENTRY_BYTES, ResponseStore, StoredResponse
from nybble.server.limits import REPLIES_BYTES
from support.official import streamed_response, validated_response_event

ROUTE = "/v1/responses"
ASK = {"model": "tiny", "input": "X"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
TOOLS, CHAT_TOOLS = [{"type": "function", **FUNCTION}], [{"type": "function", "function": FUNCTION}]
SHOWS_ALL = (
    "{# </think> #}{{ reasoning_effort }}{{ verbosity }}{% for m in messages %}"
    "<{{ m.role }}>{{ m.reasoning_content }}|{{ m.content }}{{ m.tool_call_id }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ '>' if add_generation_prompt }}"
)
CALL = '<tool_call>{"name": "%s", "arguments": {"city": "Köln"}}</tool_call>'


def message(role, text, kind="input_text"):
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


@pytest.fixture(autouse=True)
def model_that_reasons(serve_checkpoint):
    serve_checkpoint(SHOWS_ALL)


@pytest.fixture
async def official(client):
    async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="k", max_retries=0) as sdk:
        client.session.headers["Authorization"] = "Bearer k"
        yield sdk


@pytest.fixture
def both_ways(official):
    """The plain response, which must be the streamed one and the stored one but for its ids."""

    def bare(response):
        varying = {"id": True, "created_at": True, "completed_at": True}
        return response.model_dump(exclude=varying | {"output": {"__all__": {"id", "call_id"}}})

    async def both_ways(**fields):
        plain = await official.responses.create(**ASK | fields)
        Response.model_validate_json(plain.to_json(), strict=True)
        streamed = await streamed_response(official, **ASK | fields)
        assert bare(plain) == bare(streamed)
        for each in (plain, streamed):
            assert (await official.responses.retrieve(each.id)).to_dict() == each.to_dict()
        return plain

    return both_ways


@pytest.mark.parametrize("together", [1, 5, 999])
async def test_reasoning_text_and_calls_are_items(engine, both_ways, together):
    said = f"<think>é 100%</think>So\u2028{CALL % 'f'}\n{CALL % 'n__f'}".encode()
    engine.say(said, "stop", together=together)
    engine.script[0] = replace(engine.script[0], cached_tokens=7)
    space = {"type": "namespace", "name": "n", "description": "", "tools": TOOLS}
    response = await both_ways(tools=[*TOOLS, space], metadata={"a": "b"})
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("é 100%", "So\u2028")
    assert [(call.namespace, call.name) for call in calls] == [(None, "f"), ("n", "f")]
    assert json.loads(calls[0].arguments) == {"city": "Köln"} and calls[0].call_id != calls[1].call_id
    assert (response.status, response.metadata) == ("completed", {"a": "b"})
    usage, prompt = response.usage, len(engine.started.get_nowait().request.prompt)
    assert (usage.input_tokens, usage.output_tokens) == (prompt, len(said))
    assert usage.input_tokens_details.cached_tokens == 7
    assert (
        0 <= usage.output_tokens_details.reasoning_tokens - len("<think>é 100%".encode()) < min(together, 8)
    )


async def test_an_answer_that_is_cut_short_or_empty(engine, both_ways):
    response = await both_ways(max_output_tokens=64_000)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output_text) == ("incomplete", "ok")
    engine.say(b"\0", "stop")
    assert (await both_ways()).output[0].content[0].text == ""


async def test_a_streamed_call_that_breaks_off_is_incomplete(engine, official, prompt_of):
    said = (CALL % "f").partition("ln")[0]
    engine.say(said.encode(), "length")
    response = await streamed_response(official, **ASK, tools=TOOLS)
    call, *_ = response.output
    assert (call.type, call.status) == ("function_call", "incomplete")
    resent = [message("user", "X"), *response.to_dict()["output"]]
    assert await prompt_of({"input": resent}, ROUTE) == f"<user>|X<assistant>|{said}"
    later = {"previous_response_id": response.id, "input": "U"}
    assert await prompt_of(later, ROUTE) == f"<user>|X<assistant>|{said}<user>|U>"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "R"}
    assert (await prompt_of(later | {"input": [result]}, ROUTE)).count("Kö") == 2


async def test_log_probabilities(engine, both_ways):
    engine.say("%é\0".encode(), "stop", top=((ord("b"), -0.5),))
    (part,) = (await both_ways(include=["message.output_text.logprobs"], top_logprobs=1)).output[0].content
    assert [(each.bytes, each.logprob) for each in part.logprobs] == [([37], -1), ([0xC3], -2), ([0xA9], -3)]
    assert {(top.token, top.logprob) for each in part.logprobs for top in each.top_logprobs} == {("b", -0.5)}


async def test_what_codex_sends(prompt_of):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "T"}]}
    body = {
        "instructions": "S1",
        "input": [
            *(message("developer", "S2"), message("user", "U1"), message("user", "U2")),
            *(thought | {"encrypted_content": None}, message("assistant", "A", "output_text")),
            *({"type": "function_call", "call_id": id, "name": "f", "arguments": '{"a": 1}'} for id in "ab"),
            {"type": "function_call_output", "call_id": "a", "output": "R1"},
            {
                "type": "function_call_output",
                "call_id": "b",
                "output": [{"type": "input_text", "text": "R2"}],
            },
        ],
        "tools": TOOLS,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "high"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
    }
    made = [{"id": id, "function": {"name": "f", "arguments": {"a": 1}}} for id in "ab"]
    messages = [
        {"role": "system", "content": "S1\n\nS2"},
        {"role": "user", "content": "U1\n\nU2"},
        {"role": "assistant", "content": "A", "reasoning_content": "T", "tool_calls": made},
        {"role": "tool", "tool_call_id": "a", "content": "R1"},
        {"role": "tool", "tool_call_id": "b", "content": "R2"},
    ]
    chat = {"messages": messages, "tools": CHAT_TOOLS, "reasoning_effort": "low", "verbosity": "high"}
    assert await prompt_of(body, ROUTE) == await prompt_of(chat)


async def test_every_way_to_carry_a_conversation_gives_one_prompt(engine, official, prompt_of):
    engine.say(f"<think>T</think>A{CALL % 'f'}".encode(), "stop")
    ask = {"model": "tiny", "tools": TOOLS, "include": ["reasoning.encrypted_content"]}
    first = await official.responses.create(**ask, input="U", instructions="not carried over")
    items = first.to_dict()["output"]
    result = {"type": "function_call_output", "call_id": items[2]["call_id"], "output": "R"}

    async def prompt(*between, **fields):
        return await prompt_of({"input": [*between, result], **fields}, ROUTE)

    wanted, user = await prompt(previous_response_id=first.id), message("user", "U")
    assert wanted.startswith("<user>|U<assistant>T|A") and "Köln" in wanted
    assert await prompt(user, *items) == wanted
    assert await prompt(user, items[0] | {"content": None}, *items[1:]) == wanted
    assert (
        await prompt(
            user, {"id": items[0]["id"]}, *({"type": "item_reference", "id": i["id"]} for i in items[1:])
        )
        == wanted
    )

    engine.say(b"B", "stop")
    second = await streamed_response(official, model="tiny", previous_response_id=first.id, input=[result])
    third = {"previous_response_id": second.id, "input": "V"}
    longer = await prompt_of(third, ROUTE)
    assert longer == f"{wanted[:-1]}<assistant>|B<user>|V>"
    assert await prompt_of(third | {"reasoning": {"context": "current_turn"}}, ROUTE) == longer.replace(
        ">T|", ">|"
    )
    counted = await official.responses.input_tokens.count(**third)
    assert counted.input_tokens == (await official.responses.create(model="", **third)).usage.input_tokens


async def test_the_model_is_told_of_a_namespace_once(prompt_of):
    functions = [*TOOLS, TOOLS[0] | {"name": "g"}]
    space = {"type": "namespace", "name": "n", "description": "Weather.", "tools": functions}
    prompt = await prompt_of(ASK | {"tools": [space]}, ROUTE)
    assert [prompt.count(words) for words in ('"n__f"', '"n__g"', "Weather.")] == [1, 1, 1]


async def test_an_unfinished_answer_is_continued(official, prompt_of):
    items = [message("user", "U"), message("assistant", "A", "output_text")]
    assert await prompt_of({"input": items}, ROUTE) == "<user>|U<assistant>|A>"
    items[1]["status"] = "incomplete"
    assert await prompt_of({"input": items}, ROUTE) == "<user>|U<assistant>|A"
    later = {
        "previous_response_id": (await official.responses.create(model="", input=items)).id,
        "input": "V",
    }
    assert await prompt_of(later, ROUTE) == "<user>|U<assistant>|Aok<user>|V>"


async def test_auto_truncation_drops_the_oldest_turns(client, official, prompt_of):
    async def kept(session_len, **fields):
        client.server.llm.session_len = session_len
        prompt = await prompt_of(body | fields, ROUTE)
        return "".join(mark for mark in "SABCDEFG" if mark * 1000 in prompt)

    def call(mark):
        yield {"type": "function_call", "call_id": mark, "name": "f", "arguments": "{}"}
        yield {"type": "function_call_output", "call_id": mark, "output": mark * 1000}

    talk = map(message, ["user", "assistant"] * 2 + ["user"], (mark * 1000 for mark in "ABCDE"))
    body = {"instructions": "S" * 1000, "input": [*talk, *call("F"), *call("G")], "truncation": "auto"}
    assert await kept(9000, max_output_tokens=10) == "SABCDEFG"
    assert await kept(9000) == "SCDEFG"  # a quarter is left for the answer
    assert await kept(6000) == "SEFG"
    assert await kept(5000) == await kept(3500) == "SEG"
    response = await official.responses.create(model="", **body)
    counted = await official.responses.input_tokens.count(**body)
    assert (response.truncation, response.usage.input_tokens) == ("auto", counted.input_tokens)
    assert (await client.session.post(ROUTE, json=body | {"truncation": "disabled"})).status == 400


async def test_a_large_stored_response_counts_as_unsent_reply(client, official):
    id = (await official.responses.create(**ASK, metadata={"a": "b" * 300_000})).id
    assert len((await official.responses.retrieve(id)).metadata["a"]) == 300_000
    client.server.admission.reply_bytes.total = 2 * REPLIES_BYTES
    with pytest.raises(openai.RateLimitError):
        await official.responses.retrieve(id)
    with pytest.raises(openai.NotFoundError, match="input_items is not served"):
        await official.responses.input_items.list(id)


async def test_only_its_own_key_can_use_a_response_until_it_is_deleted(official):
    async def assert_unknown(sdk, response):
        for call in (sdk.responses.retrieve, sdk.responses.delete):
            with pytest.raises(openai.NotFoundError):
                await call(response.id)
        with pytest.raises(openai.NotFoundError, match="item"):
            await sdk.responses.create(model="", input=[{"id": response.output[0].id}])
        with pytest.raises(openai.BadRequestError, match=r"previous response .* was not found"):
            await sdk.responses.create(**ASK, previous_response_id=response.id)

    await assert_unknown(official, await official.responses.create(**ASK, store=False))
    first = await official.responses.create(**ASK)
    await assert_unknown(official.with_options(api_key="other"), first)
    second = await official.responses.create(**ASK, previous_response_id=first.id)
    await official.responses.delete(first.id)
    await assert_unknown(official, first)
    with pytest.raises(openai.BadRequestError, match="A response before"):
        await official.responses.create(**ASK, previous_response_id=second.id)


async def test_stored_items_count_as_part_of_the_body(client, engine, official):
    engine.say(b"a" * 1000, together=1000)
    reference = {"id": (await official.responses.create(**ASK)).output[0].id}
    assert (await client.session.post(ROUTE, json={"input": [reference] * 5000})).status == 413


def test_the_store_is_bounded_and_the_largest_holder_makes_room():
    def kept(caller, ids):
        return "".join(id for id in ids if store.get(caller, id))

    store, entry = ResponseStore(limit=6 * ENTRY_BYTES), StoredResponse(b"", None, b"", ())
    for caller, ids in ((b"quiet", "ab"), (b"busy", "cdef")):
        for id in ids:
            store.put(caller, id, entry)
    assert kept(b"busy", "c")  # which makes it the last to go
    for id in "gh":
        store.put(b"busy", id, entry)
    store.put(b"new", "i", entry)
    store.put(b"new", "j", StoredResponse(bytes(3 * ENTRY_BYTES), None, b"", ()))
    assert (kept(b"quiet", "ab"), kept(b"busy", "cdefgh"), kept(b"new", "ij")) == ("ab", "cgh", "i")
    assert store.bytes == 6 * ENTRY_BYTES


ALLOWED = {"type": "allowed_tools", "mode": "required"}


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        2 * ({"tool_choice": "none"},),
        ({"tool_choice": {"type": "function", "name": "f"}}, {"tool_choice": CHAT_TOOLS[0]}),
        (
            {"tool_choice": ALLOWED | {"tools": [{"type": "function", "name": "f"}]}},
            {"tool_choice": "required"},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}},
            {"guided_json": SCHEMA},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        (
            {"max_output_tokens": 5, "temperature": 0.5, "top_k": 3},
            {"max_tokens": 5, "temperature": 0.5, "top_k": 3},
        ),
    ],
)
async def test_the_engine_is_asked_as_for_a_chat(client, engine, sent, ours, chats):
    assert (await client.session.post(ROUTE, json=ASK | {"tools": TOOLS, "seed": 1} | ours)).status == 200
    chat = {"messages": [{"role": "user", "content": "X"}], "tools": CHAT_TOOLS, "seed": 1}
    assert engine.started.get_nowait().request == await sent(chat | chats) != await sent(chat)


REFUSALS = [
    ({"input": []}, "input", "Give an"),
    ({"input": [{"role": "user"}]}, "input", "needs `content`"),
    ({"input": [message("user", "X", "input_file")]}, "input", "'input_file'"),
    ({"input": [message("user", "X", "input_image")]}, "input", "image_url"),
    ({"input": [{"type": "web_search_call", "id": "a"}]}, "input", "'web_search_call'"),
    ({"input": "\1" * 30_000, "truncation": "auto"}, "input", "maximum context length"),
    ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
    ({"tools": [{"type": "custom", "name": "patch"}]}, "tools", "'custom'"),
    ({"tools": [TOOLS[0] | {"allowed_callers": ["programmatic"]}]}, "tools", "allowed_callers"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text.format", "both"),
    ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
    ({"reasoning": {"mode": "pro"}}, "reasoning", "'pro'"),
    *(
        ({name: True}, name, "not supported")
        for name in ("background", "conversation", "prompt", "moderation")
    ),
]


async def test_refusals_come_before_the_stream(client, engine):
    for fields, param, words in REFUSALS:
        response = await client.session.post(ROUTE, json=ASK | {"stream": True} | fields)
        error = (await response.json())["error"]
        assert (response.status, error["param"]) == (400, param) and words in error["message"], error
    assert engine.started.empty()


@pytest.mark.parametrize("said", [b"", b"ab"])
async def test_a_failure_in_mid_stream_ends_the_response_and_raises(client, engine, official, said):
    engine.say(said, "error", error="broken")
    with pytest.raises(openai.APIError, match="broken"):
        await streamed_response(official, **ASK)
    text = await (await client.session.post(ROUTE, json=ASK | {"stream": True})).text()
    names, bodies = zip(*(each.split("\ndata: ") for each in text.split("\n\n")[:-1]), strict=True)
    first, *_, failed, error = events = [validated_response_event(json.loads(body)) for body in bodies]
    assert [(f"event: {each.type}", each.sequence_number) for each in events] == [
        (name, number) for number, name in enumerate(names)
    ]
    assert (first.type, failed.response.error.message, error.message) == ("response.created", *["broken"] * 2)
