"""Reads the words after a command: flags with - or _, and booleans bare or as True and False."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

import click

from ... import NybbleError
from .flags import FROM_VLLM
from .rules import CommandLine, FlagRule, Takes

HELP = ("-h", "--help")
TRUTHS = {"true": "true", "1": "true", "false": "false", "0": "false"}


def read_words(
    words: Iterable[str], line: CommandLine, rules: Mapping[str, FlagRule], command: click.Command
) -> None:
    """A flag with no rule must be one of the command's own."""
    options = [each for each in command.params if isinstance(each, click.Option)]
    own = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
    unread, ruled = deque(words), []
    while unread:
        word = unread.popleft()
        if word == "--":
            line.arguments += unread
            break
        if not _is_flag(word):
            line.arguments.append(word)
            continue
        spelled, joined, value = word.partition("=")
        name = spelled.replace("_", "-").partition(".")[0]  # --hf-overrides.a.b is one flag
        if name in HELP:
            line.options.append(name)
        elif name in rules:
            # Until MODEL has been seen, it could be mistaken for one more value.
            takes = "one" if rules[name].takes == "many" and not line.arguments else rules[name].takes
            ruled.append((name, _value(spelled, value if joined else None, takes, unread)))
        elif name in own:
            takes = "switch" if own[name].is_flag else "one"
            line.options += _own(name, own[name], _value(spelled, value if joined else None, takes, unread))
        else:
            raise click.UsageError(_unknown(spelled, name, [*own, *rules]))
    line.given = dict(ruled)
    for name, value in sorted(ruled, key=lambda pair: pair[0] not in ("--model", "--model-path")):
        _apply(name, value, rules[name], line)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A name that begins with the word comes first, since LMDeploy takes abbreviations."""
    bare = {name.lstrip("-"): name for name in known}
    word = word.lstrip("-").lower()
    near = [name for name in bare if word and name.startswith(word)] or get_close_matches(word, bare, n=1)
    return f" Did you mean {' or '.join(bare[name] for name in near[:3])}?" if near else ""


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z][\w.-]*(=|\Z)", word))


def _value(flag: str, joined: str | None, takes: Takes, unread: deque[str]) -> str:
    if takes == "switch":
        if joined is None:
            return TRUTHS[unread.popleft().lower()] if unread and unread[0].lower() in TRUTHS else "true"
        if joined.lower() not in TRUTHS:
            raise click.UsageError(f"{flag} is True or False, not {joined!r}.")
        return TRUTHS[joined.lower()]
    if joined is not None:
        return joined
    if not unread or (unread[0].startswith("--") and _is_flag(unread[0])):
        raise click.UsageError(f"{flag} needs a value.")
    values = [unread.popleft()]
    while takes == "many" and unread and unread[0] != "--" and not _is_flag(unread[0]):
        values.append(unread.popleft())
    return ",".join(values)


def _own(name: str, option: click.Option, value: str) -> list[str]:
    if not option.is_flag:
        return [f"{name}={value}"] if name.startswith("--") else [name, value]
    opposite = option.secondary_opts if name in option.opts else option.opts
    return [name] if value == "true" else opposite[:1]


def _apply(name: str, value: str, rule: FlagRule, line: CommandLine) -> None:
    try:
        notice = rule.apply(value, line)
    except NybbleError as error:
        shown = name if (rule.takes, value) == ("switch", "true") else f"{name} {value!r}"
        raise click.UsageError(f"{shown} cannot be honoured: {error}.") from None
    if notice:
        line.notices.append(f"{name} is not needed: {notice}")


def _unknown(spelled: str, name: str, known: list[str]) -> str:
    if FROM_VLLM.get(name) in known:
        return f"There is no flag {spelled}. What vLLM sets with it is set here with {FROM_VLLM[name]}."
    return f"There is no flag {spelled}.{did_you_mean(name, known) or ' --help lists them.'}"
