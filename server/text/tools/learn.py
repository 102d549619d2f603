"""Derives a tool format from examples: known calls, as a template writes them.

The names and values are found in the text, and what lies around them is the format. It is kept only if the
parser then reads another example back.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from .formats import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    TYPES,
    Pairs,
    Tag,
    Tags,
    Tool,
    ToolFormat,
    ToolUse,
    json_in_tags,
    json_objects,
    shared_length,
    type_of,
)
from .parser import MessageParser

Json = dict[str, Any]
Write = Callable[[Sequence[Json]], str]  # an answer of calls with these arguments, or "" if it is refused

# Of the first call and the second. Keys are in sorted order, since some templates sort them.
NAMES, IDS, _KEYS = ("probe_first", "probe_second"), ("probeIdAa", "probeIdBb"), ("probe_ka", "probe_kb")
_TEXT, _AWKWARD = "probe_text", 'probe_a<&"\nprobe_z'
_SAMPLES: list[tuple[Any, str]] = [  # a value of each type, and a regular expression for how it is written
    (_TEXT, _TEXT),
    (7319, "7319"),
    (73.5, r"73\.5"),
    (True, "[Tt]rue"),
    (None, '(?<!")(?:null|None)'),
    ([7319], r"\[\s*7319\s*\]"),
    ({"probe_in": 7319}, r"\{\W*probe_in\W*7319\s*\}"),
    (_AWKWARD, re.escape(_AWKWARD)),
]
_SIMPLE = {_KEYS[0]: _TEXT}
_TRIAL = {"probe_ka": "12", "probe_kb": 12, "probe_kc": ["a b", "é"], "probe_kd": False}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": type_of(value), "description": "."} for key, value in _TRIAL.items()},
    "required": [_KEYS[0]],
}
_DESCRIBED = re.compile(
    r'(<([\w|]+)>\s*+)(\[?)\s*+\{\s*+"name":[^{}]{0,256}?"(arguments|parameters)":[^\n]{0,256}\s{0,8}</\2>'
)
_UNIT = re.compile(rf"<[^<>\n]+>|{MARKER.pattern}|\w+|.", re.DOTALL)


def learn_format(write: Write) -> ToolFormat | None:
    one = write([_SIMPLE])
    if NAMES[0] not in one or repr(_SIMPLE) in one or "&#34;" in one:  # the template wants them as text
        return None
    syntax = None if any(_json_spans(one)) else _learn_syntax(write)
    two = write([_SIMPLE, _SIMPLE])
    format = (NAMES[1] in two and _frame(two, syntax)) or _frame(one, syntax)
    return format if format and _reads(format, write([_TRIAL])) else None


def described_format(instructions: str) -> ToolFormat | None:
    """From what a template that writes no call tells the model, when it is given tools."""
    shown = _DESCRIBED.search(re.sub("|".join(NAMES), "{}", instructions))  # a listed tool is no example
    if not shown or shown[2] == "tool_call":  # which says no more than its marker does
        return None
    opening, closing = shown[1], f"</{shown[2]}>"
    if shown[3]:
        return json_objects(f"{opening}[", ", ", f"]{closing}", shown[4])
    return json_in_tags(opening, opening[len(opening.rstrip()) :] + closing, shown[4])


def shared_start(*texts: str) -> str:
    """Their common prefix, which ends at no place inside a tag or a word."""
    units = [_UNIT.findall(text) for text in texts]
    return "".join(units[0][: shared_length(*units)])


def shared_end(*texts: str) -> str:
    units = [_UNIT.findall(text)[::-1] for text in texts]
    return "".join(units[0][: shared_length(*units)][::-1])


def _reads(format: ToolFormat, text: str) -> bool:
    parser = MessageParser("never", ToolUse(format, [Tool(NAMES[0], PARAMETERS)], enforced=True))
    parser.feed(text, last=True)
    return [json.loads(call.arguments) for call in parser.take()[2]] == [_TRIAL]


def _frame(text: str, syntax: Pairs | Tags | None) -> ToolFormat | None:
    """From one call or two: the text before, between and after their arguments."""
    if syntax:
        written = re.escape(syntax.write(_SIMPLE))
        if isinstance(syntax, Pairs):
            written = written.replace(re.escape(syntax.quote + _TEXT + syntax.quote), rf"\S*?{_TEXT}\S*?")
        spans = [match.span() for match in re.finditer(written, text)]
    else:
        spans = list(_json_spans(text))
    if len(spans) != 1 + (NAMES[1] in text):
        return None
    start, end, keys = _call_around(text, *spans[0], NAMES[0])
    last_start, last_end, _ = _call_around(text, *spans[-1], NAMES[len(spans) - 1])
    if min(start, last_start) < 0:
        return None
    opening, head, tail = map(_with_slots, (text[:start], text[start : spans[0][0]], text[spans[0][1] : end]))
    between = _with_slots(text[end:last_start]) if len(spans) > 1 else None
    return ToolFormat(opening, head, tail, between, _with_slots(text[last_end:]), syntax, keys)


def _call_around(text: str, start: int, end: int, name: str) -> tuple[int, int, tuple[str, ...]]:
    """Where the call with these arguments begins and ends, and its keys if it is one JSON object."""
    for at, stop, value in _json_values(text, "{"):
        if at < min(start, text.find(name)) and stop > end and name in value.values():
            named = [key for key in value if value[key] == name]
            arguments = [key for key in value if _are_arguments(value[key])]
            if arguments:
                keys = named[0], arguments[0]
                return at, stop, (*keys, *(key for key in value if key not in keys))
    again = text.rfind(name, end)  # in a closing tag
    return text.find(name, 0, start), end if again < 0 else again + len(name), ()


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    return ((at, stop) for at, stop, value in _json_values(text, '{"') if _are_arguments(value))


def _json_values(text: str, firsts: str) -> Iterator[tuple[int, int, Any]]:
    decoder = json.JSONDecoder()
    for match in re.finditer(f"[{firsts}]", text):
        with suppress(ValueError, RecursionError):
            value, stop = decoder.raw_decode(text, match.start())
            yield match.start(), stop, value


def _are_arguments(value: object) -> bool:
    return value in (_SIMPLE, json.dumps(_SIMPLE))


def _with_slots(text: str) -> str:
    for known, slot in ((NAMES, NAME), (IDS, ID), (_KEYS, KEY)):
        text = re.sub("|".join(known), slot, text)
    count = rf"{MARKER.pattern}|(?<![^\W_])([012])(?![^\W_])"
    return re.sub(count, lambda match: INDEX if match[1] else match[0], text)


class _Around(NamedTuple):
    """The text around two arguments of one value: lead KEY assign VALUE middle KEY assign VALUE end."""

    lead: str  # from the call's name
    assign: str
    middle: str
    end: str


def _around(write: Write, value: object, written: str) -> _Around | None:
    text, (first, second) = write([dict.fromkeys(_KEYS, value)]), _KEYS
    text = text[text.rfind(NAMES[0], 0, text.find(first)) + len(NAMES[0]) :]
    pattern = f"(.*?){first}(.*?)(?:{written})(.*?){second}.*?(?:{written})(.*)"
    match = re.match(pattern, text, re.DOTALL) if len(text) < 1024 else None
    return match and _Around(*map(_with_slots, match.groups()))


def _learn_syntax(write: Write) -> Pairs | Tags | None:
    samples = [(type_of(value), _around(write, value, written)) for value, written in _SAMPLES]
    (_, text), (_, number) = samples[:2]
    if not (text and number):
        return None
    brackets = {"(": "()", "{": "{}"}.get(text.lead.rstrip()[-1:])
    if brackets and (match := re.fullmatch(r"( ?[=:] ?)(\S*)", text.assign)):
        assign, quote = match.groups()
        separator = text.middle.removeprefix(quote)
        return Pairs(brackets, assign, separator or ", ", quote or '"', sloppy=not (quote and separator))
    return _learn_tags(write, text, number, samples)


def _learn_tags(
    write: Write, text: _Around, number: _Around, samples: list[tuple[str, _Around | None]]
) -> Tags | None:
    before_key = shared_end(text.lead, text.middle)
    if MARKER.fullmatch(last := before_key[: before_key.find("><") + 1]) and last in text.end:
        before_key = before_key.removeprefix(last)  # a token that ends every tag
    after_name = text.lead.removesuffix(before_key)
    types: dict[tuple[str, str], set[str]] = {}
    separator = ""
    for type, around in samples:
        if around:
            before_key = around.lead.removeprefix(after_name)
            middle = around.middle.removesuffix(before_key)
            closing = shared_start(middle, around.end) or middle
            separator = middle.removeprefix(closing)
            types.setdefault((before_key + KEY + around.assign, closing), set()).add(type)
    tags = [Tag(opening, closing, frozenset(each)) for (opening, closing), each in types.items()]
    quoted = text.assign == number.assign + '"' and not samples[-1][1]
    tags = [tag for tag in tags[quoted:] if tag.closing]
    if not tags:
        return None
    if quoted or len(tags[0].types) > 1:  # the tag says nothing of the type
        tags[0] = replace(tags[0], types=TYPES)
    nested = re.escape(tags[0].opening.lstrip() + "7319").replace(KEY, r"(\w+)")
    item = re.search(nested, write([{_KEYS[0]: [7319]}]))
    return Tags(tuple(tags), separator, quoted, item[1] if item else "")
