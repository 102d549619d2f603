"""The request fields that vLLM adds to OpenAI's."""

from array import array

import pytest

from nybble.server.engine.grammar import GrammarBackend, GrammarMatcher
from nybble.server.engine.ipc.messages import NO_TOKEN_ERROR, Output, ThinkingBudget, Token, TokenBytes

USER, SAID = {"role": "user", "content": "XY"}, {"role": "assistant", "content": "Z "}
CHAT, COMPLETION = {"messages": [USER]}, {"prompt": "XYZ"}
TURNS = "{% for m in messages %}({{ m.content }}){% endfor %}{% if add_generation_prompt %}({% endif %}"
THINKING = "{# </think> #}{{ messages[-1].content }}"
BOS = 317


@pytest.mark.parametrize(
    ("template", "messages", "fields", "wanted"),
    [
        (TURNS, [USER, SAID], {}, b"(XY)(Z )("),
        (TURNS, [USER, SAID], {"add_generation_prompt": False}, b"(XY)(Z )"),
        (TURNS, [USER, SAID], {"continue_final_message": True}, b"(XY)(Z "),
        ("({{ ' ' + messages[0].content | trim }})", [SAID | {"content": "", "prefix": True}], {}, b"( "),
        (TURNS, [USER, SAID | {"prefix": True}], {}, b"(XY)(Z "),
        (TURNS, [USER, SAID | {"content": ")"}], {"continue_final_message": True}, b"(XY)()"),
        (
            TURNS.replace("content", "content | trim"),
            [USER, SAID],
            {"continue_final_message": True},
            b"(XY)(Z",
        ),
    ],
)
async def test_where_the_prompt_ends(client, sent, serve_checkpoint, template, messages, fields, wanted):
    serve_checkpoint(template)
    body = {"messages": messages} | fields
    assert bytes((await sent(body)).prompt) == wanted
    async with client.session.post("/tokenize", json=body) as response:
        assert bytes((await response.json())["tokens"]) == wanted


@pytest.mark.parametrize(
    ("begun", "said", "reasoning", "content"),
    [("<think>So", b" it is</think>Yes", " it is", "Yes"), ("Say", b" <think>", None, " <think>")],
)
async def test_a_continued_message_may_be_inside_its_thought(
    client, engine, serve_checkpoint, begun, said, reasoning, content
):
    serve_checkpoint("{{ messages[0].content }} Answer: " + THINKING)
    engine.say(said)
    body = {
        "messages": [USER | {"content": "Why <think>?"}, SAID | {"content": begun}],
        "continue_final_message": True,
    }
    message = (await client.plain(body))["choices"][0]["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


async def test_reasoning_is_written_under_both_names(client, engine, serve_checkpoint):
    serve_checkpoint(THINKING)
    engine.say(b"<think>Hm, yes</think>Yes")
    message = (await client.plain(CHAT))["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in await client.sse(CHAT)]
    for name in ("reasoning", "reasoning_content"):
        assert message[name] == "".join(delta.get(name, "") for delta in deltas) == "Hm, yes"


async def test_a_thinking_budget_reaches_the_engine_if_a_thought_could_pass_it(sent, serve_checkpoint):
    budgets = [
        {"thinking_token_budget": 8},
        {"thinking_budget_tokens": 8},
        {"thinking": {"budget_tokens": 8}},
    ]
    assert [(await sent(CHAT | budget)).rules for budget in budgets] == [None] * 3
    serve_checkpoint(THINKING, special=["</think>", "<think>"])
    for budget in budgets:
        for body in (CHAT, COMPLETION):
            assert (await sent(body | budget)).rules.thinking == ThinkingBudget(
                9, b"<think>", b"</think>", (317,)
            )
    assert (await sent(CHAT | budgets[0] | {"max_tokens": 8})).rules is None
    serve_checkpoint(THINKING + "<think>", special=["</think>"])
    assert (await sent(CHAT | {"reasoning_effort": "none"})).rules.thinking == ThinkingBudget(
        0, b"", b"</think>", (317,)
    )
    assert (await sent(CHAT | {"reasoning_effort": "low", "thinking_token_budget": -1})).rules is None


async def test_allowed_tokens_and_words_of_several_tokens(client, engine, sent):
    request = await sent(COMPLETION | {"bad_words": ["X", "YZ", "XZ"], "allowed_token_ids": [5, 9]})
    assert request.rules.bad_words == ((*b"YZ",), (*b" YZ",)) and list(request.logit_bias) == [ord("X")]
    assert array("i", request.rules.allowed).tolist() == [5, 9]
    assert (await sent(COMPLETION | {"bad_words": ["X"]})).rules is None
    assert (await sent(COMPLETION | {"bad_words": [" YZ"]})).rules.bad_words == request.rules.bad_words
    engine.say(b"", "error", error=NO_TOKEN_ERROR)
    await client.plain(COMPLETION, 400)


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"truncate_prompt_tokens": 3}, b"YZ"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, b"XY"),
        ({"truncate_prompt_tokens": 4}, b"XYZ"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 19_998}, b"Z"),
    ],
)
async def test_truncation_keeps_bos(sent, own_tokenizer, fields, wanted):
    own_tokenizer.missing_prefix = lambda ids: [BOS]
    assert (await sent(COMPLETION | fields)).prompt == [BOS, *wanted]


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"stop": "bc"}, "abc"),
        ({"stop_token_ids": [ord("d")]}, "abcd"),
        ({"stop_token_ids": [318]}, "abcd"),
        ({"stop_token_ids": [318], "skip_special_tokens": False}, "abcd<|im_start|>"),
    ],
)
async def test_the_stop_can_be_included(client, engine, fields, wanted):
    engine.say([*b"abcd", 318][: 4 + (318 in fields.get("stop_token_ids", ()))], "stop")
    body = COMPLETION | fields | {"include_stop_str_in_output": True}
    assert (await client.plain(body))["choices"][0]["text"] == wanted
    assert "".join(chunk["choices"][0]["text"] for chunk in await client.sse(body)) == wanted


@pytest.mark.parametrize("more", [{}, {"echo": True}, {"echo": True, "logprobs": 0}, {"logprobs": 0}])
async def test_prompt_logprobs(client, engine, serve_checkpoint, more):
    top = ((ord("Y"), -0.5), (ord("Q"), -1.5))
    scored = (Token(ord("Y"), -0.5, top), Token(ord("Z"), -7.0, top))
    engine.script = [
        Output(0, (), scored[:1]),
        Output(0, (Token(ord("Q"), -1.5, top),), scored[1:], finish="length"),
    ]
    y, q, z = (
        {str(ord(name)): {"logprob": logprob, "rank": rank, "decoded_token": name}}
        for name, logprob, rank in (("Y", -0.5, 1), ("Q", -1.5, 2), ("Z", -7.0, None))
    )
    (choice,) = (await client.plain(COMPLETION | more | {"prompt_logprobs": 2}))["choices"]
    assert choice["prompt_logprobs"] == [None, y | q, z | y | q]
    assert choice["text"] == "XYZ" * ("echo" in more) + "Q"
    if "logprobs" in more:
        assert choice["logprobs"]["tokens"] == list(choice["text"])
        assert choice["logprobs"]["top_logprobs"][-1] == {"Q": -1.5}
    request = engine.started.get_nowait().request
    assert request.score_prompt and request.sampling.top_logprobs == 2

    serve_checkpoint("{{ messages[0].content }}Z")
    reply = await client.plain(CHAT | {"prompt_logprobs": 0})
    assert reply["prompt_logprobs"] == [None, y, z] and reply["choices"][0]["message"]["content"] == "Q"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (CHAT | {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (COMPLETION | {"continue_final_message": True}, "continue_final_message"),
        (COMPLETION | {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        (COMPLETION | {"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt": "X" * 19_000, "prompt_logprobs": 20, "n": 16}, "prompt_logprobs"),
        (COMPLETION | {"allowed_token_ids": []}, "allowed_token_ids"),
        (COMPLETION | {"allowed_token_ids": [320]}, "allowed_token_ids"),
        (COMPLETION | {"allowed_token_ids": [ord("X")], "bad_words": ["X"]}, "allowed_token_ids"),
        (COMPLETION | {"bad_words": [""]}, "bad_words"),
        (COMPLETION | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ],
)
async def test_refusals(client, body, param):
    assert (await client.plain(body, 400))["error"]["param"] == param


def is_whole_answer(grammar, text):
    """As the engine reads the grammar."""
    backend = GrammarBackend(TokenBytes([bytes([byte]) for byte in range(256)], [], 256))
    each = GrammarMatcher(backend.tokenizer, grammar, frozenset())
    assert not each.error
    for byte in text.encode():
        if not (
            backend.masks([(each, ())])[0, byte // 32] >> byte % 32 & 1 and each.matcher.consume_token(byte)
        ):
            return False
    return each.matcher.is_accepting()


SUMS = """
    root ::= term ("+" term)*  # a comment }
    term ::= small_number | "(" root ")"
    small_number ::= [0-9]
"""
NAMED_AS_OURS = '?start: TEXT rule_1\nrule_1: "}" | "{" rule_1\nTEXT: /[ab]/\n%ignore " "  // a comment'
PAIR = {"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"}
REWRITTEN = PAIR | {"not": {"required": ["b"]}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_grammar": SUMS}, "1+(2+3)", "1+(2"),
        ({"structured_outputs": {"grammar": NAMED_AS_OURS}}, "a { }", "c{}"),
        ({"structured_outputs": {"json": PAIR, "disable_any_whitespace": True}}, '{"a":1}', '{"a": 1}'),
        ({"structured_outputs": {"json": REWRITTEN, "whitespace_pattern": ""}}, '{"a":1}', '{"a": 1}'),
        ({"guided_json": REWRITTEN, "guided_whitespace_pattern": r"[\t]?"}, '{"a":\t1}', '{"a": 1}'),
        ({"guided_json": PAIR, "guided_whitespace_pattern": " ?"}, '{"a": 1}', '{"a":  1}'),
    ],
)
async def test_grammars_and_whitespace(sent, serve_checkpoint, fields, good, bad):
    serve_checkpoint(THINKING)
    grammar = (await sent(CHAT | fields)).grammar
    for thought in ("", "<think>Hm</think>\n\n"):
        assert is_whole_answer(grammar, thought + good) and not is_whole_answer(grammar, thought + bad)


async def test_a_bad_grammar_is_refused_before_the_engine_sees_it(client):
    for grammar, reason in {
        "root ::= missing": "not valid GBNF",
        "root ::= " + "(" * 5000: "not valid GBNF",
        "start: missing": "missing",
        'start: "a"\n}\nother: %lark {\nstart: "b"': "cannot be enforced",
        '{"grammars": [{"lark_grammar": "start: /a/"}]}': "cannot be enforced",
        "x" * 300_000: "too large",
    }.items():
        assert reason in (await client.plain(CHAT | {"guided_grammar": grammar}, 400))["error"]["message"]
