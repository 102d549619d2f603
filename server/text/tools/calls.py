"""Reads a run of tool calls, in the model's own format or in a variant of it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from .formats import (
    ID,
    KEY,
    MARKER,
    NAME,
    SLOTS,
    Pairs,
    Tags,
    Tool,
    ToolFormat,
    ToolUse,
    shared_length,
    words,
)
from .literals import LiteralReader, read_whole
from .scanner import Reading, Scanner
from .schema_types import parameter_types
from .tagged import TaggedReader

# Models mix these up, whatever their family.
_NAME_KEYS, _ARGUMENT_KEYS, _OTHER_KEYS = ("name",), ("arguments", "parameters"), ("id", "type")


class Call(NamedTuple):
    name: str | None  # None if these are more of the last call's arguments
    arguments: str  # a JSON object or a piece of one, as the model wrote it if it wrote JSON


class CallStart(NamedTuple):
    """A way to begin a run of calls. One that prose could also have needs proof after the calls."""

    format: ToolFormat
    opening: str
    proof: tuple[Literal["marker", "end"], ...] = ()  # either will do: the closing one, or that of the text

    @property
    def lead(self) -> str:
        """Its first word, or "" if that is a slot."""
        first = words(self.opening + self.format.head)[0]
        return "" if first in SLOTS else first


@dataclass(slots=True)
class Run:
    calls: list[Call] = field(default_factory=list)  # the whole ones that have not been given out
    characters: int = 0  # of the scanner's held text that are calls. The rest only looked like one.


@lru_cache(64)
def starts_of(format: ToolFormat, enforced: bool) -> tuple[list[CallStart], list[CallStart]]:
    """Those at the start of the answer, and those after prose."""
    if enforced:
        own = [CallStart(each, each.opening) for each in format.enforced]
        return own, [start for start in own if start.opening and start.lead]
    first, later = [], []
    for each in (format, *format.variants):
        first.append(CallStart(each, each.opening))
        like_code = isinstance(each.arguments, Pairs) and not _is_marked(each.opening)
        later.append(CallStart(each, each.opening, ("end",) if like_code else ()))
        if not first[-1].lead and each.between:
            later.append(CallStart(each, each.between))
    for each in (format, *format.variants):  # with the opening marker missing
        if marker := MARKER.match(each.opening.lstrip()):
            rest = marker.string[marker.end() :]
            sure = _is_marked(rest + each.head)
            first.append(CallStart(each, rest, () if sure else ("marker", "end")))
            if sure or MARKER.search(each.closing):
                later.append(CallStart(each, rest, () if sure else ("marker",)))
    return first, [start for start in later if start.lead]


def _is_marked(pattern: str) -> bool:
    return "<" in pattern or bool(MARKER.search(pattern))


class CallReader:
    """A failure before a call's arguments reads nothing. One in them is final, so parsing is linear."""

    def __init__(self, scanner: Scanner, use: ToolUse) -> None:
        self.whole = 0  # how many calls have been given out to their end
        self._scanner, self._use = scanner, use
        self._tools = {tool.name: tool for tool in use.tools}
        self._names = list(self._tools)
        self._given: list[tuple[str | None, list[str]]] = []
        # Of the call that is being read:
        self._name = ""
        self._pieces: list[str] = []  # of its arguments, not yet given out
        self._streams = self._in_arguments = self._begun = False

    @property
    def done(self) -> bool:
        """The one call that was allowed has been made."""
        return bool(self.whole) and not self._use.several

    def take(self) -> list[Call]:
        if not self._given:
            return []
        given, self._given = self._given, []
        return [Call(name, "".join(pieces)) for name, pieces in given]

    def give(self, calls: Sequence[Call]) -> None:
        for name, arguments in calls if self._use.several else calls[:1]:
            self._given.append((name, [arguments]))
            self.whole += 1

    def run(self, starts: Sequence[CallStart], *, hold: bool = False) -> Reading[Run]:
        """From the first of the starts that fits. Calls are given out as they are read, unless it `hold`s."""
        scanner = self._scanner
        for start in starts:
            held = hold or bool(start.proof)
            if (yield from self._call(start.opening, start.format, held)):
                run, closed = yield from self._rest_of_run(start.format, held)
                at_end = "end" in start.proof and not ((yield from scanner.peek()) or scanner.truncated)
                proved = not start.proof or at_end or ("marker" in start.proof and closed)
                return run if proved else Run()
            if self._in_arguments:
                break
        return Run()

    def _rest_of_run(self, format: ToolFormat, held: bool) -> Reading[tuple[Run, bool]]:
        """From the end of the first call's arguments. Also says whether a closing marker came."""
        scanner, run, closed = self._scanner, Run(), False
        between, closing = words(format.between or ""), words(format.closing)
        shared = shared_length(between, closing)  # these end each call
        while True:
            if held:
                run.calls.append(Call(self._name, "".join(self._pieces)))
            else:
                self._give_pieces()
                self.whole += 1
            run.characters = scanner.held
            if self.done:
                return run, closed
            tail = () if format.keys else words(format.tail.replace(NAME, self._name))
            closed |= yield from self._skip_any((*tail, *closing[:shared]))
            run.characters = scanner.held
            if format.between is None or not (
                yield from self._call(" ".join(between[shared:]), format, held)
            ):
                break
        if format.between is None or not self._in_arguments:
            closed |= yield from self._skip_any(closing[shared:])
            run.characters = scanner.held
        return run, closed

    def _skip_any(self, optional: Sequence[str]) -> Reading[bool]:
        """Read those of the words that come, and the whitespace after. True if one was a marker."""
        marked = False
        for word in optional:
            marked |= (yield from self._scanner.skip(word)) and _is_marked(word)
        yield from self._scanner.spaces()
        return marked

    def _call(self, opening: str, format: ToolFormat, held: bool) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.held
        self._name, self._pieces, self._in_arguments, self._begun = "", [], False, False
        self._streams = self._use.streams and not held
        if format.keys:
            name = yield from scanner.pattern(opening + "{", self._names)
            found = name is not None and (yield from self._object(format, marked=_is_marked(opening)))
        else:
            self._name = (yield from scanner.pattern(opening + format.head, self._names)) or ""
            found = bool(self._name) and (yield from self._arguments(format, self._tools[self._name]))
        if not (found or self._in_arguments):
            scanner.rewind(start)
        return found

    def _arguments(self, format: ToolFormat, tool: Tool) -> Reading[bool]:
        """JSON is read in any format: a grammar falls back on it, and so do models."""
        scanner, syntax = self._scanner, format.arguments
        yield from scanner.spaces()
        first = yield from scanner.peek()
        if isinstance(syntax, Pairs) and first == syntax.brackets[0]:
            self._in_arguments = True
            reader = LiteralReader(scanner, self._emit, syntax)
            return (yield from reader.value(partial(parameter_types, tool.parameters or {})))
        if isinstance(syntax, Tags) and first != "{":
            self._in_arguments = True
            tagged = TaggedReader(scanner, self._emit, format, tool, forgives=not self._use.enforced)
            return (yield from tagged.arguments())
        return (yield from self._json_arguments())

    def _json_arguments(self, *, in_object: bool = False) -> Reading[bool]:
        first = yield from self._scanner.peek()
        self._in_arguments = first in ("{", '"')
        if in_object and (yield from self._scanner.word("null", '""')):
            self._emit("{}")
            return True
        if first != '"':
            return first == "{" and (yield from LiteralReader(self._scanner, self._emit).value())
        quoted = yield from self._json_value()  # as the API has them
        if not (
            isinstance(quoted, str) and quoted.lstrip().startswith("{") and (whole := read_whole(quoted))
        ):
            return False
        self._emit(whole)
        return True

    def _object(self, format: ToolFormat, *, marked: bool) -> Reading[bool]:
        """A call that is one JSON object, from after its brace. Its keys may come in any order.

        Once it has a name and arguments it is a call, and whatever else does not fit is left unread.
        """
        scanner, (name_key, arguments_key, *other_keys) = self._scanner, format.keys
        kinds = dict.fromkeys((*_OTHER_KEYS, *other_keys), "other")
        kinds |= dict.fromkeys((*_NAME_KEYS, name_key), "name")
        kinds |= dict.fromkeys((*_ARGUMENT_KEYS, arguments_key), "arguments")
        missing, comma = {"name", "arguments"}, ""
        while True:
            start = scanner.held
            key = yield from scanner.pattern(f'{comma}"{NAME}":', list(kinds))
            if not key:
                break
            yield from scanner.spaces()
            kind, comma = kinds.pop(key), ","
            if kind == "other":
                fits = (yield from scanner.skip(f'"{KEY}"')) or (yield from scanner.skip(ID))
            elif kind == "name":
                name = (yield from scanner.pattern(f'"{NAME}"', self._names)) if kind in missing else None
                fits, self._name = bool(name), name or self._name
            else:
                fits = kind in missing and (yield from self._json_arguments(in_object=True))
            if not fits:
                if missing:
                    return False
                scanner.rewind(start)
                break
            missing.discard(kind)
        closed = yield from scanner.skip("}")
        if missing == {"arguments"} and closed and marked:  # a name alone
            self._emit("{}")
            return True
        return not missing

    def _json_value(self) -> Reading[object]:
        pieces: list[str] = []
        valid = yield from LiteralReader(self._scanner, pieces.append).value()
        return json.loads("".join(pieces)) if valid else None

    def _emit(self, text: str) -> None:
        """A call is announced at its first colon, since until then it may well be no call."""
        self._pieces.append(text)
        if self._streams and self._name and (self._begun or ":" in text):
            self._give_pieces()

    def _give_pieces(self) -> None:
        if self._pieces and not (self._begun and self._given):
            self._given.append((None if self._begun else self._name, []))
        if self._pieces:
            self._given[-1][1].extend(self._pieces)
        self._pieces, self._begun = [], True
