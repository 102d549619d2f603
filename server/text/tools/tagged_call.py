"""The call that Qwen3-Coder writes inside <tool_call>, in place of JSON:

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>

A string is written raw, so only the tool's schema tells the text 3 from the number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from .formats import Tool
from .scanner import Reading, Scanner

OPENING = "<function="
# Qwen3-Coder's template prints values as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_tagged_call(scanner: Scanner, tools: Sequence[Tool]) -> Reading[tuple[str, dict[str, Any]] | None]:
    """The name and the arguments, from just after the opening."""
    name = yield from scanner.through(">")
    tool = next((tool for tool in tools if tool.name == name), None)
    arguments: dict[str, Any] = {}
    while tool:
        yield from scanner.spaces()
        tag = yield from scanner.word("<parameter=", "</function>")
        if tag == "</function>":
            return tool.name, arguments
        key = (yield from scanner.through(">")) if tag else None
        text = (yield from scanner.through("</parameter>")) if key else None
        if not key or text is None or key in arguments:
            break
        arguments[key] = _value(text.removeprefix("\n").removesuffix("\n"), _schema_of(key, tool))
    return None


def _schema_of(key: str, tool: Tool) -> object:
    properties = (tool.parameters or {}).get("properties")
    return properties.get(key) if isinstance(properties, dict) else None


def _value(text: str, schema: object) -> object:
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text, text))
    except (msgspec.DecodeError, RecursionError):
        return text
    if value is None and _allows("null", schema):
        return None
    return text if _allows("string", schema) else value


def _allows(kind: str, schema: object) -> bool:
    if not isinstance(schema, dict):
        return False
    named, branches = schema.get("type"), schema.get("anyOf")
    options = branches if isinstance(branches, list) else []
    return kind in (named if isinstance(named, list) else [named]) or any(
        _allows(kind, each) for each in options
    )
