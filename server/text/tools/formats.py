"""How a model writes its reasoning and its calls. The parser, the grammar and the prompt all follow it.

A format is made of patterns: text with slots, which are characters of Unicode's private use area.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, Literal

NAME, ID, INDEX, KEY = SLOTS = "\ue000", "\ue001", "\ue002", "\ue003"  # of a tool, a call twice, a parameter
SLOT = re.compile(f"([{NAME}-{KEY}])")
MARKER = re.compile(rf"<[^<>\s{NAME}-{KEY}]+>|\[/?[A-Z_][A-Z_ ]*\]|\u25c1/?\w+\u25b7")
_ALONE = rf"{MARKER.pattern}|[][{{}}(),:;{NAME}-{KEY}]"
_WORD = re.compile(rf"{_ALONE}|(?:(?!{_ALONE})\S)+")

RESULT_TAGS = ("<tool_response>", "</tool_response>")  # around a result that has no role of its own
TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))

Thinking = Literal["never", "maybe", "begun"]  # as the prompt leaves it


@dataclass(frozen=True, slots=True)
class Pairs:
    """Arguments as literals between brackets: (port='Cork', days=2), or {port:<|"|>Cork<|"|>,days:2}."""

    brackets: str = "()"
    assign: str = "="
    separator: str = ", "
    quote: str = '"'  # one of more than a character is a marker, and nothing is escaped inside it
    sloppy: bool = False  # the template leaves out quotes or commas, and the model may copy it

    @property
    def text(self) -> str:
        return self.quote

    def write(self, arguments: dict[str, Any]) -> str:
        pairs = (key + self.assign + self._literal(value) for key, value in arguments.items())
        return self.separator.join(pairs).join(self.brackets)

    def _literal(self, value: object) -> str:
        if len(self.quote) == 1:
            return as_json(value) if isinstance(value, str) and self.quote == '"' else repr(value)
        if isinstance(value, list):
            return self.separator.join(map(self._literal, value)).join("[]")
        if isinstance(value, dict):
            return self.write(value)
        return self.quote + value + self.quote if isinstance(value, str) else as_json(value)


@dataclass(frozen=True, slots=True)
class Tag:
    """The patterns around a value of one of these types."""

    opening: str
    closing: str
    types: frozenset[str] = TYPES


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as bare text between tags: <parameter=KEY>Cork</parameter>, or <key>KEY</key><value>..."""

    tags: tuple[Tag, ...]  # the first that takes a type is the usual one for it
    separator: str = ""
    quoted: bool = False  # strings too are written as JSON
    item: str = ""  # if arrays and objects are tags in turn, the key of an array's items

    @property
    def text(self) -> str:
        return "\0".join([self.separator, *(f"{tag.opening}\0{tag.closing}" for tag in self.tags)])

    def tag_for(self, type: str) -> Tag:
        return next((tag for tag in self.tags if type in tag.types), self.tags[0])

    def write(self, arguments: dict[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            tag = self.tag_for(type_of(value))
            text = value if isinstance(value, str) and not self.quoted else as_json(value)
            written.append(tag.opening.replace(KEY, key) + text + tag.closing.replace(KEY, key))
        return self.separator.join(written)


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """An answer's calls are `opening`, a call, `between`, a call ... `closing`.

    A call is `head`, its arguments and `tail`. With `keys`, those three make one JSON object.
    """

    opening: str
    head: str
    tail: str = ""
    between: str | None = None  # None if a turn has only one call
    closing: str = ""
    arguments: Pairs | Tags | None = None  # None is JSON
    keys: tuple[str, ...] = ()  # of the name, of the arguments, and any others
    variants: tuple[ToolFormat, ...] = ()  # what such models also write, and so the parser reads
    enforced_variants: int = 0  # how many of those, from the first, a grammar allows too
    tools_role: str | None = None  # of a message that lists the tools, where the template cannot
    result_role: str | None = None  # of a tool's result, likewise

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        text = ""
        for index, (name, arguments) in enumerate(calls):
            lead = self.opening
            if index:
                lead = self.closing + lead if self.between is None else self.between
            before, after = (
                pattern.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
                for pattern in (lead + self.head, self.tail)
            )
            syntax = self.arguments if isinstance(arguments, dict) else None
            text += before + (syntax.write(arguments) if syntax else as_json(arguments)) + after
        return text + self.closing

    @property
    def text(self) -> str:
        """All its patterns, in which to look for tokens."""
        inner = self.arguments.text if self.arguments else ""
        return "\0".join([self.opening + self.head, inner, self.tail + self.closing, self.between or ""])

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(self.text)

    @property
    def enforced(self) -> tuple[ToolFormat, ...]:
        return self, *self.variants[: self.enforced_variants]


@dataclass(frozen=True, slots=True)
class Thought:
    """Reasoning is `opening`, any text, `closing`. Then `gap` leads to the answer or to the calls."""

    opening: str = "<think>"
    closing: str = "</think>"
    gap: str = "\n\n"


THINK = Thought()


@dataclass(frozen=True, slots=True)
class MessageFormat:
    """What an assistant's message has besides calls."""

    thought: Thought = THINK
    opening: str = ""  # of its text, such as the header of Harmony's channel `final`
    closing: str = ""
    headers: tuple[str, ...] = ()  # other patterns that open some text

    @property
    def has_channels(self) -> bool:
        """Reasoning, text and calls are messages of their own, which may come in any order."""
        return bool(MARKER.search(self.thought.gap))

    @property
    def frames(self) -> tuple[str, ...]:
        """The patterns that are no part of the text, wherever they are."""
        joints = (self.thought.closing, self.thought.gap) if self.has_channels else ()
        return tuple(filter(MARKER.search, (self.opening, self.closing, *joints, *self.headers)))


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What one request lets the model call."""

    format: ToolFormat
    tools: Sequence[Tool]
    required: bool = False
    several: bool = True
    enforced: bool = False  # by a grammar. Nothing else is then read as a call, for it would be unchecked.
    streams: bool = False  # arguments are given out as they come, and not once they are whole


def json_objects(opening: str, between: str, closing: str, key: str = "arguments") -> ToolFormat:
    return ToolFormat(opening, f'{{"name": "{NAME}", "{key}": ', "}", between, closing, keys=("name", key))


def json_in_tags(opening: str, closing: str, key: str = "arguments") -> ToolFormat:
    """Each call has a pair of its own."""
    return json_objects(opening, f"{closing}\n{opening}", closing, key)


@lru_cache(1024)
def words(pattern: str) -> tuple[str, ...]:
    """Its markers, slots, brackets and other runs of characters. Models vary the whitespace between them."""
    return tuple(_WORD.findall(pattern))


def shared_length(*sequences: Sequence[str]) -> int:
    """Of their common prefix."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def type_of(value: object) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
