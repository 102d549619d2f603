"""What an answer may be, as a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..tools.formats import MARKER, Tool, ToolUse, as_json, words
from ..tools.parser import END_THINK, THINK, Thinking

JSON_PREFIX = "%json "
# For llguidance's `LLParserLimits`. Its own would stop an answer at an object with 500 optional properties.
MATCHER_LIMITS: Mapping[str, Any] = {"max_items_in_row": 40_000, "step_max_items": 400_000}
# Runs of whitespace are bounded, or a model could pad forever. These replace any options in the schema
# itself, which could switch its own keywords off.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \t\n]{1,40}"}}
_ANY_OBJECT = {"type": "object"}
_ANNOTATIONS = ("title", "description", "$schema", "$defs", "definitions")
# A schema with any other keyword may allow properties that are not in its `properties`.
_PLAIN_KEYWORDS = {"type", "properties", "required", *_ANNOTATIONS}


@dataclass(frozen=True, slots=True)
class Constraint:
    """A schema or pattern from a client, as a Lark expression. It is not yet known to be valid."""

    expression: str
    tool: str | None = None  # whose parameters it is


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    constraints: list[Constraint]  # valid if they all are

    def with_expressions(self, expressions: Mapping[int, str]) -> Grammar:
        """With other expressions for the constraints at these indices. Each is the whole body of a rule."""
        swapped = {self.constraints[index].expression: new for index, new in expressions.items()}
        rules = (line.partition(": ") for line in self.text.split("\n"))
        text = "\n".join(name + colon + swapped.get(body, body) for name, colon, body in rules)
        return Grammar(
            text,
            [Constraint(swapped.get(old.expression, old.expression), old.tool) for old in self.constraints],
        )


def json_constraint(schema: Mapping[str, Any], tool: str | None = None) -> Constraint:
    return Constraint(JSON_PREFIX + as_json({**schema, **_JSON_OPTIONS}), tool)


def regex_constraint(pattern: str) -> Constraint:
    from llguidance import regex_to_lark  # here, to keep it out of start-up

    return Constraint(f"/{regex_to_lark(pattern, 'd')}/")  # "d": \d is 0 to 9 alone


def make_grammar(
    answer: Constraint | None,
    use: ToolUse | None = None,
    thinking: Thinking = "never",
    special_markers: Mapping[str, int] | None = None,
) -> Grammar | None:
    """None if the model may write anything. Reasoning, which comes first, is never constrained."""
    if not answer and not (use and (use.required or any(tool.strict for tool in use.tools))):
        return None
    rules = _Rules(special_markers or {})
    if use and use.required:
        body = rules.calls(use, use.format.opening)
    elif use and not answer:
        body = rules.text_or_calls(use)
    else:
        assert answer
        body = rules.constrained(answer) + (f" | {rules.calls(use, use.format.opening)}" if use else "")
    if thinking == "never":
        return rules.finish(body)
    reasoning = rules.text_through(END_THINK) + r' "\n\n"'
    opened = reasoning if thinking == "begun" else f"({rules.literal(THINK)} {reasoning})?"
    return rules.finish(f"{opened} ({body})")


def _arguments_schema(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """JSON Schema allows properties that it does not list, but most functions fail when given one."""
    listed = parameters.get("properties", None if parameters else {})
    required = parameters.get("required", [])
    plain = parameters.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    closed = plain and all(isinstance(name, str) and name in listed for name in required)
    return {**parameters, **_ANY_OBJECT} | ({"additionalProperties": False} if closed else {})


class _Rules:
    """Each method returns an expression, and records any rules that it needs."""

    def __init__(self, special_markers: Mapping[str, int]) -> None:
        self._special = special_markers
        self._lines = ["TEXT: /(?s:.*)/"]
        self._constraints: list[Constraint] = []

    def finish(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._lines]), self._constraints)

    def literal(self, text: str) -> str:
        """Special tokens have no text to a grammar, so they are named by id."""
        parts = filter(None, re.split(f"({MARKER.pattern})", text))
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else as_json(p) for p in parts)

    def constrained(self, constraint: Constraint) -> str:
        self._constraints.append(constraint)
        return self._rule(constraint.expression)

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first occurrence of the marker."""
        return self._rule(f"TEXT {self.literal(marker)}", lazy=marker not in self._special)

    def calls(self, use: ToolUse, opening: str) -> str:
        format = use.format
        call = self._rule(" | ".join(self._call(tool, use) for tool in use.tools))
        more = f"({self.literal(format.between)} {call})*" if use.several else ""
        return f"{self.literal(opening)} {call} {more} {self.literal(format.closing)}"

    def text_or_calls(self, use: ToolUse) -> str:
        """The model chooses, but once it has begun what the parser takes for a call, it must make one."""
        if opening := use.format.opening:
            marker = words(opening)[0]
            return f"TEXT | {self.text_through(marker)} {self.calls(use, opening.removeprefix(marker))}"
        names = "" if use.format.arguments_key else " | ".join(as_json(tool.name) for tool in use.tools)
        head = rf"/\s*/ ({names}) /\s*/" if names else r"/\s*/"
        self._lines.append(f'NO_CALL: TEXT & ~({head} "{{" TEXT)')
        return f"NO_CALL | {self.calls(use, '')}"

    def _call(self, tool: Tool, use: ToolUse) -> str:
        schema = _arguments_schema(tool.parameters or {}) if use.required or tool.strict else _ANY_OBJECT
        before, after = map(self.literal, use.format.frame(tool.name))
        return f"{before} {self.constrained(json_constraint(schema, tool.name))} {after}"

    def _rule(self, body: str, *, lazy: bool = False) -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name
