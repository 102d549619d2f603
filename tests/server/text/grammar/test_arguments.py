"""Enforced calls are in the syntax that the template writes, and parse to arguments that fit the schema."""

import random
import re
from functools import cache

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from nybble.server.text.grammar.lark import make_grammar, regex_constraint
from nybble.server.text.tools.formats import Tool, ToolUse
from support.call_templates import TEMPLATES, TOOLS, decoded, learnt, read, said

STRICT = {
    "$defs": {"unit": {"enum": ["°C", "K", "7"]}, "day": {"type": "integer", "minimum": 1, "maximum": 9}},
    "properties": {
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "wet": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["unit"],
}
AS_JSON = {"properties": {"code": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["code"]}
FULL = {"port": "a <b>\n", "days": 2, "metric": True, "tags": ["a"], "at": {"depth": 1.5, "zone": "1"}}
every_kind = pytest.mark.parametrize("kind", TEMPLATES)
both_ways = pytest.mark.parametrize("special", [True, False], ids=["special", "ordinary"])


@cache
class Model:
    """A vocabulary of bytes and of one template's markers."""

    bos_token_id = None

    def __init__(self, kind, special):
        self.format = learnt(kind)
        markers = sorted({*re.findall(r"</?\|?[a-z]+\|?>|\[[A-Z]+\]", TEMPLATES[kind]), "<|constrain|>"})
        self.ids = {marker: 256 + n for n, marker in enumerate(markers)}
        self.tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, markers), b"<end>"]
        self.eos_token_id, self.special = len(self.tokens) - 1, self.ids if special else {}
        self.special_token_ids = [*self.special.values(), self.eos_token_id]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])

    def __call__(self, text):
        parts = re.split(b"(%b)" % b"|".join(map(re.escape, self.tokens[256:-1])), text)
        return [
            token for n, part in enumerate(parts) for token in ([self.ids[part.decode()]] if n % 2 else part)
        ]

    def matcher(self, tools, answer=None, thinking="never", **use):
        use = ToolUse(self.format.tool_format, tools, **use)
        grammar = make_grammar(answer, use, thinking, self.special, self.format.message_format)
        matcher = LLMatcher(self.tokenizer, '%llguidance {"no_forcing": true}\n' + grammar.text, log_level=0)
        assert not matcher.get_error()
        return matcher

    def may_say(self, text, *request, **use):
        matcher = self.matcher(*request, **use)
        return matcher.consume_tokens(self(text.encode())) and matcher.is_accepting()


@every_kind
@both_ways
def test_the_grammar_takes_what_the_template_writes_if_it_fits(kind, special):
    model, arguments = Model(kind, special), dict(sorted(FULL.items())) if kind == "list" else FULL
    if kind in (
        "nested tags",
        "tags",
        "python",
    ):  # these write no JSON, and the grammar's lists and objects are
        arguments = {"days": 2, "metric": True} | ({} if kind == "python" else {"port": FULL["port"]})
    properties = TOOLS[0].parameters["properties"]
    tools = [
        Tool("tides", {"properties": {key: properties[key] for key in arguments}, "required": ["days"]}),
        TOOLS[1],
    ]
    assert model.may_say(said(kind, ("tides", arguments), ("tides_now", {})), tools, required=True)
    for wrong in ({"days": "x"}, {"metric": True}, {"days": 2, "other": 1}):
        assert not model.may_say(said(kind, ("tides", wrong)), tools, required=True)


@every_kind
@both_ways
def test_whatever_is_allowed_parses_and_fits_its_schema(kind, special):
    model, rng = Model(kind, special), random.Random(kind)
    schemas = {"get": STRICT, "get_all": AS_JSON}
    tools = [Tool(name, schema) for name, schema in schemas.items()]
    start = model.matcher(tools, required=True)
    for _ in range(4):
        matcher, text = start.deep_copy(), b""
        while True:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            if (token := rng.choice(allowed)) == model.eos_token_id:
                break
            assert matcher.consume_token(token)
            text += model.tokens[token]
        assert not matcher.get_error(), text
        _, content, calls = read([text.decode()], model.format, tools, enforced=True)
        assert calls and not content, text
        for name, arguments in decoded(calls):
            jsonschema.validate(arguments, schemas[name] | {"additionalProperties": False})


@every_kind
@both_ways
def test_a_strict_tool_binds_only_its_own_calls(kind, special):
    model, loose = (
        Model(kind, special),
        Tool("tides", {"properties": {"days": {"type": "integer", "minimum": "?"}}}),
    )
    tools = [Tool("get", {"properties": {"days": {"enum": [1]}}}, strict=True), loose]
    assert model.may_say(model.format.message_format.opening + "Hello [a] <b> {}", tools)
    assert model.may_say(said(kind, ("get", {"days": 1}), ("tides", {"days": 2})), tools)
    assert not model.may_say(said(kind, ("get", {"days": 2})), tools)


@both_ways
def test_harmony_reasons_and_then_calls_or_answers_on_the_final_channel(special):
    request = [Tool("now")], regex_constraint(r"\d+"), "maybe"
    thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    for text, allowed in [
        ("<|channel|>final<|message|>12", True),
        ("<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", True),
        ("<|channel|>final<|message|>x", False),
        ("12", False),
    ]:
        for before in ("", thought):
            assert Model("channels", special).may_say(before + text, *request) == allowed
