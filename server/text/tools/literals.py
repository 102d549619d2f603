"""Reads a value as it is written, and emits it as JSON: JSON itself, Python's literals, or Gemma's."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from json.encoder import encode_basestring

from .formats import Pairs, as_json, type_of
from .scanner import MAX_WORD_CHARACTERS, Emit, Reading, Scanner

MAX_DEPTH = 128  # of arrays and objects, which every client's decoder can take

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_JSON_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS = _JSON_WORDS | {"True": "true", "False": "false", "None": "null"}
_JSON_SPACES, _DIGITS, _HEX = (
    re.compile(r"[ \t\r\n]*"),
    re.compile(r"[0-9eE.+-]*"),
    re.compile("[0-9a-fA-F]*"),
)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_IN_JSON_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_IN_QUOTES = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_BARE_KEY = re.compile(r"""[^\n:=,"'<(){}[\]]*""")
_BARE_TEXT = re.compile(r"[^,)}\n<]*")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    """Without `pairs` it reads JSON, and emits it unchanged but for raw line ends and tabs in its strings.

    False means that the text is no value.
    """

    def __init__(self, scanner: Scanner, emit: Emit, pairs: Pairs | None = None) -> None:
        self._scanner, self._emit, self._pairs = scanner, emit, pairs
        self._last_key = ""

    def value(self, types_of: Callable[[str], frozenset[str]] | None = None) -> Reading[bool]:
        """With `types_of`, which gives those of a parameter, this is a call's arguments."""
        scanner, pairs = self._scanner, self._pairs
        inside: list[tuple[str, str]] = []  # each container's closer, and what follows a key if it has keys
        while True:
            yield from self._spaces()
            first = yield from scanner.peek()
            if first in _CLOSERS and (pairs or first != "("):
                assign = ":" if first == "{" else ""
                if pairs and types_of and not inside and first == pairs.brackets[0]:
                    assign = pairs.assign.strip()
                inside.append((_CLOSERS[scanner.advance()], assign))
                if len(inside) > MAX_DEPTH:
                    return False
                self._emit("{" if assign else "[")
            elif pairs and types_of and len(inside) == 1:
                if not (yield from self._argument(first, types_of(self._last_key), pairs)):
                    return False
            elif not (yield from self._scalar(first)):
                return False
            if not (yield from self._to_next_value(inside, empty=first in _CLOSERS)):
                return False
            if not inside:
                return True

    def _to_next_value(self, inside: list[tuple[str, str]], *, empty: bool) -> Reading[bool]:
        """Read closers, and then a comma and any key."""
        scanner = self._scanner
        while inside:
            closer, assign = inside[-1]
            yield from self._spaces()
            comma = not empty and (yield from scanner.peek()) == "," and scanner.advance()
            if comma and self._pairs:  # which may trail
                yield from self._spaces()
            if (self._pairs or not comma) and (yield from scanner.peek()) == closer:
                scanner.advance()
                self._emit("}" if assign else "]")
                inside.pop()
                empty = False
                continue
            if comma or (not empty and assign and self._pairs and self._pairs.sloppy):
                comma = ","
                self._emit(", " if self._pairs else ",")
            return bool(comma or empty) and (not assign or (yield from self._key(assign)))
        return True

    def _key(self, assign: str) -> Reading[bool]:
        scanner = self._scanner
        yield from self._spaces()
        self._last_key = ""
        if quote := (yield from self._quote()):
            if not (yield from self._string(quote)):
                return False
        elif self._pairs and (key := (yield from scanner.run(_BARE_KEY, MAX_WORD_CHARACTERS)).strip()):
            self._emit(as_json(key))
            self._last_key = key
        else:
            return False
        yield from self._spaces()
        if found := (yield from scanner.word(assign)):
            self._emit(": " if self._pairs else ":")
        return bool(found)

    def _argument(self, first: str, types: frozenset[str], pairs: Pairs) -> Reading[bool]:
        """A scalar. The schema has the last word on a number that wants quotes, or one that has them."""
        scanner, start, pieces = self._scanner, self._scanner.held, list[str]()
        quoted = yield from self._quote()
        scanner.rewind(start)
        if quoted and types and "string" not in types:
            if not (yield from LiteralReader(scanner, pieces.append, pairs).value()):
                return False
            spelt = read_whole(json.loads(text := "".join(pieces)), pairs)
            self._emit(spelt if spelt and type_of(json.loads(spelt)) in types else text)
            return True
        if not quoted and types == {"string"} and (pairs.sloppy or len(pairs.quote) > 1 or first.isdecimal()):
            text = (yield from scanner.run(_BARE_TEXT, MAX_WORD_CHARACTERS)).rstrip()
            self._emit(_WORDS[text] if text in ("null", "None") else as_json(text))
            return bool(text)
        return (yield from self._scalar(first))

    def _scalar(self, first: str) -> Reading[bool]:
        if first and first in "-0123456789":
            text = yield from self._scanner.run(_DIGITS, MAX_WORD_CHARACTERS)
            if not _NUMBER.fullmatch(text) or math.isinf(float(text)):
                return False
            self._emit(text)
            return True
        if quote := (yield from self._quote()):
            return (yield from self._string(quote))
        if word := (yield from self._scanner.word(*(_WORDS if self._pairs else _JSON_WORDS))):
            self._emit(_WORDS[word])
        return bool(word)

    def _quote(self) -> Reading[str | None]:
        others = ("'", "'''", '"""', self._pairs.quote) if self._pairs else ()
        return self._scanner.word('"', *others)

    def _string(self, quote: str) -> Reading[bool]:
        scanner, emit = self._scanner, self._emit

        def emit_escaped(text: str) -> None:
            emit(escaped(text))

        emit('"')
        while True:
            if not self._pairs:
                yield from scanner.run(_IN_JSON_STRING, emit=emit)
            elif quote[0] in _IN_QUOTES:
                yield from scanner.run(_IN_QUOTES[quote[0]], emit=emit_escaped)
            else:
                yield from scanner.until((quote,), emit_escaped)
            if (yield from scanner.word(quote)):
                if quote != "'" or not (yield from scanner.peek()).isalnum():  # as in 'it's'
                    emit('"')
                    return True
                emit(quote)
            elif (yield from scanner.word("\\")):
                if not (yield from self._escape()):
                    return False
            elif (other := (yield from scanner.peek())) and (self._pairs or other in "\n\r\t"):
                emit_escaped(scanner.advance())
            else:
                return False

    def _escape(self) -> Reading[bool]:
        """From just after the backslash."""
        scanner = self._scanner
        letter = yield from scanner.word(*'"\\/bfnrtu', *("'xU" if self._pairs else ""))
        if letter is None:  # Python keeps the backslash
            self._emit("\\\\")
            return bool(self._pairs)
        if not (count := _HEX_DIGITS.get(letter)):
            self._emit(letter if letter == "'" else "\\" + letter)
            return True
        if len(digits := (yield from scanner.run(_HEX, count))) < count:
            return False
        code = int(digits, 16)
        if letter == "u" and 0xD800 <= code < 0xDC00 and (yield from scanner.word("\\u")):
            low = yield from scanner.run(_HEX, count)
            self._emit(f"\\u{digits}\\u{low}")
            return 0xDC00 <= int(low or "0", 16) < 0xE000
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            return False
        self._emit(f"\\u{digits}" if letter == "u" else escaped(chr(code)))
        return True

    def _spaces(self) -> Reading[str]:
        return self._scanner.run(_JSON_SPACES, emit=None if self._pairs else self._emit)


def read_whole(text: str, pairs: Pairs | None = None) -> str | None:
    """As JSON, if the text is one value."""
    scanner, pieces, whole = Scanner(), list[str](), list[str]()

    def read() -> Reading[None]:
        if (yield from LiteralReader(scanner, pieces.append, pairs).value()) and (
            yield from scanner.at_end()
        ):
            whole.append("".join(pieces))

    scanner.feed(text, last=True)
    next(read(), None)
    return whole[0] if whole else None


def escaped(text: str) -> str:
    """As it is inside a JSON string."""
    return encode_basestring(text)[1:-1]
