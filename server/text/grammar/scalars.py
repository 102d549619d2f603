"""Intersections and differences of sets of strings or numbers. llguidance decides what is a member."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cache
from itertools import pairwise
from typing import Any

from llguidance import LLMatcher

from .formula import Scalar, Unenforceable

# Each bound's negation, and what to add to its value.
NEGATIONS = {
    "minimum": ("exclusiveMaximum", 0),
    "maximum": ("exclusiveMinimum", 0),
    "exclusiveMinimum": ("maximum", 0),
    "exclusiveMaximum": ("minimum", 0),
    "minLength": ("maxLength", -1),
    "maxLength": ("minLength", 1),
}


class LlguidanceError(Unenforceable):
    def __init__(self, error: str) -> None:
        """Drops the quoted grammar and the positions in it, which the client never saw."""
        if error.startswith("NoExtensionBias"):
            error = "no text can match it"
        elif regex_error := re.search(r"^error: (.*)", error, re.MULTILINE):
            error = f"bad regular expression: {regex_error[1]}"
        else:
            noise = r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\. Enable '.*"
            error = re.sub(noise, "", error.partition("\n")[0])
        super().__init__(error)


def no_complement(keyword: str) -> Unenforceable:
    return Unenforceable(
        f"a `oneOf`, `not` or `if` in it needs the values that break `{keyword}`, which a grammar cannot "
        "list; use `anyOf`, or tell the branches apart by a required property with a `const`"
    )


def scalar_schema(atom: Scalar) -> dict[str, Any]:
    if atom.values is not None:
        return {"enum": list(atom.values)}
    keywords = dict(atom.keywords)
    if len(keywords) == len(atom.keywords):
        return {"type": atom.type} | keywords
    return {"allOf": [{"type": atom.type} | dict([keyword]) for keyword in atom.keywords]}


class Scalars:
    def __init__(self, compile: Callable[[str], LLMatcher]) -> None:
        """`compile` makes a matcher of bytes from a Lark expression."""
        self._matcher = cache(lambda atom: compile("%json " + json.dumps(scalar_schema(atom))))

    def matches(self, pattern: str, text: str) -> bool:
        return self._allows(Scalar("string", None, (("pattern", pattern),)), text)

    def intersect(self, a: Scalar, b: Scalar) -> Scalar | None:
        if a.values is None and b.values is None:
            atom = Scalar(a.type, None, tuple(dict.fromkeys(a.keywords + b.keywords)))
            return None if len(atom.keywords) > 1 and self._is_empty(atom) else atom
        listed, other = (b, a) if a.values is None else (a, b)
        values = self._members(listed.values or (), other)
        return Scalar(a.type, values) if values else None

    def subtract(self, a: Scalar, b: Scalar) -> Iterator[Scalar]:
        if a.values is not None:
            removed = set(self._members(a.values, b))
            if values := tuple(value for value in a.values if value not in removed):
                yield Scalar(a.type, values)
            return
        if b.values is None:
            outside = [_negated(*keyword) for keyword in b.keywords if keyword not in a.keywords]
        elif a.type == "string":
            outside = [(("pattern", _none_of(b.values)),)]
        else:
            outside = [_between(*pair) for pair in pairwise([-math.inf, *sorted(b.values), math.inf])]
        yield from filter(None, (self.intersect(a, Scalar(a.type, None, keywords)) for keywords in outside))

    def pattern(self, atom: Scalar) -> str:
        """A regular expression for just these strings."""
        keywords = dict(atom.keywords)
        if len(keywords) == len(atom.keywords):
            if keywords.keys() == {"pattern"}:
                return str(keywords["pattern"])
            if keywords.keys() <= {"minLength", "maxLength"}:
                return rf"^[\s\S]{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
        raise Unenforceable(
            "`propertyNames` may have an `enum`, a `pattern` or lengths, but only one of them"
        )

    def _members(self, values: Iterable[Any], atom: Scalar) -> tuple[Any, ...]:
        if atom.values is not None:
            return tuple(filter(set(atom.values).__contains__, values))
        return tuple(value for value in values if not atom.keywords or self._allows(atom, value))

    def _allows(self, atom: Scalar, value: str | float) -> bool:
        if self._is_empty(atom):
            return False
        plain = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else _digits(value)
        matcher = self._matcher(atom).deep_copy()
        return matcher.consume_tokens(list(plain.encode())) and matcher.is_accepting()

    def _is_empty(self, atom: Scalar) -> bool:
        error = self._matcher(atom).get_error()
        if error and "Unsatisfiable" not in error:
            raise LlguidanceError(error)
        return bool(error)


def _digits(number: float) -> str:
    """With no exponent and no trailing zero, which is how llguidance writes a number that has bounds."""
    return str(int(number)) if number == int(number) else format(Decimal(str(number)), "f")


def _negated(name: str, value: Any) -> tuple[tuple[str, Any], ...]:
    if name not in NEGATIONS:
        raise no_complement("type: integer" if name == "type" else name)
    negation, step = NEGATIONS[name]
    return ((negation, value + step),)


def _between(low: float, high: float) -> tuple[tuple[str, Any], ...]:
    bounds = ("exclusiveMinimum", low), ("exclusiveMaximum", high)
    return tuple(bound for bound in bounds if abs(bound[1]) != math.inf)


def _none_of(words: tuple[str, ...]) -> str:
    """A pattern for every other string: a proper prefix of a word, or one that leaves the words' trie."""

    def escaped(text: Iterable[str]) -> str:
        return "".join(rf"\U{ord(character):08x}" for character in text)

    trie: dict[str, dict[str, None]] = {word: {} for word in words}
    for word in words:
        for length, character in enumerate(word):
            trie.setdefault(word[:length], {})[character] = None
    choices = []
    for start, characters in trie.items():
        other = rf"[^{escaped(characters)}][\s\S]*" if characters else r"[\s\S]+"
        choices.append(f"{escaped(start)}(?:{other}){'' if start in words else '?'}")
    return f"^(?:{'|'.join(choices)})$"
