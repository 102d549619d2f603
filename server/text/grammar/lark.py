"""What an answer may be, as a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..tools.formats import MARKER, NAME, SLOT, MessageFormat, Thinking, ToolFormat, ToolUse, as_json, words
from .arguments import arguments_rule
from .rules import GRAMMAR_PREFIX, LarkRules, json_expression

# For llguidance's `LLParserLimits`. Its own would stop an answer at an object with 500 optional properties.
MATCHER_LIMITS: Mapping[str, Any] = {"max_items_in_row": 40_000, "step_max_items": 400_000}


@dataclass(frozen=True, slots=True)
class Constraint:
    """A schema, pattern or grammar from a client, as a Lark expression. It is not yet known to be valid."""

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


def json_constraint(
    schema: Mapping[str, Any], tool: str | None = None, whitespace: str | None = None
) -> Constraint:
    """`whitespace` is a pattern for what may stand between the tokens of JSON."""
    return Constraint(json_expression(schema, whitespace), tool)


def grammar_constraint(text: str) -> Constraint:
    """In Lark or GBNF."""
    return Constraint(GRAMMAR_PREFIX + as_json(text))


def regex_constraint(pattern: str) -> Constraint:
    from llguidance import regex_to_lark  # here, to keep it out of start-up

    return Constraint(f"/{regex_to_lark(pattern, 'd')}/")  # "d": \d is 0 to 9 alone


def make_grammar(
    answer: Constraint | None,
    use: ToolUse | None = None,
    thinking: Thinking = "never",
    special_markers: Mapping[str, int] | None = None,
    message: MessageFormat | None = None,
) -> Grammar | None:
    """None if the model may write anything. Reasoning, which comes first, is never constrained."""
    if not answer and not (use and (use.required or any(tool.strict for tool in use.tools))):
        return None
    rules, message = LarkRules(special_markers or {}), message or MessageFormat()
    options = [_calls(rules, use, format, format.opening) for format in use.format.enforced] if use else []
    if not (use and use.required):
        text = rules.constrained(answer.expression, answer.tool) if answer else "TEXT"
        if use and not answer and not message.opening:
            options = [_text_or_calls(rules, use)]
        else:
            closing = f"({rules.literal(message.closing)})?" if message.closing else ""
            options.insert(0, f"{rules.literal(message.opening)} {text} {closing}".strip())
    start = " | ".join(options)
    if thinking != "never":
        thought = message.thought
        reasoning = f"{rules.text_through(thought.closing)} {rules.literal(thought.gap)}"
        opened = reasoning if thinking == "begun" else f"({rules.literal(thought.opening)} {reasoning})?"
        start = f"{opened} ({start})"
    return Grammar(
        "\n".join([f"start: {start}", *rules.lines]), [Constraint(*each) for each in rules.unchecked]
    )


def _calls(rules: LarkRules, use: ToolUse, format: ToolFormat, opening: str) -> str:
    """`opening` is the format's, or what is left of it."""

    def call(lead: str = "") -> str:
        options = []
        for tool in use.tools:
            head, tail = (each.replace(NAME, tool.name) for each in (lead + format.head, format.tail))
            arguments = arguments_rule(rules, format.arguments, tool, strict=use.required or tool.strict)
            options.append(f"{rules.pattern(head)} {arguments} {rules.pattern(tail)}")
        return rules.rule(" | ".join(options))

    any_call = call()
    # A bracket alone would be taken for the start of free text.
    first = call(opening) if opening.strip() == "[" else f"{rules.pattern(opening)} {any_call}"
    several = use.several and format.between is not None
    more = f"({rules.pattern(format.between or '')} {any_call})*" if several else ""
    return f"{first} {more} {rules.pattern(format.closing)}"


def _text_or_calls(rules: LarkRules, use: ToolUse) -> str:
    """The model chooses, but once it has begun what the parser takes for a call, it must make one."""
    format = use.format
    opening = SLOT.split(format.opening)[0].strip()
    if any(map(str.isalpha, opening)):
        marker = first if MARKER.fullmatch(first := words(opening)[0]) else opening
        rest = format.opening.partition(marker)[2]
        return f"TEXT | {rules.text_through(marker)} {_calls(rules, use, format, rest)}"
    # With no marker, calls can only begin the answer.
    names = " | ".join(as_json(tool.name) for tool in use.tools)
    bracket = getattr(format.arguments, "brackets", "{")[0]
    begun = [*map(as_json, words(opening)), *([] if format.keys else [f"({names})"]), as_json(bracket)]
    head = " ".join(rf"/\s*/ {each}" for each in begun)
    return f"{rules.terminal(f'TEXT & ~({head} TEXT)')} | {_calls(rules, use, format, format.opening)}"
