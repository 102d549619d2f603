"""The grammar of a call's arguments, in the syntax that the model was trained to write.

llguidance enforces a schema only on JSON. So parameters are spelt out one by one, in the schema's order, and
a value is JSON wherever the syntax allows that. A schema that cannot be taken apart so, such as one with a
condition across parameters or a `pattern` for bare text, is enforced as one JSON object.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..tools.formats import KEY, Pairs, Tags, Tool, as_json
from ..tools.schema_types import parameter_types, resolve, types_of
from .rules import LarkRules, json_expression

Json = dict[str, Any]

# The checker compiles only the JSON in a grammar, so these keep the rest small.
MAX_PROPERTIES, MAX_VALUES, MAX_DEPTH, MAX_LENGTH = 128, 512, 6, 1 << 20
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "$schema", *_DEFINITIONS}
_NOTES = {*_ANNOTATIONS, "default", "examples", "deprecated", "$comment"}
_BARE_KEY = re.compile(r"[\w$@.-]{1,128}")
_REFERENCE = re.compile(r'"\$ref": "((?:[^"\\]|\\.)*)"')


class _NeedsJson(Exception):
    pass


def arguments_rule(rules: LarkRules, syntax: Pairs | Tags | None, tool: Tool, *, strict: bool) -> str:
    """If not `strict`, the tool's schema is no more than a hint, and may be invalid."""
    parameters = tool.parameters or {}
    schema = _closed(parameters) if strict else {"type": "object"}
    if syntax:
        try:
            return _Speller(rules, syntax, schema if strict else _loosened(parameters), tool.name).arguments()
        except _NeedsJson:
            pass
    return rules.constrained(json_expression(schema), tool.name)


def _closed(parameters: Mapping[str, Any]) -> Json:
    """JSON Schema allows properties that it does not list, but most functions fail when given one."""
    listed = parameters.get("properties", None if parameters else {})
    required = parameters.get("required", [])
    # A schema with any other keyword may allow properties that are not in its `properties`.
    plain = parameters.keys() <= {"type", "properties", "required", *_ANNOTATIONS}
    plain = plain and isinstance(listed, dict) and isinstance(required, list)
    closed = plain and all(isinstance(name, str) and name in listed for name in required)
    return {**parameters, "type": "object"} | ({"additionalProperties": False} if closed else {})


def _loosened(parameters: Json) -> Json:
    listed = parameters.get("properties", None if parameters else {})
    if not isinstance(listed, dict) or len(listed) > MAX_PROPERTIES:
        raise _NeedsJson
    known = ("string", "number", "integer", "boolean", "array", "object")
    types = {key: parameter_types(parameters, key) for key in listed}
    first = {key: next((each for each in known if each in types[key]), "string") for key in listed}
    return _closed({"properties": {key: {"type": type} for key, type in first.items()}})


class _Speller:
    def __init__(self, rules: LarkRules, syntax: Pairs | Tags, root: Json, tool: str) -> None:
        self._rules, self._syntax, self._root, self._tool = rules, syntax, root, tool
        self._values = 0

    def arguments(self) -> str:
        if self._root.get("additionalProperties") is not False:
            raise _NeedsJson
        if isinstance(self._syntax, Pairs):
            return self._pairs(self._root, self._syntax, 0)
        return self._members(self._root, partial(self._tagged, self._syntax))

    def _members(self, schema: Json, spell: Callable[[str, object], str]) -> str:
        """Each listed property in turn, with the optional ones there or not."""
        listed, required = schema.get("properties", {}), schema.get("required", [])
        plain = schema.keys() <= {"type", "properties", "required", "additionalProperties", *_NOTES}
        if not (plain and isinstance(listed, dict) and isinstance(required, list)):
            raise _NeedsJson
        if len(listed) > MAX_PROPERTIES or not all(map(_BARE_KEY.fullmatch, listed)):
            raise _NeedsJson
        if not all(isinstance(name, str) and name in listed for name in required):
            raise _NeedsJson
        rules, separator = self._rules, self._rules.literal(self._syntax.separator)
        firsts, rest = list[str](), ""  # the ways to begin at this property or later, and to go on from it
        for key in reversed(listed):
            member = rules.rule(spell(key, listed[key]))
            firsts = [f"{member} {rest}", *([] if key in required else firsts)]
            rest = rules.rule(f"({separator} {member}){'' if key in required else '?'} {rest}")
        return f"({' | '.join(firsts)}){'' if required else '?'}" if firsts else ""

    def _tagged(self, syntax: Tags, key: str, schema: object) -> str:
        rules, options = self._rules, []
        for branch in self._branches(schema):
            types = types_of([branch], self._root)
            tag = syntax.tag_for(min(types, default="string"))
            opening, closing = (pattern.replace(KEY, key) for pattern in (tag.opening, tag.closing))
            if syntax.quoted or (types and "string" not in types):
                value = f"{self._json(branch)} {rules.literal(closing)}"
            elif not (value := self._bare_text(branch, closing)):
                raise _NeedsJson
            options.append(f"{rules.literal(opening)} ({value})")
        return " | ".join(options)

    def _pairs(self, schema: Json, syntax: Pairs, depth: int) -> str:
        def pair(key: str, value: object) -> str:
            options = (self._literal(branch, syntax, depth + 1) for branch in self._branches(value))
            return f"{as_json(key + syntax.assign)} ({' | '.join(options)})"

        return f"{as_json(syntax.brackets[0])} {self._members(schema, pair)} {as_json(syntax.brackets[1])}"

    def _literal(self, schema: Json, syntax: Pairs, depth: int) -> str:
        """Python takes JSON's values. So does the parser from Gemma, but the model has not seen them."""
        rules, type = self._rules, schema.get("type")
        if len(syntax.quote) > 1 and depth < MAX_DEPTH:
            if text := self._bare_text(schema, syntax.quote):
                other = "" if _keywords(schema) else f" | {self._json(schema)}"
                return f"{rules.literal(syntax.quote)} ({text}){other}"
            try:
                if type == "array" and _keywords(schema) <= {"type", "items"}:
                    branches = self._branches(schema.get("items", {}))
                    item = rules.rule(" | ".join(self._literal(each, syntax, depth + 1) for each in branches))
                    return f'"[" ({item} ({as_json(syntax.separator)} {item})*)? "]"'
                if type == "object" and schema.get("properties") and not schema.get("additionalProperties"):
                    return self._pairs(schema, syntax, depth)
            except _NeedsJson:
                pass
        return self._json(schema)

    def _bare_text(self, schema: Json, closing: str) -> str:
        """A string and what closes it, or "" if the schema is not one of plain strings."""
        keywords, rules = _keywords(schema), self._rules
        if keywords and types_of([schema], self._root) != {"string"}:
            return ""
        if keywords - {"type"} in ({"enum"}, {"const"}) and schema.get("type", "string") == "string":
            values = schema.get("enum", [schema.get("const")])
            if isinstance(values, list) and all(
                isinstance(v, str) and closing.strip() not in v for v in values
            ):
                return " | ".join(
                    f"{as_json(value) if value else ''} {rules.literal(closing)}" for value in values
                )
        least, most = schema.get("minLength", 0), schema.get("maxLength", MAX_LENGTH)
        bounded = type(least) is int and type(most) is int and 0 <= least <= most <= MAX_LENGTH and most
        if keywords <= {"type", "minLength", "maxLength"} and bounded:
            return rules.value_through(closing, least, schema.get("maxLength"))
        return ""

    def _branches(self, schema: object) -> list[Json]:
        """With a plain `$ref` followed, and "or null" as a branch of its own."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise _NeedsJson
        schema = self._followed(schema)
        keywords, type = _keywords(schema), schema.get("type")
        if isinstance(type, list) and len(type) == 2 and "null" in type and not keywords & {"enum", "const"}:
            if keywords <= {"type", "items", "minLength", "maxLength", "minimum", "maximum"}:
                return [schema | {"type": each} if each != "null" else {"type": each} for each in type]
        elif keywords in ({"anyOf"}, {"oneOf"}) and isinstance(options := schema[min(keywords)], list):
            others = [self._followed(each) for each in options if each != {"type": "null"}]
            if (
                len(options) == 2
                and len(others) == 1
                and "null" not in (types_of([*others], self._root) or {"null"})
            ):
                return [*others, {"type": "null"}]
        return [schema]

    def _followed(self, schema: object) -> Json:
        for _ in range(MAX_DEPTH):
            if not isinstance(schema, dict):
                break
            if _keywords(schema) != {"$ref"}:
                return schema
            schema = resolve(schema["$ref"], self._root)
        raise _NeedsJson

    def _json(self, schema: Json) -> str:
        """With the definitions that it refers to, and without notes, so that like parameters share a rule."""
        schema = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
        definitions: dict[str, Json] = {}
        pending: list[object] = [schema]
        while pending:
            for reference in _REFERENCE.findall(as_json(pending.pop())):
                group, name = f"{reference}//".split("/")[1:3]
                known = self._root.get(group) if group in _DEFINITIONS else None
                if not isinstance(known, dict) or name not in known:
                    raise _NeedsJson
                if name not in definitions.setdefault(group, {}):
                    definitions[group][name] = known[name]
                    pending.append(known[name])
        rule = self._rules.constrained(json_expression(schema | definitions), self._tool)
        as_python = _keywords(schema) == {"type"} and schema["type"] == "boolean"
        return f'({rule} | "True" | "False")' if as_python else rule


def _keywords(schema: Json) -> set[str]:
    return schema.keys() - _NOTES
