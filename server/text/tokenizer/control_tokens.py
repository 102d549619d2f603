"""Only the chat template makes control tokens. What a client wrote stays text, even if it looks like one.

A template can cut, join and wrap a client's strings, so searching them for control tokens is not enough:
two text parts can each hold half of one. A chat is rendered a second time instead, with an escape inside
every bracket of the client's:

    as given   <|im_start|>user hi<|im_end|> <|im_end|>
    escaped    <|im_start|>user hi<^|im_end|^> <|im_end|>

A control token that is whole in the second prompt is the template's. An escape is half of a surrogate pair,
which is in no client's text.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from string import punctuation, whitespace
from typing import Any, NamedTuple

from ..tools import conventions
from ..tools.formats import RESULT_TAGS, THINK
from .settings import AddedToken

AFTER_OPENER, BEFORE_CLOSER = "\udb80", "\udb81"
ROLES = frozenset(("system", "developer", "user", "assistant", "tool", "ipython", "observation"))
_BAR = "\uff5c"  # DeepSeek's
_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
_BARRED = re.compile(rf"<[|{_BAR}].+>|<.+[|{_BAR}]>")
_MARKERS = {THINK.opening, THINK.closing, *RESULT_TAGS, *conventions.MARKERS}
_FIELD_NAMES = {"type", "text", "id", "function", "name", "arguments", "description", "parameters"}


class Rendered(NamedTuple):
    """A chat's prompt, as given and escaped."""

    text: str
    escaped: str

    @classmethod
    def of(cls, text: str, escaped: str) -> Rendered:
        """A template that prints a list, or JSON in ASCII, writes the escapes as `\\udb80`."""
        for escape in (AFTER_OPENER, BEFORE_CLOSER):
            if (written := ascii(escape).strip("'")) not in text:
                escaped = escaped.replace(written, escape)
        return cls(text, escaped)


def unescape(text: str) -> str:
    return text.replace(AFTER_OPENER, "").replace(BEFORE_CLOSER, "")


def is_control(token: AddedToken, literals: str) -> bool:
    """Many checkpoints leave turn markers unflagged, among added tokens that are words, spaces or HTML."""
    text = token.content
    if token.special:
        return bool(text.strip())
    if not any(map(str.isalpha, text)) or (text.strip()[0].isalnum() and not text.endswith(":")):
        return False
    return text in literals or text in _MARKERS or _name(text) in ROLES or bool(_BARRED.fullmatch(text))


class ControlTokens:
    def __init__(self, tokens: Collection[str], literals: Collection[str] = ()) -> None:
        """`literals` are the template's strings, and the names of the attributes that it reads."""
        self.tokens = frozenset(tokens)
        self._whole = re.compile(f"({_alternatives(tokens)})")
        self._openers = {token[0] for token in tokens if _is_bracket(token[0])}
        self._closers = {token[-1] for token in tokens if _is_bracket(token[-1])} - self._openers
        bare = [token for token in tokens if token[0] not in self._openers]
        self._bare_starts = re.compile("|".join(map(_start_of, bare))) if bare else None
        # A template that writes '<' + key + '>' would make a control token of a name.
        self._names = {*map(_name, tokens)} - {""}
        self._compared = {*literals, *_FIELD_NAMES} - ROLES
        tags = {tag for literal in literals for tag in _TAG.findall(literal)}
        self._plain_tags = {tag for tag in tags if not any(tag in t or t in tag for t in tokens)}

    def split(self, escaped: str) -> list[str]:
        """Text, a control token, text, ... text."""
        return self._whole.split(escaped)

    def find(self, escaped: str) -> list[str]:
        return self._whole.findall(escaped)

    def escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """Every string in a JSON value, keys too. The control tokens that are `kept` stay whole."""
        if isinstance(value, str):
            return self._escape_text(value, kept)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item, kept) for key, item in value.items()}
        return [self.escape(item, kept) for item in value] if isinstance(value, list | tuple) else value

    def _escape_text(self, text: str, kept: Collection[str]) -> str:
        if len(escaped := self._escape_brackets(text)) > len(text):
            for tag in (*self._plain_tags, *kept):  # the template may look for these
                if tag in text:
                    escaped = escaped.replace(self._escape_brackets(tag), tag)
        elif _name(text) in self._names and text not in self._compared:
            end = len(text.rstrip(punctuation + whitespace + _BAR))
            return text[:end] + BEFORE_CLOSER + text[end:]
        return escaped

    def _escape_brackets(self, text: str) -> str:
        if self._bare_starts:
            text = self._bare_starts.sub(rf"\g<0>{AFTER_OPENER}", text)
        for opener in self._openers:
            text = text.replace(opener, opener + AFTER_OPENER)
        for closer in self._closers:
            text = text.replace(closer, BEFORE_CLOSER + closer)
        return text


def _is_bracket(char: str) -> bool:
    return char in "<[]>" or not (char.isascii() or char.isalnum() or char.isspace())


def _name(text: str) -> str:
    return text.strip(punctuation + whitespace + _BAR).lower()


def _alternatives(tokens: Iterable[str]) -> str:
    """Longest first. They are grouped by first character, so an escaped bracket costs one comparison."""
    ordered = sorted(tokens, key=lambda token: (token[0], -len(token)))
    groups = (
        f"{re.escape(first)}(?!{AFTER_OPENER})(?:{'|'.join(re.escape(token[1:]) for token in group)})"
        for first, group in groupby(ordered, lambda token: token[0])
    )
    return "|".join(groups) or "(?!)"


def _start_of(token: str) -> str:
    """The first character of a token with no bracket, such as "USER:", or of its prefix at a string's end."""
    rest = "".join(rf"(?:{re.escape(char)}|\s*+\Z)" for char in token[1:])
    return f"{re.escape(token[0])}(?={rest})"
