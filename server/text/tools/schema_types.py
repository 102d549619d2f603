"""The types that a tool's schema gives its parameters. Only they tell the bare text 3 from the number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .formats import type_of

MAX_BRANCHES = 256  # of one schema that are looked at, so that a large one cannot slow the parser

Json = dict[str, Any]


def property_schemas(schemas: list[object], key: str, root: Json) -> list[object]:
    """Those that list it. It may be in several branches."""
    listed = (branch.get("properties") for branch in _branches(schemas, root))
    return [each[key] for each in listed if isinstance(each, dict) and key in each]


def item_schemas(schemas: list[object], root: Json) -> list[object]:
    return [branch.get("items") for branch in _branches(schemas, root)]


def parameter_schemas(parameters: Json, key: str) -> list[object]:
    return property_schemas([parameters], key, parameters) or [parameters.get("additionalProperties")]


def parameter_types(parameters: Json, key: str) -> frozenset[str]:
    return types_of(parameter_schemas(parameters, key), parameters)


def types_of(schemas: list[object], root: Json) -> frozenset[str]:
    """That any of them names, through references and branches. Empty if they say nothing."""
    types: set[str] = set()
    for schema in _branches(schemas, root):
        named, values = schema.get("type"), [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            types.update(map(type_of, values[:MAX_BRANCHES]))
        else:
            types.update(
                each for each in (named if isinstance(named, list) else [named]) if type(each) is str
            )
        if schema.get("nullable") is True:
            types.add("null")
    return frozenset(types | {"integer"} if "number" in types else types)


def resolve(reference: object, root: Json) -> object:
    """What a `$ref` within the document points at, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _branches(schemas: list[object], root: Json) -> Iterator[Json]:
    pending, seen = list(schemas), set[int]()
    while pending and len(seen) < MAX_BRANCHES:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending.append(resolve(schema.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(branches := schema.get(keyword), list):
                    pending += branches[:MAX_BRANCHES]
