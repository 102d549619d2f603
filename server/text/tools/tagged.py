"""Reads arguments that are bare text between tags, and emits them as a JSON object."""

from __future__ import annotations

import json

from .formats import (
    KEY,
    MARKER,
    NAME,
    SLOTS,
    TYPES,
    Pairs,
    Tag,
    Tags,
    Tool,
    ToolFormat,
    as_json,
    shared_length,
    type_of,
    words,
)
from .literals import LiteralReader, escaped
from .scanner import Emit, Reading, Scanner
from .schema_types import item_schemas, parameter_schemas, property_schemas, types_of

MAX_NESTED_TAGS = 32


class TaggedReader:
    """Of one call. If it `forgives`, a value whose closing tag is missing ends where the next tag begins."""

    def __init__(
        self, scanner: Scanner, emit: Emit, format: ToolFormat, tool: Tool, *, forgives: bool
    ) -> None:
        assert isinstance(format.arguments, Tags)
        self._scanner, self._emit, self._syntax = scanner, emit, format.arguments
        self._parameters = tool.parameters or {}
        self._closing = format.tail.replace(NAME, tool.name) + format.closing
        self._next_call = words(format.opening)[:1]
        self._tags = sorted(self._syntax.tags, key=lambda tag: -len(tag.opening))
        self._seen: set[str] = set()
        self._forgives = forgives
        ends, opening = words(self._closing), words(self._syntax.tags[0].opening)
        distinct = shared_length(ends, opening) + 1  # how many words tell the two apart
        self._ends = [" ".join(ends[:distinct])] if ends else []
        self._ends += [word for word in ends[distinct:] if MARKER.fullmatch(word) and word not in opening]
        self._ends += words(format.between or "")[:1] if not ends else ()
        leads = (*opening[:1], *ends[:1]) if forgives else ()
        self._leads = [lead for lead in leads if len(lead) > 2]  # any text may have a "<"

    def arguments(self) -> Reading[bool]:
        self._emit("{")
        while not (yield from self._at_closing()):
            found = yield from self._opening_tag()
            if not found or found[1] in self._seen:
                return False
            tag, key = found
            self._emit(f"{', ' if self._seen else ''}{as_json(key)}: ")
            self._seen.add(key)
            if not (yield from self._value(tag, key, parameter_schemas(self._parameters, key))):
                return False
        self._emit("}")
        return True

    def _at_closing(self) -> Reading[bool]:
        """Without one, the text may have been cut short before another argument."""
        scanner, start = self._scanner, self._scanner.held
        found = (yield from scanner.at_end()) and not words(self._closing)
        for end in self._ends:
            found = found or (yield from scanner.skip(end))
        scanner.rewind(start)
        return found

    def _opening_tag(self) -> Reading[tuple[Tag, str] | None]:
        yield from self._scanner.skip(self._syntax.separator)
        for tag in self._tags:
            if key := (yield from self._scanner.pattern(tag.opening)):
                return tag, key
        return None

    def _value(self, tag: Tag, key: str, schemas: list[object], depth: int = 0) -> Reading[bool]:
        """From after its opening tag to after its closing one."""
        scanner, closing = self._scanner, tag.closing.replace(KEY, key)
        types = types_of(schemas, self._parameters)
        if tag.types != TYPES:
            types = types & tag.types or types or tag.types
        if self._syntax.item and "string" not in types:
            start, inner = scanner.held, (yield from self._opening_tag())
            scanner.rewind(start)
            if inner and (types & {"array", "object"} or not inner[1].startswith("/")):
                is_array = "array" in types or ("object" not in types and inner[1] == self._syntax.item)
                return depth < MAX_NESTED_TAGS and (
                    yield from self._nested(closing, schemas, is_array, depth)
                )
        yield from scanner.word(tag.opening[len(tag.opening.rstrip()) :])
        return (yield from self._text(closing, types))

    def _nested(self, closing: str, schemas: list[object], is_array: bool, depth: int) -> Reading[bool]:
        root, comma = self._parameters, ""
        self._emit("[" if is_array else "{")
        while not (yield from self._scanner.skip(closing)):
            if not (found := (yield from self._opening_tag())):
                return False
            self._emit(comma if is_array else f"{comma}{as_json(found[1])}: ")
            inner = item_schemas(schemas, root) if is_array else property_schemas(schemas, found[1], root)
            if not (yield from self._value(*found, inner, depth + 1)):
                return False
            comma = ", "
        self._emit("]" if is_array else "}")
        return True

    def _text(self, closing: str, types: frozenset[str]) -> Reading[bool]:
        """It is fed, as it comes, to a reader of its own."""
        scanner, inner, valid = self._scanner, Scanner(), list[bool]()

        def read() -> Reading[None]:
            valid.append((yield from _typed(inner, self._emit, types, quoted=self._syntax.quoted)))

        def feed(text: str, *, last: bool = False) -> None:
            if not valid:
                inner.feed(text, last=last)
                next(reader, None)

        reader = read()
        padding = closing[: len(closing) - len(closing.lstrip())]
        closings = (closing.rstrip() or closing, closing.strip() or closing)
        leads = (*self._leads, *(padding + lead for lead in self._leads))
        while (yield from scanner.until((*closings, *leads), feed)):
            if (yield from self._closed(*closings)) or (yield from self._left_open(leads)):
                feed("", last=True)
                return valid[0]
            feed(scanner.advance())
        return False

    def _closed(self, padded: str, bare: str) -> Reading[bool]:
        """The tag may be part of the value if it lacks its usual padding, or is in a grammar's JSON string.

        What follows it then tells.
        """
        scanner, start = self._scanner, self._scanner.held
        found = yield from scanner.word(padded, bare)
        if not found or (found == padded and self._forgives) or self._syntax.item:
            return bool(found)
        end = scanner.held
        closed = (yield from self._at_closing()) or bool((yield from self._opening_tag()))
        scanner.rewind(end if closed else start)
        return closed

    def _left_open(self, leads: tuple[str, ...]) -> Reading[bool]:
        """Whether another of the tool's parameters comes next, or the end of the call."""
        scanner, start = self._scanner, self._scanner.held
        found = bool((yield from scanner.word(*leads)))
        scanner.rewind(start)
        if found and (opened := (yield from self._opening_tag())):
            root, key = self._parameters, opened[1]
            found = key not in self._seen and bool(property_schemas([root], key, root))
        elif found and (found := (yield from scanner.skip(self._closing))):
            next_call = (word for word in self._next_call if word not in SLOTS)
            found = (yield from scanner.at_end()) or bool((yield from scanner.word(*next_call)))
        scanner.rewind(start)
        return found


def _typed(scanner: Scanner, emit: Emit, types: frozenset[str], *, quoted: bool) -> Reading[bool]:
    """All the scanner's text as one value: a string, unless it spells a value of another of the types."""
    if quoted or types != {"string"}:
        yield from scanner.spaces()
        first = yield from scanner.peek()
        begun = {"[": "array", "{": "object", '"': "string", "'": "string"}.get(first)
        no_string = bool(types) and "string" not in types
        if begun and (quoted or (no_string and begun in types)):
            return (yield from _whole(scanner, emit))
        pieces: list[str] = []
        may_be = no_string or (begun != "string" and (not begun or not types or begun in types))
        if may_be and (yield from _whole(scanner, pieces.append)):
            text = "".join(pieces)
            if "string" not in types or type_of(json.loads(text)) in types:
                emit(text)
                return True
        scanner.rewind()
    emit('"')
    yield from scanner.until((), lambda text: emit(escaped(text)), hold=False)
    emit('"')
    return True


def _whole(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Templates print a list or a boolean as JSON, or as Python does."""
    return (yield from LiteralReader(scanner, emit, Pairs()).value()) and (yield from scanner.at_end())
