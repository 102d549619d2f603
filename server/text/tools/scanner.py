"""Reads text that is still arriving, so that a parser can be written as if it had all of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # yields whenever it needs more text

_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')  # JSON has no "<" there: a closing tag ends a broken object


class Scanner:
    """What each method returns depends on the whole text alone, and never on how it was chunked.

    Text that has been read is held until the parser takes it or puts it back.
    """

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._held: list[str] = []

    def take(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def put_back(self) -> None:
        self.unread = self.take() + self.unread

    def word(self, *words: str) -> Reading[str | None]:
        """Read the longest of the words that comes next."""
        while not self.ended and any(word.startswith(self.unread) and word != self.unread for word in words):
            yield
        found = max(filter(self.unread.startswith, words), key=len, default=None)
        self._advance(len(found or ""))
        return found

    def spaces(self) -> Reading[None]:
        while True:
            self._advance(len(self.unread) - len(self.unread.lstrip()))
            if self.unread or self.ended:
                return
            yield

    def spaced(self, words: Iterable[str]) -> Reading[bool]:
        """Read all the words in order, with any whitespace before each."""
        for word in words:
            yield from self.spaces()
            if not (yield from self.word(word)):
                return False
        return True

    def through(self, marker: str) -> Reading[str | None]:
        """Read up to and including a marker, and return what came before it."""
        first = len(self._held)
        if not (yield from self.pass_until(marker, self._held.append)):
            return None
        text = "".join(self._held[first:])
        self._advance(len(marker))
        return text

    def json_object(self) -> Reading[str | None]:
        """Read from a brace to the matching one. Whether that is valid JSON is left to a decoder."""
        first, depth, quoted = len(self._held), 0, False
        if not (yield from self.word("{")):
            return None
        at = 0  # text that was put back arrives at once, and advancing at each delimiter would copy the rest
        while depth >= 0:
            plain = (_IN_STRING if quoted else _BETWEEN_STRINGS).match(self.unread, at)
            at = plain.end() if plain else at
            delimiter = self.unread[at : at + 1]
            if delimiter in ('"', "{", "}"):
                at += 1
                quoted ^= delimiter == '"'
                depth += (delimiter == "{") - (delimiter == "}")
                continue
            self._advance(at)
            at = 0
            if delimiter == "<" or self.ended:
                return None
            yield  # nothing is left, or half of an escape
        self._advance(at)
        return "".join(self._held[first:])

    def pass_until(self, marker: str, emit: Callable[[str], None]) -> Reading[bool]:
        """Emit text as it comes, up to a marker whose first character is not repeated in it."""
        while (start := self.unread.find(marker)) < 0 and not self.ended:
            start = self.unread.rfind(marker[0])
            self._emit(start if start >= 0 and marker.startswith(self.unread[start:]) else -1, emit)
            yield
        self._emit(start, emit)
        return start >= 0

    def pass_rest(self, emit: Callable[[str], None]) -> Reading[None]:
        while True:
            self._emit(-1, emit)
            if self.ended:
                return
            yield

    def _emit(self, count: int, emit: Callable[[str], None]) -> None:
        """A count of -1 is all."""
        text, self.unread = (self.unread, "") if count < 0 else (self.unread[:count], self.unread[count:])
        emit(text)

    def _advance(self, count: int) -> None:
        if count:
            self._held.append(self.unread[:count])
            self.unread = self.unread[count:]
