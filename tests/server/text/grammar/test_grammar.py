"""Grammars, as llguidance itself reads them, over a vocabulary of bytes and markers."""

import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from nybble.server.text.grammar.lark import json_constraint, make_grammar, regex_constraint
from nybble.server.text.tools.conventions import GLM4, INTERNLM, LLAMA3, MISTRAL, MISTRAL_ARGS, QWEN
from nybble.server.text.tools.formats import Tool, ToolUse
from nybble.server.text.tools.parser import MessageParser

FORMATS = [QWEN, LLAMA3, MISTRAL, MISTRAL_ARGS, INTERNLM, GLM4]
MARKERS = sorted({"<think>", "</think>", *(marker for format in FORMATS for marker in format.markers)})
IDS = {marker: 256 + n for n, marker in enumerate(MARKERS)}
PIECES = [*(bytes([byte]) for byte in range(256)), *map(str.encode, MARKERS), b"<end>"]
END = len(PIECES) - 1
SCHEMA = {
    "$defs": {"unit": {"enum": ["°C", "K"]}},
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [Tool("get", SCHEMA, strict=True), Tool("get_all")]
GOOD, BAD = ("get", {"unit": "K"}), ("get", {"unit": "F"})


class Model:
    """Its markers are either all special tokens, or all ordinary ones."""

    tokens, bos_token_id, eos_token_id = PIECES, None, END

    def __init__(self, special):
        self.special = IDS if special else {}
        self.special_token_ids = [*self.special.values(), END]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        parts = re.split(b"(%b)" % b"|".join(map(re.escape, PIECES[256:END])), text)
        return [token for n, part in enumerate(parts) for token in ([IDS[part.decode()]] if n % 2 else part)]

    def matcher(self, answer=None, use=None, thinking="never"):
        matcher = LLMatcher(
            self.tokenizer, make_grammar(answer, use, thinking, self.special).text, log_level=0
        )
        assert not matcher.get_error()
        return matcher

    def may_say(self, text, *request):
        matcher = self.matcher(*request)
        return matcher.consume_tokens(self(text.encode())) and matcher.is_accepting()

    def babble(self, seed, *request):
        matcher, rng, said = self.matcher(*request), random.Random(seed), b""
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            if (token := rng.choice(allowed)) == END:
                assert not matcher.get_error()
                return said.decode()
            assert matcher.consume_token(token)
            said += PIECES[token]


@pytest.fixture(scope="module", params=[True, False], ids=["special", "ordinary"])
def model(request):
    return Model(request.param)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("several", [True, False])
def test_whatever_a_required_call_may_be_parses_and_fits_its_schema(model, format, several):
    use, counts = ToolUse(format, TOOLS, required=True, several=several), set()
    for seed in range(12):
        parser = MessageParser("never", ToolUse(format, TOOLS))
        parser.feed(model.babble(seed, None, use), last=True)
        _, content, calls = parser.take()
        assert not content
        counts.add(len(calls))
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMA if name == "get" else {"const": {}})
    assert min(counts) == 1 and (max(counts) > 1) == several


@pytest.mark.parametrize("format", FORMATS)
def test_a_strict_tool_leaves_the_choice_free_and_binds_the_call(model, format):
    use = ToolUse(format, TOOLS)
    for text in ("", "get well {soon} <tool [1]", format.write([GOOD, ("get_all", {"any": 1})])):
        assert model.may_say(text, None, use)
    assert not model.may_say(format.write([BAD]), None, use)
    if format.opening:
        assert model.may_say("So " + format.write([GOOD]), None, use)
        assert not model.may_say("So " + format.write([BAD]), None, use)


@pytest.mark.parametrize("format", [each for each in FORMATS if each is not LLAMA3])
def test_with_tools_and_a_format_the_answer_is_one_or_the_other(model, format):
    request = json_constraint({"type": "object"}), ToolUse(format, TOOLS)
    assert model.may_say('{"name": "get"}', *request) and model.may_say(format.write([GOOD]), *request)
    assert not model.may_say("Hello", *request)


@pytest.mark.parametrize(
    ("parameters", "open"),
    [
        ({"properties": {"a": {}}, "required": ["a"]}, False),
        ({"type": "object", "properties": {}}, False),
        ({"type": "object"}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, True),
    ],
)
def test_a_call_has_only_the_listed_parameters_unless_the_schema_wants_more(model, parameters, open):
    use = ToolUse(QWEN, [Tool("f", parameters)], required=True)
    assert model.may_say(QWEN.write([("f", {"a": 1, "b": 2})]), None, use) == open


def test_reasoning_is_free_and_the_answer_is_not(model):
    digits = regex_constraint(r"\d+/\d")
    for thinking, allowed in [("never", "1/2"), ("maybe", "1/2"), ("begun", "Hm <b>\n</think>\n\n1/2")]:
        assert model.may_say(allowed, digits, None, thinking)
        assert not model.may_say(allowed + "x", digits, None, thinking)
    assert model.may_say("<think>Hm</think>\n\n1/2", digits, None, "maybe")
    assert not model.may_say("<think>Hm</think>\n\n1/2", digits, None, "never")
    assert not model.may_say("1/2", digits, None, "begun")
    assert not model.may_say("\u0663/2", digits)  # \d is ASCII


def test_white_space_is_bounded_and_a_schema_cannot_loosen_itself(model):
    answer = json_constraint({"type": "object", "x-guidance": {"whitespace_pattern": ".*"}})
    assert model.may_say('{\n    "a": 1\n}', answer)
    assert not model.may_say("{" + " " * 100 + "}", answer) and not model.may_say("{x}", answer)


def test_tools_that_are_only_offered_need_no_grammar():
    assert make_grammar(None, ToolUse(QWEN, [Tool("get", SCHEMA)]), "maybe") is None
