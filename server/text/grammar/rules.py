"""Builds a grammar in llguidance's dialect of Lark, a rule at a time."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..tools.formats import ID, INDEX, SLOT, as_json

JSON_PREFIX = "%json "
GRAMMAR_PREFIX = "%grammar "  # and a client's grammar, quoted. Only the worker reads it, and replaces it.
OPTIONS_KEY = "x-guidance"
# Runs of whitespace are bounded, or a model could pad forever.
_WHITESPACE = r"[ \t\n]{1,40}"
_SLOTS = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}


def json_expression(schema: Mapping[str, Any], whitespace: str | None = None) -> str:
    """Our options replace any in the schema itself, which could switch its own keywords off."""
    options = (
        {"whitespace_flexible": False}
        if whitespace == ""
        else {"whitespace_pattern": whitespace or _WHITESPACE}
    )
    return JSON_PREFIX + as_json({**schema, OPTIONS_KEY: options})


class LarkRules:
    """Each method returns an expression, and records any rules that it needs."""

    def __init__(self, special_markers: Mapping[str, int]) -> None:
        self.lines = ["TEXT: /(?s:.*)/"]
        self.unchecked: list[tuple[str, str | None]] = []  # a client's expressions, each with its tool
        self._special = special_markers
        longest_first = sorted(special_markers, key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}

    def literal(self, text: str) -> str:
        """Special tokens have no text to a grammar, so they are named by id.

        The rest is not cut up. The lexer never backtracks, so a short piece would lose to a longer one.
        """
        parts = filter(None, self._specials.split(text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else as_json(p) for p in parts)

    def pattern(self, pattern: str) -> str:
        """The model fills the slots of a call's id and index."""
        return " ".join(_SLOTS.get(part) or self.literal(part) for part in SLOT.split(pattern) if part)

    def constrained(self, expression: str, tool: str | None) -> str:
        if ("rule", expression) not in self._names:
            self.unchecked.append((expression, tool))
        return self.rule(expression)

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first occurrence of the marker."""
        plain, *rest = self._specials.split(marker, 1)
        if not rest:
            return self.rule(f"TEXT {as_json(marker)}", lazy=True)
        text = self.terminal(f"TEXT {as_json(plain)}") if plain else "TEXT"
        return f"{text} {self.literal(marker[len(plain) :])}"

    def value_through(self, marker: str, least: int, most: int | None) -> str:
        """Text of a bounded length that lacks the marker, even unpadded, and then the marker."""
        plain, *rest = self._specials.split(marker, 1)
        text = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        text = f"({text} & ~(TEXT {as_json(marker.strip() or marker)} TEXT))"
        return f"{self.terminal(f'{text} {as_json(plain)}' if plain else text)} {self.literal(''.join(rest))}"

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body, "")

    def rule(self, body: str, *, lazy: bool = False) -> str:
        return self._define("lazy" if lazy else "rule", body, "[lazy]" if lazy else "")

    def _define(self, kind: str, body: str, options: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self.lines)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[kind, body]
