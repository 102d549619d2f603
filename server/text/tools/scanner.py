"""Reads text that is still arriving, so that a parser can be written as if it had all of it."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from .formats import ID, INDEX, KEY, NAME, SLOTS, words

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # yields whenever it needs more text
Emit = Callable[[str], None]

MAX_WORD_CHARACTERS = 256  # of a parameter's name, a call's id or a number
_SPACES = re.compile(r"\s*")
_RUN_OF_SLOT = {ID: re.compile(r"[\w-]*"), INDEX: re.compile(r"\d*")}


class Scanner:
    """What each method returns depends on the whole text alone, and never on how it was chunked.

    Text that has been read is held until the parser takes it or rewinds. Reading copies nothing ahead.
    """

    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # the tokens ran out, so its end is not where the model meant to stop
        self._text = ""  # held from `_kept`, and unread from `_at`
        self._kept = self._at = 0
        self._earlier: list[str] = []  # held, from before `_text`
        self._earlier_size = 0

    def feed(self, text: str, *, last: bool = False) -> None:
        if self._at > self._kept:
            self._earlier.append(self._text[self._kept : self._at])
            self._earlier_size += self._at - self._kept
        self._text, self._kept, self._at, self.ended = self._text[self._at :] + text, 0, 0, last

    def withdraw(self) -> str:
        """Remove the unread text, as if it had not been fed."""
        self._text, unread = self._text[: self._at], self._text[self._at :]
        return unread

    @property
    def held(self) -> int:
        return self._earlier_size + self._at - self._kept

    def take(self) -> str:
        text, self._kept = self._text[self._kept : self._at], self._at
        if self._earlier:
            text, self._earlier, self._earlier_size = "".join(self._earlier) + text, [], 0
        return text

    def peek_held(self) -> str:
        return "".join(self._earlier) + self._text[self._kept : self._at]

    def rewind(self, held: int = 0) -> None:
        """To where this much was held."""
        pieces = []
        while self._earlier_size > held:
            pieces.append(self._earlier.pop())
            self._earlier_size -= len(pieces[-1])
        if pieces:
            self._text, self._kept = "".join(reversed(pieces)) + self._text[self._kept :], 0
        self._at = self._kept + held - self._earlier_size

    def advance(self) -> str:
        """Read a character that is known to have come."""
        self._at += 1
        return self._text[self._at - 1]

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def word(self, *options: str) -> Reading[str | None]:
        """Read the longest of these that comes next."""
        while True:
            text, at, found = self._text, self._at, None
            left = len(text) - at
            for option in options:
                if text.startswith(option, at):
                    found = option if found is None or len(option) > len(found) else found
                elif left < len(option) and not self.ended and option.startswith(text[at:]):
                    break
            else:
                self._at += len(found or "")
                return found
            yield

    def run(
        self, characters: re.Pattern[str], limit: int = sys.maxsize // 2, emit: Emit | None = None
    ) -> Reading[str]:
        """Read as many as `[...]*` matches. They are returned, or else emitted as they come."""
        pieces: list[str] = []
        while True:
            match = characters.match(self._text, self._at, self._at + limit)
            if match and (text := match[0]):
                self._at, limit = match.end(), limit - len(text)
                (emit or pieces.append)(text)
            if self._at < len(self._text) or self.ended or not limit:
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def at_end(self) -> Reading[bool]:
        """Read any whitespace, and say whether that was all."""
        yield from self.spaces()
        return not (yield from self.peek())

    def until(self, markers: tuple[str, ...], emit: Emit, *, hold: bool = True) -> Reading[bool]:
        """Emit text as it comes, up to what may be one of the markers, or else to the end, which is False.

        It also stops at the start of a marker whose rest has not come, so the caller must read it to be sure.
        Without `hold`, nothing may be held before, and nothing is after.
        """
        search = _starts(markers).search
        while True:
            match = search(self._text, start := self._at)
            self._at = match.start() if match else len(self._text)
            if self._at > start:
                emit(self._text[start : self._at])
                self._kept = self._kept if hold else self._at
            if match or self.ended:
                return bool(match)
            yield

    def pattern(self, pattern: str, names: Sequence[str] = ()) -> Reading[str | None]:
        """Read its words, with any whitespace before each, or else read nothing and return None.

        Returns what filled its NAME, which is one of `names`, or its KEY.
        """
        parts, first = words(pattern), self._text[self._at : self._at + 1].strip()
        if first and parts and parts[0][0] != first and parts[0] not in SLOTS:  # as for most attempts
            return None
        start, filled = self.held, ""
        for word, following in zip(parts, (*parts[1:], ""), strict=False):
            if not self._text[self._at : self._at + 1].strip():
                yield from self.spaces()
            found: str | None = word
            if word in _RUN_OF_SLOT:
                yield from self.run(_RUN_OF_SLOT[word], MAX_WORD_CHARACTERS)
            elif word == KEY and not filled:
                found = filled = (yield from self.run(_key(following[:1]), MAX_WORD_CHARACTERS)).strip(" \"'")
            elif word == NAME and not filled:
                found = filled = (yield from self.word(*names)) or ""
                after = (yield from self.peek()) if filled else ""
                if (after.isalnum() or after in ("_", "-", ".")) and not following.startswith(after):
                    found = None  # it only begins with a tool's name
            else:
                found = yield from self.word(filled if word in (NAME, KEY) else word)
            if not found:
                self.rewind(start)
                return None
        return filled

    def skip(self, pattern: str) -> Reading[bool]:
        """Read a pattern if it comes next."""
        return (yield from self.pattern(pattern)) is not None


@lru_cache(256)
def _starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    each = (re.escape(m[0]) + "".join(rf"(?:{re.escape(char)}|\Z)" for char in m[1:]) for m in markers)
    return re.compile("|".join(each) or "(?!)")


def _key(end: str) -> re.Pattern[str]:
    return re.compile(rf"[^\n<{re.escape(end)}]*")
