"""Structured output: `response_format`, and other servers' ways to ask for the same."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...generate.errors import RequestError, unsupported
from ...generate.request import Json
from ...http.body import read_object
from ...text.grammar.lark import Constraint, grammar_constraint, json_constraint, regex_constraint

MAX_ALTERNATIVES = 4096
MAX_ALTERNATIVE_CHARACTERS = 256 << 10  # of them all
Alternatives = Annotated[list[str], Meta(min_length=1, max_length=MAX_ALTERNATIVES)]

_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


class TextFormat(msgspec.Struct, tag="text"):
    pass


class JsonObjectFormat(msgspec.Struct, tag="json_object"):
    schema: Json | None = None  # where llama.cpp's clients put one


class JsonSchema(msgspec.Struct):
    """A schema is always enforced, so `strict` changes nothing."""

    schema: Json


class JsonSchemaFormat(msgspec.Struct, tag="json_schema"):
    json_schema: JsonSchema


class RegexFormat(msgspec.Struct, tag="regex_schema"):
    regex_schema: Annotated[str, Meta(min_length=1)]


class GrammarFormat(msgspec.Struct, tag="grammar"):
    grammar: Annotated[str, Meta(min_length=1)]  # Lark or GBNF


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat | RegexFormat | GrammarFormat


def constraint_of(format: ResponseFormat | None, whitespace: str | None = None) -> Constraint | None:
    match format:
        case JsonObjectFormat(schema):
            return json_constraint(schema or {"type": "object"}, whitespace=whitespace)
        case JsonSchemaFormat(given):
            return json_constraint(given.schema, whitespace=whitespace)
        case RegexFormat(pattern):
            return regex_constraint(pattern)
        case GrammarFormat(text):
            return grammar_constraint(text)
    return None


class StructuredOutputs(msgspec.Struct):
    """vLLM's, which it once called `guided_decoding`."""

    json: Json | str | None = None
    regex: str | None = None
    choice: Alternatives | None = None
    json_object: bool | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


def schema_format(schema: Json | str) -> Json:
    """SGLang takes a schema only as a string."""
    try:
        parsed = read_object(schema.encode()) if isinstance(schema, str) else schema
    except RequestError as error:
        raise ValueError(f"A schema in a string must be a JSON object. {error}") from None
    return {"type": "json_schema", "json_schema": {"schema": parsed}}


def regex_format(pattern: str) -> Json:
    return {"type": "regex_schema", "regex_schema": pattern}


def grammar_format(text: str) -> Json:
    return {"type": "grammar", "grammar": text}


def choice_format(alternatives: list[str]) -> Json:
    if sum(map(len, alternatives)) > MAX_ALTERNATIVE_CHARACTERS:
        raise ValueError(f"The choices may have {MAX_ALTERNATIVE_CHARACTERS} characters in all.")
    return regex_format("|".join(text.translate(_ESCAPES) for text in alternatives))


def structured_fields(name: str, given: StructuredOutputs) -> Json:
    """Our own fields for it. `name` is the one that it was sent under."""
    if given.structural_tag:
        raise unsupported(f"{name}.structural_tag", "Use `grammar`, or tools with `strict`.")
    if given.disable_additional_properties and given.json is not None:
        remedy = "Set `additionalProperties` to false in the schema."
        raise unsupported(f"{name}.disable_additional_properties", remedy)
    formats = [
        *([schema_format(given.json)] if given.json is not None else ()),
        *([regex_format(given.regex)] if given.regex else ()),
        *([choice_format(given.choice)] if given.choice else ()),
        *([grammar_format(given.grammar)] if given.grammar else ()),
    ]
    if len(formats) > 1 or (formats and given.json_object and given.json is None):
        raise ValueError("It can ask for only one format.")
    return {
        "response_format": formats[0] if formats else {"type": "json_object"} if given.json_object else None,
        "guided_whitespace_pattern": "" if given.disable_any_whitespace else given.whitespace_pattern,
    }


def canonical_format(given: Json) -> Json | None:
    """Clients put a schema beside the type, or wrap it as OpenAI does, under either of the JSON types."""
    if given.get("type") == "text":
        return None
    if given.get("type") not in ("json_object", "json_schema"):
        return given
    if given.get("regex_schema"):
        raise ValueError("`regex_schema` needs the type 'regex_schema'.")
    wrapped, beside = given.get("json_schema"), given.get("schema")
    if isinstance(wrapped, dict) and "schema" in wrapped:
        wrapped = wrapped["schema"]
    elif given["type"] == "json_schema" and wrapped is not None:
        return given  # for its type to say what is missing
    if wrapped and beside and wrapped != beside:
        raise ValueError("Its `schema` and its `json_schema` differ.")
    schema = beside if wrapped is None else wrapped or beside or wrapped
    if given["type"] == "json_object":
        return {"type": "json_object", "schema": schema}
    return given if schema is None else {"type": "json_schema", "json_schema": {"schema": schema}}


def narrower_format(first: Json, second: Json) -> Json | None:
    """A plain `json_object` goes with any schema, and other formats do not go together."""
    for loose, tight in ((first, second), (second, first)):
        if loose.get("type") == "json_object" and not loose.get("schema"):
            return tight if tight.get("type") in ("json_object", "json_schema") else None
    return None
