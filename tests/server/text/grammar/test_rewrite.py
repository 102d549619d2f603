"""Schemas that llguidance cannot take as they are written. The `jsonschema` package says what fits them."""

import itertools
import json
import random

import jsonschema
import pytest

from nybble.server.text.grammar.lark import json_constraint
from nybble.server.text.grammar.worker import ConstraintCompiler

END = 256
DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
SCALARS = [None, True, 0, 1, 2.5, "", "a", "ab", "b"]
ARRAYS = [list(items) for n in range(4) for items in itertools.product([0, 1, "a"], repeat=n)]
OBJECTS = [
    {name: value for name, value in zip("abc", values, strict=True) if value is not ...}
    for values in itertools.product([..., 0, 1, "a"], repeat=3)
]
VALUES = [*SCALARS, *ARRAYS, *OBJECTS]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def closed(required="", **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


ABC = closed(a={}, b={}, c=INTEGER)
NAMED_STRINGS = {"type": "object", "additionalProperties": STRING, "propertyNames": {"pattern": "^[ab]$"}}


@pytest.fixture(scope="module")
def compiler():
    return ConstraintCompiler()


def compiled(compiler, schema):
    """A matcher of bytes, or the reason for a refusal."""
    expression = json_constraint(schema).expression
    result = compiler.compile([expression])
    return result.error or compiler._matcher(result.rewritten.get(0, expression))


def allows(matcher, value):
    """With its properties in any order."""
    orders = map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]
    copies = ((matcher.deep_copy(), list(json.dumps(order).encode())) for order in orders)
    return any(copy.consume_tokens(text) and copy.is_accepting() for copy, text in copies)


def random_value(matcher, rng):
    matcher, said = matcher.deep_copy(), b""
    while True:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        likely = [token for token in allowed if token == END or token in b'"]},abc01']
        if (token := rng.choice(likely if likely and rng.random() < 0.7 else allowed)) == END:
            return json.loads(said)
        assert matcher.consume_token(token)
        said += bytes([token])


def validator(schema):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)


SCHEMAS = {
    "unknown format": {"type": "string", "format": "phone", "maxLength": 1},
    "a property named like a keyword": closed(
        "a", a={"type": "string", "format": "x"}, format={"const": {"format": "x"}}
    ),
    "dependencies": ABC
    | {"$schema": DRAFT7, "dependencies": {"a": ["b"], "b": {"properties": {"c": {"minimum": 1}}}}},
    "dependencies, on any type": {"$schema": DRAFT4, "dependencies": {"a": ["b", "c"], "c": ["a"]}},
    "dependentRequired": ABC
    | {"dependentRequired": {"c": ["a"]}, "dependentSchemas": {"a": {"required": ["b"]}}},
    "oneOf, by required": ABC | {"oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}]},
    "oneOf, as Pydantic writes it": {
        "$defs": {
            "cat": closed("a", a={"const": 0}, b=STRING),
            "dog": closed("a", a={"const": 1}, c=INTEGER),
        },
        "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
        "discriminator": {"propertyName": "a"},
    },
    "oneOf, overlapping": {"oneOf": [closed(a=INTEGER, b={}), closed(a={"enum": [1, "a"]}, c={})]},
    "oneOf, nested": ABC
    | {"oneOf": [{"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"required": ["c"]}]},
    "oneOf, of ranges": {"type": "number", "oneOf": [{"maximum": 1}, {"minimum": 1}]},
    "oneOf, of arrays": {"type": "array", "oneOf": [{"items": INTEGER}, {"items": STRING}]},
    "oneOf, of patterns": {"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]},
    "not": {"not": {"enum": ["ab", "", 1, None, [0]]}},
    "if": ABC
    | {"if": {"properties": {"a": {"const": 0}}}, "then": {"required": ["b"]}, "else": {"required": ["c"]}},
    "propertyNames": {"propertyNames": {"enum": ["a", "c"]}, "additionalProperties": INTEGER},
    "propertyNames, by pattern": {
        "propertyNames": {"pattern": "^[ab]$"},
        "properties": {"a": STRING, "c": {}},
    },
    "propertyNames, over a property that fits the rest": NAMED_STRINGS
    | {"properties": {"a": {"const": "a"}}},
    "counted properties": ABC | {"minProperties": 2, "maxProperties": 2},
    "counted and open": {"properties": {"a": INTEGER, "b": STRING}, "minProperties": 1, "maxProperties": 2},
    "uniqueItems": {"items": {"enum": [0, 1, "a"]}, "uniqueItems": True, "minItems": 1},
    "uniqueItems, off": {"items": INTEGER, "uniqueItems": False},
    "recursion with siblings": {
        "properties": {"a": {"$ref": "#", "type": ["object", "integer"]}},
        "minimum": 1,
    },
    "references by id, anchor and escaped pointer": {
        "$id": "https://example.com/root.json",
        "$defs": {
            "a/b c": INTEGER,
            "inner": {"$id": "inner.json", "$defs": {"a/b c": STRING}, "$ref": "#/$defs/a~1b%20c"},
            "nothing": {"$anchor": "null", "type": "null"},
        },
        "oneOf": [{"$ref": "#/$defs/a~1b%20c"}, {"$ref": "inner.json"}, {"$ref": "root.json#null"}],
    },
    "draft 4": {
        "$schema": DRAFT4,
        "minimum": 0,
        "exclusiveMinimum": True,
        "items": [INTEGER],
        "additionalItems": STRING,
        "not": STRING,
    },
    "siblings of a draft 7 $ref": {
        "$schema": DRAFT7,
        "definitions": {"n": INTEGER},
        "not": {"$ref": "#/definitions/n", "minimum": 1},
        "enum": SCALARS,
    },
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_grammar_allows_just_what_the_schema_does(compiler, name):
    matcher, oracle = compiled(compiler, SCHEMAS[name]), validator(SCHEMAS[name])
    assert not isinstance(matcher, str), matcher
    fitting = list(filter(oracle.is_valid, VALUES))
    assert [value for value in VALUES if allows(matcher, value)] == fitting != []
    for seed in range(10):
        oracle.validate(random_value(matcher, random.Random(seed)))


def random_schema(rng, depth):
    def child():
        return random_schema(rng, depth - 1)

    def names():
        return rng.sample("abc", rng.randint(1, 2))

    keywords = {
        "type": lambda: rng.sample(["null", "number", "string", "array", "object"], 2),
        "enum": lambda: rng.sample(SCALARS, 3) + rng.sample(VALUES, 1),
        "required": names,
        "dependentRequired": lambda: {name: names() for name in names()},
        "propertyNames": lambda: {"enum": names()},
        "additionalProperties": lambda: rng.choice([False, STRING]),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxLength"], lambda: rng.randint(0, 2)),
        **dict.fromkeys(
            ["minItems", "maxItems", "minProperties", "maxProperties"], lambda: rng.randint(0, 2)
        ),
    }
    applicators = {
        "properties": lambda: {name: child() for name in names()},
        "patternProperties": lambda: {"^[ab]$": child()},
        **dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties"], child),
        **dict.fromkeys(["oneOf", "anyOf", "allOf", "prefixItems"], lambda: [child(), child()]),
    }
    chosen = rng.sample(list(keywords.items()), rng.randint(0, 2))
    chosen += rng.sample(list(applicators.items()), rng.randint(1, 2) if depth else 0)
    return {name: make() for name, make in chosen}


def test_no_random_schema_is_weakened(compiler):
    accepted = fitting = allowed = 0
    for seed in range(60):
        rng = random.Random(seed)
        schema = random_schema(rng, 2) | {
            rng.choice(["not", "if"]): random_schema(rng, 2),
            "then": random_schema(rng, 1),
        }
        if isinstance(matcher := compiled(compiler, schema), str):
            continue
        accepted += 1
        oracle = validator(schema)
        for value in rng.sample(VALUES, 40):
            fits, may = oracle.is_valid(value), allows(matcher, value)
            assert fits or not may, (schema, value)
            fitting, allowed = fitting + fits, allowed + may
    assert accepted > 30 and allowed > 0.85 * fitting  # the rest differ by a property that is not declared


def test_a_known_format_is_still_enforced_beside_an_unknown_one(compiler):
    matcher = compiled(compiler, closed("ab", a={"format": "date"}, b={"format": "colour"}))
    assert allows(matcher, {"a": "2024-02-29", "b": "red"}) and not allows(matcher, {"a": "soon", "b": "red"})


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"items": STRING, "uniqueItems": True}, "`uniqueItems` needs items from an `enum`"),
        ({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, "break `pattern`"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "break `type: integer`"),
        (NAMED_STRINGS | {"properties": {"a": INTEGER}}, "covers both 'a' and the `additionalProperties`"),
        ({"enum": [{"a": 1}, 0], "not": NAMED_STRINGS | {"properties": {"a": INTEGER}}}, "covers both 'a'"),
        ({"contains": INTEGER}, "`contains` is not supported"),
        (closed("ab", a={}, b={}) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "no value fits"),
        ({"not": {"$ref": "#"}}, "leads back to itself"),
        ({"not": {"required": "a"}}, "not a valid schema: Expected `array`, got `str` - at `$.required`"),
        ({"not": {"enum": ["a"], "pattern": "(?=a)"}}, "look-around"),
        ({"not": {"$ref": "#/nowhere"}}, "'#/nowhere' points to nothing"),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(13)}}, "over 4096 cases"),
    ],
)
def test_a_refusal_gives_its_cause(compiler, schema, words):
    assert words in compiled(compiler, schema)
