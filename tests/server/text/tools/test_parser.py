"""Reasoning and calls, in the spellings of each family, cut in every way."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nybble.server.text.stops import StopStrings
from nybble.server.text.tools.conventions import (
    DEEPSEEK,
    GLM4,
    INTERNLM,
    KIMI,
    LFM2,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGS,
    PHI4,
    QWEN,
    with_variants,
)
from nybble.server.text.tools.formats import Tool, ToolUse
from nybble.server.text.tools.parser import MessageParser

FORMATS = [QWEN, LLAMA3, MISTRAL, MISTRAL_ARGS, INTERNLM, GLM4, DEEPSEEK, KIMI, LFM2]
TYPES = {
    "s": {"type": "string"},
    "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "n": {"type": "number"},
}
TOOLS = [Tool("get", {"properties": TYPES}), Tool("get_all")]
A, B = '{"city":"Köln","n":1e-2}', r'{"code": "}</tool_call>\\\"{", "deep": {"x": [{}]}}'
BOTH = [("get", A), ("get_all", B)]


def named(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def qwen(name, arguments):
    return f"<tool_call>\n{named(name, arguments)}\n</tool_call>"


def tagged(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(pieces, format, thinking="never", **use):
    parser = MessageParser(thinking, format and ToolUse(with_variants(format), TOOLS, **use))
    for piece in pieces:
        parser.feed(piece)
    parser.feed("", last=True)
    return parser.take()


def parse_every_way(text, format, thinking="never", **use):
    whole = parse([text], format, thinking, **use)
    for pieces in (text, *([text[:cut], "", text[cut:]] for cut in range(len(text)))):
        assert parse(pieces, format, thinking, **use) == whole
    return whole


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (QWEN, f"{qwen('get', A)}\n{qwen('get_all', B)}", "", BOTH),
        (QWEN, f"\n{qwen('get', A)}\n", "", BOTH[:1]),
        (QWEN, f"So: {qwen('get', A)} and {qwen('get_all', B)}\nDone <tool", "So: and Done <tool", BOTH),
        (QWEN, f'<tool_call>{{"arguments":{A},"name":"get"}}', "", BOTH[:1]),
        (QWEN, qwen("get", json.dumps(A)), "", BOTH[:1]),
        (QWEN, '<tool_call>{"name": "get"}</tool_call>', "", [("get", "{}")]),
        (QWEN, qwen("get", "null") + qwen("get", '""'), "", [("get", "{}")] * 2),
        (QWEN, qwen("get", '{"s": "if a:\n\tb"}'), "", [("get", r'{"s": "if a:\n\tb"}')]),
        (QWEN, qwen("get", r'"{\"s\": \"a\nb\"}"'), "", [("get", r'{"s": "a\nb"}')]),
        (QWEN, f"<tool_call>{{oops</tool_call>{qwen('get', A)}", "<tool_call>{oops</tool_call>", BOTH[:1]),
        (QWEN, f"{qwen('get', A)}\n{qwen('get', '{1}')}", qwen("get", "{1}"), BOTH[:1]),
        (LLAMA3, f"{named('get', A, 'parameters')}; {named('get_all', B, 'parameters')}", "", BOTH),
        (LLAMA3, f'\n{{"type": "function", "name": "get", "parameters": {A}}}', "", BOTH[:1]),
        (MISTRAL, f"[TOOL_CALLS] [{named('get', A)}, {named('get_all', B)}]", "", BOTH),
        (MISTRAL, f"[1] So[TOOL_CALLS][{named('get', A)}]\n\nDone", "[1] SoDone", BOTH[:1]),
        (MISTRAL, f"[TOOL_CALLS][{named('get', A)}, 3]", ", 3]", BOTH[:1]),
        (MISTRAL_ARGS, f"[TOOL_CALLS]get[ARGS]{A}[TOOL_CALLS]get_all[ARGS]{B}", "", BOTH),
        (
            INTERNLM,
            f"好<|action_start|><|plugin|>\n{named('get', A, 'parameters')}<|action_end|>",
            "好",
            BOTH[:1],
        ),
        (INTERNLM, f"<|action_start|> <|plugin|>{named('get_all', B)}\n<|action_end|>\n", "", BOTH[1:]),
        (LLAMA3, f"Say {named('get', A, 'parameters')} now", "Say now", BOTH[:1]),
        (LLAMA3, f"<|python_tag|>{named('get', A, 'parameters')}", "", BOTH[:1]),
        (LLAMA3, f"<function=get>{A}</function>", "", BOTH[:1]),
        (LLAMA3, "[get(s='Cork'), get_all()]", "", [("get", '{"s": "Cork"}'), ("get_all", "{}")]),
        (MISTRAL_ARGS, f"[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{A}", "", BOTH[:1]),
        (MISTRAL_ARGS, f"[TOOL_CALLS]get{A}", "", BOTH[:1]),
        (PHI4, f"functools[{named('get', A)}, {named('get_all', B)}]", "", BOTH),
        (QWEN, f"<tool_call>{named('get', A)[:-1]}</tool_call>", "", BOTH[:1]),
        (QWEN, f'<tool_call>{named("get", A)[:-1]}, "n": 1}}', ', "n": 1}', BOTH[:1]),
        (QWEN, tagged("get", s=1).replace("</parameter>\n", ""), "", [("get", '{"s": "1"}')]),
        (GLM4, f"get\n{A}<|assistant|>get_all\n{B}", "", BOTH),
    ],
)
def test_calls(format, text, content, calls):
    assert parse_every_way(text, format) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (QWEN, qwen("unknown", A)),
        (QWEN, qwen("get", "[1]")),
        (QWEN, qwen("get", "{'a': 1}")),
        (QWEN, qwen("get", A)[:40]),
        (QWEN, '<tool_call>{"name": "get", "args": {"a": 1}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "get", "arguments": {"a": "\\'),
        (QWEN, " Write <tool_call> tags, <tool_call><tool_call> or < tool_call>. "),
        (QWEN, tagged("unknown", s=1)),
        (QWEN, tagged("get", s=1).partition("</function>")[0]),
        (QWEN, tagged("get", s=1, n=2).replace("=n", "=s")),
        (LLAMA3, '{"name": "Ada", "age": 36} is she.'),
        (LLAMA3, '{"name": "get"}'),
        (LLAMA3, "x = [get(s='Cork')] in Python"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (MISTRAL_ARGS, "[TOOL_CALLS]getter[ARGS]{}"),
        (INTERNLM, "<|action_start|><|interpreter|>\nprint({})<|action_end|>"),
        (GLM4, "\nget well\n{}"),
        (GLM4, "get_al"),
    ],
)
def test_what_does_not_parse_is_content(format, text):
    assert parse_every_way(text, format) == ("", text, [])


def test_qwen3_coders_values_take_their_types_from_the_schema():
    code = "\n  if a < b: </function>\n"
    text = (
        f"{tagged('get', s=3, n=3, o=None, b=True)}\n{tagged('get', s=code, o=[1], n='?')}{tagged('get_all')}"
    )
    _, content, calls = parse_every_way(text, QWEN)
    assert content == "" and [(name, json.loads(arguments)) for name, arguments in calls] == [
        ("get", {"s": "3", "n": 3, "o": None, "b": True}),
        ("get", {"s": code, "o": "[1]", "n": "?"}),
        ("get_all", {}),
    ]


def test_arguments_nested_without_end_are_content():
    text = qwen("get", '{"a":' + "[" * 100_000 + "]" * 100_000 + "}")
    assert parse([text], QWEN) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "wanted"),
    [
        ("maybe", "<think>\nHm </ <think>\n</think>\n\n  Yes", ("Hm </ <think>\n", "  Yes", [])),
        ("maybe", "\n<think>\n\n</think>\n\nYes</think>", ("", "Yes</think>", [])),
        ("maybe", " <thin ice <think>", ("", " <thin ice <think>", [])),
        ("maybe", "<think>Cut </thi", ("Cut </thi", "", [])),
        ("begun", f"{qwen('get', B)}?</think>\n\n{qwen('get', A)}", (qwen("get", B) + "?", "", BOTH[:1])),
        ("never", "<think>Hm</think>", ("", "<think>Hm</think>", [])),
    ],
)
def test_reasoning(thinking, text, wanted):
    assert parse_every_way(text, QWEN, thinking) == wanted


def test_one_call_may_be_the_limit():
    assert parse_every_way(qwen("get", A) + qwen("get", B), QWEN, several=False) == ("", "", BOTH[:1])


@pytest.mark.parametrize(
    ("text", "inline", "wanted"),
    [
        ("<think>One. Two.</think>\n\nAt six. Two", False, ("One. Two.", "At six. ")),
        ("<think>One. Two.</think>\n\nAt six.\nMore", True, ("", "<think>One. Two.</think>\n\nAt six.")),
        ("Two", False, ("", "")),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_the_thought(text, inline, wanted):
    for pieces in ([text], text):
        parser = MessageParser("maybe", None, stops=StopStrings(["Two", "\n"]), inline=inline)
        for piece in pieces:
            parser.feed(piece)
        assert parser.done and parser.take()[:2] == wanted


@pytest.mark.parametrize("format", FORMATS)
def test_text_that_cannot_be_a_call_is_not_held(format):
    parser = MessageParser("maybe", ToolUse(format, TOOLS))
    for piece in ("Hello", " ", "{}", "<b>", "[1]", "\n"):
        parser.feed(piece)
        assert parser.take() == ("", piece, [])


VALUES = st.dictionaries(st.text(), st.text() | st.sampled_from(["</tool_call>", "}", "\\", 1.5]), max_size=2)


@settings(max_examples=40)
@given(
    st.sampled_from(FORMATS[:-1]),
    st.text(),
    st.lists(st.tuples(st.just("get"), VALUES), min_size=1, max_size=2),
)
def test_whatever_is_written_is_read_back(format, thought, calls):
    text = f"<think>{thought}</think>{format.write(calls)}"
    reasoning, content, found = whole = parse([text], format, "maybe")
    assert parse(text, format, "maybe") == whole
    assert (reasoning, content) == (thought.lstrip(), "")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


SCRAPS = [
    "<think>",
    "</think>",
    "{",
    "}",
    '"',
    "\\",
    "\n",
    "get",
    "{}",
    named("get", "{}"),
    "[",
    "]",
    ",",
    ";",
]
SCRAPS += ["<function=get>", "</function>"]
SCRAPS += [marker for format in FORMATS for marker in (format.opening, *format.markers)]


@settings(max_examples=120)
@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(SCRAPS) | st.text(max_size=2), max_size=9))
@example(QWEN, [QWEN.opening, named("get", "{}"), "x"])
def test_any_text_is_cut_alike_and_none_is_lost(format, scraps):
    text = "".join(["§", *scraps, "§"] if len(scraps) % 2 else [*scraps, "§"])
    _, content, calls = parse_every_way(text, format)
    assert content.count("§") == text.count("§")
    assert calls or content == text
    parse_every_way(text, format, "begun")


def test_a_broken_call_after_a_whole_one_is_content():
    broken = qwen("get", "{" + '"a",' * 1000 + "}")
    assert parse(qwen("get", A) + broken, QWEN)[1:] == (broken, BOTH[:1])
