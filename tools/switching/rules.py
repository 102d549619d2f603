"""What a flag of LMDeploy's or vLLM's can become: one of ours, a notice, or an error."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ... import NybbleError

Takes = Literal["switch", "one", "many"]  # a switch's value is "true" or "false"; many are joined by commas


@dataclass(slots=True)
class CommandLine:
    """A command line in our own terms, as it is built up."""

    command: str
    arguments: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    log_level: int | None = None
    given: dict[str, str] = field(default_factory=dict)  # every flag, by its name with -

    @property
    def argv(self) -> list[str]:
        return [self.command, *self.options, "--", *self.arguments]


@dataclass(frozen=True, slots=True)
class FlagRule:
    """`apply` returns the text of a notice, if any, and raises `NybbleError` for what cannot be honoured."""

    apply: Callable[[str, CommandLine], str | None]
    takes: Takes = "one"
    works: bool = True  # if not, it is never suggested


def json_object(value: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(value), dict):
            return parsed
    except (ValueError, RecursionError):
        pass
    raise NybbleError("expected a JSON object")


def renamed(ours: str, takes: Takes = "one") -> FlagRule:
    return FlagRule(lambda value, line: line.options.append(f"{ours}={value}"), takes)


def needless(reason: str, takes: Takes = "one") -> FlagRule:
    return FlagRule(lambda value, line: reason, takes)


def only(*harmless: str, otherwise: str, notice: str | None = None, takes: Takes = "one") -> FlagRule:
    """These values ask for what nybble does anyway. Any other is refused."""

    def apply(value: str, line: CommandLine) -> str | None:
        if value.lower() not in harmless:
            raise NybbleError(otherwise)
        return notice

    return FlagRule(apply, takes, works=notice is not None)


def off(reason: str) -> FlagRule:
    return only("false", otherwise=reason, takes="switch")


def refused(reason: str, takes: Takes = "one") -> FlagRule:
    return only(otherwise=reason, takes=takes)
