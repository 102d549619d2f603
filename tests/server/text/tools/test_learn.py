"""Formats that are learnt from a template read back what that template writes."""

import json
import random
import sys
from contextlib import suppress

import pytest

from nybble.server.text.tools.formats import Thought, Tool, ToolUse
from nybble.server.text.tools.parser import MessageParser
from support.call_templates import (
    JSON,
    NAME,
    TEMPLATES,
    TOOLS,
    chat,
    decoded,
    each,
    learnt,
    read,
    said,
    template,
)

FULL = {
    "port": 'Tromsø, "N" \\ (it\'s) {x}\n  <b> 😀',
    "days": -2,
    "metric": True,
    "tags": ["a", "7"],
    "at": {"depth": 1.5e-3, "zone": "1"},
}
CORK = ("tides", {"port": "Cork"})
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
every_kind = pytest.mark.parametrize("kind", TEMPLATES)


def read_every_way(text, format, **options):
    whole = read([text], format, **options)
    assert read(text, format, **options) == whole
    assert read(text, format, **options, streams=True)[:2] == whole[:2]
    return whole[0], whole[1], decoded(whole[2])


@every_kind
def test_what_the_template_writes_is_read_back(kind):
    calls = [("tides", FULL), ("tides_now", {}), ("tides", {"port": "2000", "tags": []})]
    for run in [[call] for call in calls] + [calls] * (kind != "channels"):
        assert read_every_way(said(kind, *run), learnt(kind)) == ("", "", run)
    assert read_every_way(f"So. {said(kind, CORK).lstrip()}", learnt(kind)) == ("", "So. ", [CORK])


@every_kind
def test_a_call_of_no_offered_tool_and_one_cut_short_are_content(kind):
    whole = said(kind, CORK)
    for text in (whole.replace("tides", "tidesx"), whole.replace("tides", "tide"), whole.partition("rk")[0]):
        assert read_every_way(text, learnt(kind)) == ("", text, [])


@pytest.mark.parametrize("kind", [kind for kind in TEMPLATES if kind != "list"])  # whose name comes last
@pytest.mark.parametrize("arguments", [{"port": "Cork harbour"}, {"tags": ["a", "Cork harbour"]}])
def test_arguments_stream_as_they_are_made(kind, arguments):
    text = said(kind, ("tides", arguments))
    parser = MessageParser("never", ToolUse(learnt(kind).tool_format, TOOLS, streams=True))
    parser.feed(text.partition("bour")[0])
    assert parser.take() == ("", "", [("tides", json.dumps(arguments).partition("bour")[0])])
    parser.feed(text[text.index("bour") :], last=True)
    assert parser.take() == ("", "", [(None, "bour" + json.dumps(arguments).partition("bour")[2])])


@pytest.mark.parametrize("kind", [kind for kind in TEMPLATES if kind != "bare python"])  # too like code
def test_a_call_inside_a_thought_counts_only_if_no_answer_follows(kind):
    format, call = learnt(kind), said(kind, CORK).lstrip()
    closing = format.message_format.thought.closing
    for end in ("", closing):
        assert read_every_way(f"Look. {call}{end}", format, thinking="begun") == ("Look. ", "", [CORK])
    assert read_every_way(f"{call}?{closing}No", format, thinking="begun") == (f"{call}?", "No", [])
    assert read_every_way(call + "?" * 200, format, thinking="begun") == (call + "?" * 200, "", [])
    broken = call.partition("rk")[0]
    assert read_every_way(f"{broken}{closing}No", format, thinking="begun") == (broken, "No", [])


@pytest.mark.parametrize(
    ("kind", "marker", "after_prose"),
    [
        ("object", "<go>\n", True),
        ("head", "<|acts|>", True),
        ("text only", "[RUN]", False),
        ("tags", "<go>\n", True),
        ("key and value", "<go>", False),
        ("typed tags", "<acts>", True),
        ("python", "<|py|>", True),
        ("literals", "<|act>", True),
    ],
)
def test_the_opening_marker_may_be_missing(kind, marker, after_prose):
    text = said(kind, CORK).removeprefix(marker)
    assert read_every_way(text, learnt(kind)) == ("", "", [CORK])
    wanted = ("So ", [CORK]) if after_prose else (f"So {text}", [])
    assert read_every_way(f"So {text}", learnt(kind))[1:] == wanted
    assert read_every_way(text, learnt(kind), enforced=True) == ("", text, [])


@every_kind
def test_a_call_that_code_quotes_is_content(kind):
    format, call = learnt(kind), said(kind, CORK).lstrip()
    for text in (
        f"Like so:\n````xml\n{call}\n````",
        f"````md\nSo ```\n{call}\n```\n{call}\n````",
        f"Write ``{call}`` for that.",
    ):
        assert read_every_way(text, format) == ("", text, [])
    for prose in ("See ```a``` and `b`", "A stray ` and ```\nopen code\n"):
        assert read_every_way(prose + call, format) == ("", prose, [CORK])


def test_a_call_after_code_or_in_a_fence_that_begins_the_answer_is_meant():
    format, call = learnt("object"), said("object", CORK)
    for before, after in (("```xml\n", "```"), ("So ```a``` `b`", "Done")):
        assert read_every_way(before + call + after, format) == ("", before + after, [CORK])


def test_a_value_may_quote_its_closing_tag():
    call = ("tides", {"port": "<in>1</in>\n<in>2</in>", "tags": ["</in>"]})
    assert read_every_way(said("tags", call), learnt("tags")) == ("", "", [call])
    call, kind = ("tides", {"tags": ["</v>"], "days": 2}), "key and value"
    assert read_every_way(said(kind, call), learnt(kind), enforced=True) == ("", "", [call])
    call = ("tides", {"port": "Cork", "days": 2})
    assert read_every_way(said("tags", call).replace("\n", ""), learnt("tags")) == ("", "", [call])


def test_a_call_with_neither_marker_must_be_the_whole_answer():
    bare = '{"do": "tides", "with": {"port": "Cork"}}'
    assert read_every_way(bare, learnt("object")) == ("", "", [CORK])
    for text in (f"Send {bare}", f"{bare} would do it.", '{"do": "tides"}'):
        assert read_every_way(text, learnt("object")) == ("", text, [])


@every_kind
def test_any_text_is_cut_alike_and_none_is_lost(kind):
    format, rng = learnt(kind), random.Random(kind)
    thought, whole = format.message_format.thought, said(kind, ("tides", FULL), CORK)
    scraps = [*format.tool_format.markers, thought.opening, thought.closing, *'§\n"\\{[,', said(kind, CORK)]
    for _ in range(25):
        text = whole
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 9, 999]) :]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 30])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        thinking = rng.choice(["never", "never", "maybe", "begun"])
        reasoning, content, calls = plain = read([text], format, thinking=thinking)
        streamed = read([text], format, thinking=thinking, streams=True)
        assert read(pieces, format, thinking=thinking) == plain, text
        assert read(pieces, format, thinking=thinking, streams=True) == streamed, text
        assert all(isinstance(arguments, dict) for _, arguments in decoded(calls))
        finished = []
        for call in streamed[2]:  # one that broke off can never pass for whole
            with suppress(ValueError):
                finished += decoded([call])
        assert (*streamed[:2], finished) == (reasoning, content, decoded(calls)), text
        assert calls or thinking != "never" or kind == "channels" or content == text
        assert (reasoning + content + str(calls)).count("§") == text.count("§") or "abcdefgh" in text, text


@pytest.mark.parametrize("kind", ["object", "list", "tags", "nested tags", "python", "literals"])
@pytest.mark.parametrize("thinking", ["never", "begun"])
def test_the_work_is_linear_in_the_text(kind, thinking):
    def calls_made(text):
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            read([text], learnt(kind), thinking=thinking)
        finally:
            sys.setprofile(None)
        return count[0]

    whole = said(kind, CORK)
    for repeated in (whole, whole.partition("rk")[0]):
        assert calls_made(repeated * 24) < 3.5 * calls_made(repeated * 8)


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"$ref": "#/$defs/Code"}, "2000", "2000"),
        ({"$ref": "#/$defs/Loop"}, "2000", 2000),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "2000", "2000"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "null", "null"),
        ({"enum": ["2000", "true"]}, "true", "true"),
        ({"const": 2000}, "2000", 2000),
        ({"type": ["string", "number"]}, "2000", 2000),
        ({"type": ["string", "array"]}, "['a', (1,)]", ["a", [1]]),
        ({"type": ["string", "array"]}, "[draft] 2", "[draft] 2"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, "many", "many"),
        ({}, '{"a": False}', {"a": False}),
        ({}, "007", "007"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, wanted):
    definitions = {"Code": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    tools = [
        Tool("f", {"$ref": "#/$defs/All", "$defs": definitions | {"All": {"properties": {"a": schema}}}})
    ]
    got = read_every_way(said("tags", ("f", {"a": text})), learnt("tags"), tools=tools)[2]
    assert json.dumps(got) == json.dumps([("f", {"a": wanted})])


def test_a_tag_that_gives_the_type_decides_where_the_schema_does_not():
    call = ("tides_now", {"a": "1", "b": 1})
    assert read_every_way(said("typed tags", call), learnt("typed tags"))[2] == [call]


def test_no_marker_leaks_into_a_value_that_was_left_open():
    calls = [("tides", {"port": "Cork", "days": 2}), CORK]
    assert read_every_way(said("tags", *calls).replace("</in>\n", ""), learnt("tags")) == ("", "", calls)
    quoting = ("tides", {"port": "End with </fn>\n</go> or <in=key>."})
    assert read_every_way(said("tags", quoting), learnt("tags"))[2] == [quoting]


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("port='it's', days='2', tags=('a',),", {"port": "it's", "days": 2, "tags": ["a"]}),
        (r'port="""a"b\x41\U0001F600\d\'""", at=None', {"port": "a\"bA😀\\d'", "at": None}),
        ("port=2000", {"port": "2000"}),
        ("port=name", None),
        ("'Cork'", None),
        ("days=1+1", None),
        ("days=1e999", None),
        (r"port='\ud800'", None),
        ("tags=" + "[" * 128 + "]" * 128, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_python_calls_are_literals_alone(written, wanted):
    text = f"<|py|>[tides({written})]<|done|>"
    assert read_every_way(text, learnt("python"))[1:] == (("", [("tides", wanted)]) if wanted else (text, []))


def test_a_template_that_leaves_out_quotes_and_commas_still_means_python():
    sloppy = chat(template(f"{NAME}(" + each("{{ k }}={{ v }}", ", ") + ")", ", ", ("[", "]")))
    wanted = [("tides", {"port": "Cork", "days": 2})]
    for text in ("[tides(port=Cork, days=2)]", "[tides(port='Cork' days=2)]"):
        assert read_every_way(text, sloppy)[2] == wanted


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.tides<|channel|>commentary json",
        "<|channel|>commentary to=functions.tides <|constrain|>json",
        "<|channel|>analysis to=functions.tides code",
        " to=functions.tides<|channel|>commentary<|constrain|>json",
        "<|channel|>commentary to=functions.tides",
    ],
)
def test_harmony_has_its_header_in_any_order(header):
    messages = ["<|channel|>analysis<|message|>Hm", "<|channel|>commentary<|message|>Wait"] * 2
    text = "<|end|><|start|>assistant".join([*messages, header + '<|message|>{"port": "Cork"}'])
    assert read_every_way(text, learnt("channels"), thinking="maybe") == ("HmHm", "WaitWait", [CORK])


def test_harmonys_turn_ends_at_a_call_or_a_return_and_not_at_the_end_of_a_message():
    assert chat(TEMPLATES["channels"], "<|end|>", "<|call|>", "<|return|>").stop_ids == {1, 2}
    assert chat(TEMPLATES["object"], "</go>", "<|over|>").stop_ids == set()


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (TEMPLATES["object"], Thought("<hm>", "</hm>", "")),
        (template("", thought="[A]\n{{ m.reasoning_content }}\n[/A]\n\n"), Thought("[A]", "[/A]", "\n\n")),
        (
            template("", thought="<|o|>why<|s|>{{ m.reasoning_content }}<|c|>why<|s|>"),
            Thought("<|o|>why<|s|>", "<|c|>why<|s|>", ""),
        ),
        (TEMPLATES["channels"], Thought("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")),
        ("{# </seed:think> #}" + PLAIN, Thought("<seed:think>", "</seed:think>")),
    ],
    ids=range(5),
)
def test_the_markers_of_a_thought(source, wanted):
    format = chat(source)
    assert format.message_format.thought == wanted
    assert [format.thinking(end) for end in ("Q", f"Q{wanted.opening}\n")] == ["maybe", "begun"]


def test_an_empty_thought_is_no_part_of_a_call():
    source = template(f"<go>{NAME} {JSON}</go>").replace("if m.reasoning_content", "if m.role == 'assistant'")
    format = chat(source.replace("assistant:{% endif", "assistant:<hm>{% endif"))
    assert (format.tool_format.opening, format.message_format.opening) == ("<go>", "")


def test_a_form_that_the_template_only_describes():
    told = '{{ tools | tojson }}Reply <RUN>[{"name": <name>, "arguments": <object>}]</RUN>\n'
    text = '<RUN>[{"name": "tides", "arguments": {"port": "Cork"}}]</RUN>'
    assert read_every_way(text, chat(told + PLAIN)) == ("", "", [CORK])
    listing = "{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}</tool>\n{% endfor %}"
    for source in (listing, "<a>{{ ' ' * 500000 }}"):  # which a careless search would take hours over
        assert chat(source + PLAIN).tool_format.opening == "<tool_call>\n"


def test_an_earlier_answer_keeps_the_tokens_of_a_thought_but_none_that_ends_a_turn():
    def kept(source, *tokens):
        format, answer = chat(source, *tokens), {"role": "assistant", "content": "".join(tokens)}
        escaped = format.prompt([answer, answer | {"role": "user"}], [], {}).escaped
        return [escaped.count(token) for token in tokens]

    source = template("", macros="Think in [A][/A].", thought="[A]{{ m.reasoning_content }}[/A]")
    assert kept(source, "[A]", "[/A]") == [2, 2]
    assert kept(TEMPLATES["channels"], "<|call|>", "<|return|>", "<|channel|>") == [0, 1, 1]


def test_a_format_that_cannot_be_read_back_is_not_kept():
    lossy = template(
        f"<go>{NAME}" + each("<k>{{ k }}</k><v>{{ v if v is string or v is number }}</v>") + "</go>"
    )
    assert chat(lossy).tool_format.opening == "<tool_call>\n"


def test_real_templates(fixtures):
    written = json.loads((fixtures / "templates/calls.json").read_text("utf-8"))
    wanted = [("tide_table", {"port": "Tromsø", "days": 2, "metric": True, "tags": ["a", "b"]})]
    tools = [Tool("tide_table", TOOLS[0].parameters)]
    function = {
        "name": "tide_table",
        "description": "Tides",
        "parameters": {"type": "object", "properties": {}},
    }
    listed = [{"type": "function", "function": function}]
    for name, text in written.items():
        format = chat((fixtures / f"templates/{name}.jinja").read_text("utf-8"))
        thinking = format.thinking(format.render([{"role": "user", "content": "Q"}], listed, {}))
        assert read_every_way(text, format, tools=tools, thinking=thinking)[2] == wanted, name
