"""Fields of OpenAI, vLLM, SGLang, LMDeploy and llama.cpp: each is honoured, refused, or changes nothing."""

import json

import pytest

from nybble import NybbleError
from nybble.server.generate.inputs import InputProcessor
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.drawings import noise, part, user

USER = {"role": "user", "content": "XY"}
CHAT, COMPLETION = {"messages": [USER]}, {"prompt": "XY"}
ROUTES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION, "/generate": COMPLETION}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FORMATTED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
DIGITS = {"response_format": {"type": "regex_schema", "regex_schema": "[0-9]+"}}
THINKING = "{# </think> #}{{ messages[0].content }}"
BOS = 317


@pytest.fixture
def post(client):
    async def post(route, body, status=200):
        async with client.session.post(route, json=body) as response:
            assert response.status == status, (body, await response.text())
            return await response.json()

    return post


@pytest.fixture
def asked(post, engine):
    """What the engine is asked, by any route."""

    async def asked(route, fields):
        await post(route, ROUTES[route] | ({} if "random_seed" in fields else {"seed": 1}) | fields)
        return engine.started.get_nowait().request

    return asked


SYNONYMS = [
    *(({name: 5}, {"max_tokens": 5}) for name in ("max_new_tokens", "max_output_tokens", "n_predict")),
    ({"max_completion_tokens": 5}, {"max_tokens": 5}),
    ({"max_tokens": 9, "max_new_tokens": 5}, {"max_tokens": 5}),
    ({"max_new_tokens": 5, "max_tokens": 7, "max_completion_tokens": 9}, {"max_tokens": 5}),
    ({"max_new_tokens": 9, "max_completion_tokens": 5}, {"max_tokens": 5}),
    ({"random_seed": 7}, {"seed": 7}),
    ({"repeat_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ({"do_sample": False, "temperature": 0.5}, {"temperature": 0}),
    ({"guided_json": SCHEMA}, FORMATTED),
    ({"json_schema": json.dumps(SCHEMA)}, FORMATTED),
    ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, FORMATTED),
    ({"guided_decoding": {"json": SCHEMA, "backend": "any"}}, FORMATTED),
    ({"structured_outputs": {"json": SCHEMA}, "response_format": {"type": "text"}}, FORMATTED),
    ({"response_format": {"type": "json_object", "json_schema": SCHEMA}}, FORMATTED),
    ({"response_format": {"type": "json_object", "json_schema": {"name": "a", "schema": SCHEMA}}}, FORMATTED),
    ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, FORMATTED),
    ({"structured_outputs": {"json_object": True}}, {"response_format": {"type": "json_object"}}),
    *(({name: "[0-9]+"}, DIGITS) for name in ("regex", "guided_regex")),
    ({"guided_decoding": {"regex": "[0-9]+"}}, DIGITS),
]


@pytest.mark.parametrize("route", ROUTES)
async def test_another_name_does_what_ours_does(asked, route):
    plain = await asked(route, {})
    for theirs, ours in SYNONYMS:
        assert await asked(route, theirs) == await asked(route, ours) != plain, theirs


@pytest.mark.parametrize("route", ROUTES)
async def test_stops_of_every_name_all_hold(post, engine, route):
    engine.say(b"abcdef")
    for fields, wanted in [
        ({"stop_words": ["c"]}, "ab"),
        ({"stop_sequences": "d"}, "abc"),
        ({"stop": "e", "stop_words": ["bc"]}, "a"),
        ({"stop": "b", "stop_sequences": ["e"]}, "a"),
    ]:
        reply = await post(route, ROUTES[route] | fields)
        choice = reply.get("choices", [reply])[0]
        assert (choice["message"]["content"] if "message" in choice else choice["text"]) == wanted


async def test_a_special_token_can_be_a_stop_word(sent):
    assert 318 in (await sent(CHAT | {"stop_words": ["<|im_start|>"]})).stop_ids


@pytest.mark.parametrize("route", ROUTES)
async def test_bad_tokens_are_banned(asked, route):
    request = await asked(route, {"bad_token_ids": [5], "bad_words": ["X"], "logit_bias": {"5": 100, "6": 1}})
    assert request.logit_bias == {5: -1e9, ord("X"): -1e9, 6: 1}


async def test_a_system_field_is_a_system_message(sent, post):
    def system(text):
        return {"messages": [{"role": "system", "content": text}, USER]}

    wanted = (await sent(system("S"))).prompt
    for fields in ({"system": "S"}, {"system": [{"type": "text", "text": "S"}]}, {"instructions": "S"}):
        assert (
            (await sent(CHAT | fields)).prompt == (await post("/tokenize", CHAT | fields))["tokens"] == wanted
        )
    assert (await sent(system("T") | {"system": "S"})).prompt == (await sent(system("S\n\nT"))).prompt


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"reasoning_effort": "low"}, "True low "),
        ({"reasoning_effort": "none"}, "False none "),
        ({"reasoning": {"effort": "high"}}, "True high "),
        ({"reasoning": {"enabled": False}}, "False  "),
        ({"thinking": {"type": "disabled"}}, "False  "),
        ({"enable_thinking": False}, "False  "),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "False low "),
        ({"verbosity": "low"}, "  low"),
    ],
)
async def test_reasoning_fields_reach_the_template(sent, post, serve_checkpoint, fields, wanted):
    serve_checkpoint("{{ enable_thinking }} {{ reasoning_effort }} {{ verbosity }}")
    assert (await post("/detokenize", {"tokens": (await sent(CHAT | fields)).prompt}))["prompt"] == wanted
    assert (await post("/tokenize", CHAT | fields))["tokens"] == (await sent(CHAT | fields)).prompt


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"include_reasoning": False}, "Yes"),
        ({"reasoning": {"exclude": True}}, "Yes"),
        ({"separate_reasoning": False}, "<think>Hm</think>Yes"),
        ({"reasoning_format": "none"}, "<think>Hm</think>Yes"),
    ],
)
async def test_reasoning_can_be_left_out_or_left_in_the_content(
    client, engine, serve_checkpoint, fields, content
):
    serve_checkpoint(THINKING)
    engine.say(b"<think>Hm</think>Yes")
    whole = (await client.plain(CHAT | fields))["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in await client.sse(CHAT | fields)]
    assert whole["content"] == "".join(delta.get("content", "") for delta in deltas) == content
    assert not any("reasoning_content" in each for each in (whole, *deltas))


# A value that changes an answer elsewhere, and one that does not.
REFUSED = {
    "lora": ([{"id": 0, "scale": 1}], []),
    "typical_p": (0.9, 1.0),
    "mirostat": (2, 0),
    "dynatemp_range": (0.5, 0.0),
    "xtc_probability": (0.5, 0.0),
    "dry_multiplier": (0.8, 0.0),
    "top_n_sigma": (1.5, -1.0),
    "adaptive_target": (0.0, -1.0),
    "min_keep": (5, 0),
    "n_cmpl": (2, 1),
    "n_probs": (3, 0),
    "n_indent": (4, 0),
    "t_max_predict_ms": (100, -1),
    "stop_regex": ("a+", []),
    "custom_logit_processor": ("code", None),
    "logits_processors": (["name"], []),
    "session_params": ({"id": "a"}, {}),
    "sampling_params": ({"max_new_tokens": 1}, {}),
    "prompt_embeds": ("AAAA", None),
    "image_data": ("data:,", []),
    "repetition_detection": ({"max_pattern_size": 3}, None),
    "vllm_xargs": ({"a": 1}, {}),
    "watermarking": (True, False),
    "logprob_token_ids": ([1], []),
    "top_logprobs_num": (3, 0),
    "return_hidden_states": (True, False),
    "structured_outputs": ({"structural_tag": "{}"}, {}),
    "guided_decoding": (
        {"json": SCHEMA, "disable_additional_properties": True},
        {"disable_additional_properties": True},
    ),
}


@pytest.mark.parametrize("route", ROUTES)
async def test_what_is_not_honoured_is_refused_unless_it_is_neutral(post, asked, route):
    plain = await asked(route, {})
    for name, (changing, neutral) in REFUSED.items():
        error = (await post(route, ROUTES[route] | {name: changing}, 400))["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")
        if (name, route) != ("image_data", "/generate"):
            assert await asked(route, {name: neutral}) == plain


@pytest.mark.parametrize(
    ("field", "harmless", "harmful"),
    [
        ({"repeat_last_n": 64}, {}, {"repeat_penalty": 1.1}),
        ({"samplers": ["top_k", "temperature"]}, {"temperature": 0}, {}),
        ({"return_tokens_as_token_ids": True}, {}, {"logprobs": True}),
        ({"mm_processor_kwargs": {"max_pixels": 9}}, {}, {"messages": [user(part(noise(8, 8)))]}),
        ({"max_dynamic_patch": 1}, {}, {"messages": [user(part(noise(8, 8)))]}),
    ],
)
async def test_a_field_with_nothing_to_change_is_accepted(client, field, harmless, harmful):
    await client.plain(CHAT | field | harmless)
    assert (await client.plain(CHAT | field | harmful, 400))["error"]["param"] == next(iter(field))


async def test_fields_that_change_no_answer_are_still_accepted(asked, post):
    fields = {"user": "u", "store": True, "service_tier": "flex", "prompt_cache_key": "k", "session_id": 3}
    fields |= {"length_penalty": 2, "mirostat_tau": 5, "cache_prompt": True, "n_predict": -1, "regex": ""}
    fields |= {"reasoning_effort": "low", "include_reasoning": False, "thinking": {"type": "enabled"}}
    for route in ROUTES:
        assert await asked(route, fields) == await asked(route, {})
    assert await post("/tokenize", CHAT | {"mirostat": 2, "n_probs": 1}) == await post("/tokenize", CHAT)


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("/v1/completions", COMPLETION | {"system": "S"}, "system", "Use /v1/chat/completions"),
        ("/v1/completions", COMPLETION | {"top_logprobs": 2}, "top_logprobs", "Use `logprobs`"),
        ("/v1/completions", COMPLETION | {"seed": 1, "random_seed": 2}, "random_seed", "disagree"),
        ("/v1/completions", COMPLETION | DIGITS | {"guided_json": SCHEMA}, "guided_json", "disagree"),
        ("/v1/completions", COMPLETION | {"repeat_penalty": 0}, "repeat_penalty", "`$.repeat_penalty`"),
        ("/v1/completions", COMPLETION | {"max_new_tokens": "5"}, "max_new_tokens", "got `str`"),
        ("/v1/completions", COMPLETION | {"json_schema": "{"}, "json_schema", "must be a JSON object"),
        ("/v1/completions", COMPLETION | {"guided_choice": ["x" * 999] * 300}, "guided_choice", "characters"),
        ("/v1/completions", COMPLETION | {"bad_token_ids": [320]}, "bad_token_ids", "outside"),
        ("/v1/completions", COMPLETION | {"cache_salt": "x" * 1025}, "cache_salt", "<= 1024"),
        ("/v1/completions", COMPLETION | {"priority": 2**63}, "priority", "<="),
        ("/generate", COMPLETION | {"logprobs": 2}, "logprobs", "Use /v1/completions"),
        ("/get_ppl", {"input": "XY", "lora": [{"id": 0}]}, "lora", "not supported"),
        ("/tokenize", COMPLETION | {"system": "S"}, "system", "goes with `messages`"),
        ("/tokenize", COMPLETION | {"parse_special": False}, "parse_special", "not supported"),
        (
            "/v1/chat/completions",
            CHAT | {"chat_template_kwargs": {"continue_final_message": True}},
            "chat_template_kwargs",
            "cannot set",
        ),
    ],
)
async def test_a_refusal_names_the_field_as_it_was_sent(post, route, body, param, words):
    error = (await post(route, body, 400))["error"]
    assert error["param"] == param and words in error["message"]


async def test_fields_inside_messages_and_tools(client, sent, serve_checkpoint, tmp_path_factory):
    serve_checkpoint("{{ messages[0].reasoning_content }}!")
    said = {"role": "assistant", "content": "A"}
    assert (await sent({"messages": [said | {"reasoning": "R"}]})).prompt == [*b"R!"]
    function = {"name": "f", "defer_loading": True}
    for body in [
        {"messages": [USER | {"tools": [{"type": "function", "function": {"name": "f"}}]}]},
        CHAT | {"tools": [{"type": "function", "function": function}]},
    ]:
        await client.plain(body, 400)
    await client.plain({"messages": [USER, said | {"prefix": False}]})
    client.server.llm.processor = InputProcessor(
        write_vision_checkpoint(tmp_path_factory.mktemp("v"), "internvl_chat")
    )
    await client.plain({"messages": [user(part(noise(56, 56), min_dynamic_patch=1))]})
    await client.plain({"messages": [user(part(noise(56, 56), min_dynamic_patch=4))]}, 400)


async def test_special_tokens_on_the_other_routes(post, asked, engine, own_tokenizer):
    own_tokenizer.missing_prefix = lambda ids: [BOS]
    bare = {"add_special_tokens": False}
    assert (await asked("/generate", {})).prompt == [BOS, *b"XY"]
    assert (await asked("/generate", bare)).prompt == [*b"XY"]
    assert (await post("/v1/encode", {"input": "XY"} | bare))["input_ids"] == [*b"XY"]
    assert (await post("/tokenize", COMPLETION | {"add_special": False}))["tokens"] == [*b"XY"]
    chat = (await post("/tokenize", CHAT))["tokens"]
    assert (await post("/tokenize", CHAT | {"add_special_tokens": True}))["tokens"] == [BOS, *chat]
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"}
    assert (await post("/tokenize", CHAT | tools))["tokens"] == chat
    assert (await post("/detokenize", {"tokens": [BOS, 88], "skip_special_tokens": True}))["prompt"] == "X"
    assert "2 tokens" in (await post("/get_ppl", {"input": "X"} | bare, 400))["error"]["message"]


@pytest.mark.parametrize("off", [False, "false", " False", 0, 0.0, "0"])
async def test_a_checkpoint_that_does_not_sample(sent, serve_checkpoint, off):
    serve_checkpoint(generation={"do_sample": off, "temperature": "0.5", "top_k": "20"})
    temperatures = [{}, {"do_sample": True}, {"temperature": 0.25}]
    samplings = [(await sent(CHAT | fields)).sampling for fields in temperatures]
    assert [(each.temperature, each.top_k) for each in samplings] == [(0, 20), (0.5, 20), (0.25, 20)]


@pytest.mark.parametrize(
    "stored", [{"do_sample": "never"}, {"do_sample": 2}, {"temperature": -1}, {"top_k": 0.5}, {"min_p": [0]}]
)
async def test_a_default_that_makes_no_sense_is_an_error(serve_checkpoint, stored):
    with pytest.raises(NybbleError, match=f"generation_config.json: {next(iter(stored))} is "):
        serve_checkpoint(generation=stored)
