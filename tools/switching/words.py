"""Reads the words after a command: flags with - or _, booleans bare or as True and False, and --a.b keys."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

import click

from ... import NybbleError
from .config_file import config_words
from .rules import CommandLine, FlagRule, Takes

HELP = ("-h", "--help")
TRUTHS = {"true": "true", "1": "true", "false": "false", "0": "false"}
MODEL_FLAGS = ("--model", "--model-path")


class Flag(NamedTuple):
    name: str  # with - for _, and without a --no- that has no rule of its own
    value: str


def read_words(
    words: Iterable[str], line: CommandLine, rules: Mapping[str, FlagRule], own: Iterable[click.Parameter]
) -> None:
    """A flag with no rule must be one of the command's `own`. Every fault is named, in one error."""
    reader = _Reader(line, rules, own)
    typed, stored = reader.read(words), []
    if path := dict(typed).get("--config"):  # the command line overrides it
        overridden = {*dict(typed), *(MODEL_FLAGS if line.arguments else ())}
        stored = [flag for flag in reader.read(config_words(path)) if flag.name not in overridden]
    line.given = dict(stored + typed)
    for flag in sorted(stored + typed, key=lambda flag: flag.name not in MODEL_FLAGS):
        reader.apply(flag)
    if reader.faults:
        raise click.UsageError("\n".join(reader.faults))


class _Reader:
    def __init__(
        self, line: CommandLine, rules: Mapping[str, FlagRule], own: Iterable[click.Parameter]
    ) -> None:
        options = [each for each in own if isinstance(each, click.Option)]
        self._own = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
        self._line, self._rules = line, rules
        self._names_model = False  # by a flag, which may come last
        self.faults: list[str] = []

    def read(self, words: Iterable[str]) -> list[Flag]:
        unread, flags = deque(words), list[Flag]()
        names = (word.partition("=")[0].replace("_", "-") for word in unread)
        self._names_model |= any(name in (*MODEL_FLAGS, "--config") for name in names)
        while unread:
            word = unread.popleft()
            if word == "--":
                self._line.arguments += unread
                break
            if word in HELP:
                self._line.options.append(word)
            elif not _is_flag(word):
                self._line.arguments.append(word)
            else:
                try:
                    flags.append(self._read_flag(word, unread, flags))
                except NybbleError as error:
                    self.faults.append(str(error))
        return flags

    def apply(self, flag: Flag) -> None:
        name, value = flag
        if not (rule := self._rules.get(name)):
            self._line.options += _own(name, self._own[name], value)
            return
        try:
            if notice := rule.apply(value, self._line):
                self._line.notices.append(f"{name} is not needed: {notice}")
        except NybbleError as error:
            shown = name if (rule.takes, value) == ("switch", "true") else f"{name} {value!r:.200}"
            self.faults.append(f"{shown} cannot be honoured: {error}.")

    def _read_flag(self, word: str, unread: deque[str], earlier: list[Flag]) -> Flag:
        spelled, joined, given = word.partition("=")
        name, *keys = spelled.split(".")
        name, value = name.replace("_", "-"), given if joined else None
        takes = self._takes(name)
        if not takes and self._takes(positive := name.replace("--no-", "--", 1)) == "switch":
            return Flag(positive, str(_value(spelled, value, "switch", unread) == "false").lower())
        if not takes:
            while unread and self._has_model and not (_is_flag(unread[0]) or unread[0] == "--"):
                unread.popleft()  # its values
            working = [*self._own, *(name for name, rule in self._rules.items() if rule.works)]
            raise NybbleError(
                f"There is no flag {spelled}.{did_you_mean(name, working) or ' --help lists them.'}"
            )
        value = _value(spelled, value, takes, unread)
        if not keys:
            return Flag(name, value)
        before = dict(earlier).get(name, "{}")  # --a.b 1 --a.c 2 is --a '{"b": 1, "c": 2}'
        earlier[:] = [flag for flag in earlier if flag.name != name]
        return Flag(name, json.dumps(_with_key(_parsed(before), keys, _parsed(value))))

    @property
    def _has_model(self) -> bool:
        return self._names_model or bool(self._line.arguments)

    def _takes(self, name: str) -> Takes | None:
        if rule := self._rules.get(name):
            # Until MODEL has been seen, it could be mistaken for one more value.
            return "one" if rule.takes == "many" and not self._has_model else rule.takes
        return ("switch" if option.is_flag else "one") if (option := self._own.get(name)) else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A name that begins with the word comes first, since LMDeploy takes abbreviations."""
    bare = {name.lstrip("-"): name for name in known}
    word = word.lstrip("-").lower()
    near = [name for name in bare if word and name.startswith(word)]
    near = near or get_close_matches(word, bare, n=1, cutoff=0.8)
    return f" Did you mean {' or '.join(bare[name] for name in near[:3])}?" if near else ""


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*(=|\Z)", word))


def _value(flag: str, joined: str | None, takes: Takes, unread: deque[str]) -> str:
    if takes == "switch":
        if joined is None:
            return TRUTHS[unread.popleft().lower()] if unread and unread[0].lower() in TRUTHS else "true"
        if joined.lower() not in TRUTHS:
            raise NybbleError(f"{flag} is True or False, not {joined!r}.")
        return TRUTHS[joined.lower()]
    if joined is not None:
        return joined
    if not unread or (unread[0].startswith("--") and _is_flag(unread[0])):
        raise NybbleError(f"{flag} needs a value.")
    values = [unread.popleft()]
    while takes == "many" and unread and unread[0] != "--" and not _is_flag(unread[0]):
        values.append(unread.popleft())
    return ",".join(values)


def _parsed(value: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _with_key(outer: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    known = outer if isinstance(outer, dict) else {}
    return known | {keys[0]: _with_key(known.get(keys[0]), keys[1:], value)}


def _own(name: str, option: click.Option, value: str) -> list[str]:
    if not option.is_flag:
        return [f"{name}={value}"] if name.startswith("--") else [name, value]
    opposite = option.secondary_opts if name in option.opts else option.opts
    return [name] if value == "true" else opposite[:1]
