"""Which matrices have which scheme. Tools say so by name, by glob or by regular expression."""

from __future__ import annotations

import re
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from .... import NybbleError
from ..json_file import JsonSettings
from ..scheme import Scheme

Place = Literal["layer", "head", "embedding"]

MAX_PATTERN_CHARACTERS = 20_000
MAX_MATCH_SECONDS = 5.0  # of processor time, for one rule and one module


@dataclass(frozen=True, slots=True)
class SchemeRule:
    scheme: Scheme | None  # None leaves a matrix unquantized
    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()  # each matches the start of a name


@dataclass(frozen=True)
class SchemeRules:
    """The first rule that matches a module gives its scheme. Failing that, its place does."""

    layer: Scheme | None
    listed: tuple[SchemeRule, ...] = ()
    head: Scheme | None = None
    embedding: Scheme | None = None
    whole_names: bool = False  # or else `mlp.experts` also names `model.layers.0.mlp.experts.3.up_proj`

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        """Each that is named, the layers' usual one first."""
        listed = (rule.scheme for rule in sorted(self.listed, key=lambda rule: -len(rule.names)))
        return tuple(dict.fromkeys(filter(None, (self.layer, *listed, self.head, self.embedding))))

    def scheme_of(self, module: str, place: Place = "layer") -> Scheme | None:
        spellings = _spellings(module)
        names = spellings if self.whole_names else {run for each in spellings for run in _runs(each)}
        for rule in self.listed:
            if not rule.names.isdisjoint(names) or (rule.patterns and _any_match(rule.patterns, spellings)):
                return rule.scheme
        return {"layer": self.layer, "head": self.head, "embedding": self.embedding}[place]


def by_name(schemes: Iterable[tuple[str, Scheme | None]]) -> list[SchemeRule]:
    """One rule for each scheme, since a mixture of experts may list tens of thousands of modules."""
    names: dict[Scheme | None, set[str]] = {}
    for name, scheme in schemes:
        names.setdefault(scheme, set()).add(name)
    return [SchemeRule(scheme, frozenset(own)) for scheme, own in names.items()]


def unquantized(settings: JsonSettings, *keys: str) -> SchemeRule:
    """The modules that a list of names and globs leaves out, and those within them."""
    listed = [name.strip(".") for key in keys for name in read_names(settings, key)]
    globs = (
        ".*".join(map(re.escape, name.replace(".*", "*").split("*", 4))) for name in listed if "*" in name
    )
    return SchemeRule(None, frozenset(listed), tuple(re.compile(rf"(.*\.)?{glob}(\.|$)") for glob in globs))


def read_names(settings: JsonSettings, key: str) -> list[str]:
    names = settings.values.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.fault(key, "a list of names")
    return names


def read_pattern(settings: JsonSettings, key: str, text: str) -> re.Pattern[str]:
    """A repeat within a repeat is refused, since it can take exponential time to match."""
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise settings.fault(key, f"regular expressions of at most {MAX_PATTERN_CHARACTERS} characters")
    if re.search(r"[*+}]\??\)+[*+{]", text):
        raise settings.fault(key, f"no repeat within a repeat, as there is in {text[:100]!a}")
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise settings.fault(key, f"regular expressions, and {text[:100]!a} is none: {error!a}") from None


def _any_match(patterns: tuple[re.Pattern[str], ...], names: set[str]) -> bool:
    with timed_matching(f"the quantization config's pattern {patterns[0].pattern[:100]!a}", min(names)):
        return any(pattern.match(name) for pattern in patterns for name in names)


@contextmanager
def timed_matching(pattern: str, text: str) -> Iterator[None]:
    """`re` backtracks, so a config could make it take for ever. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def check_time(*_: object) -> None:
        if time.thread_time() > deadline:  # the timer counts the other threads' time too
            raise NybbleError(
                f"{pattern} takes over {MAX_MATCH_SECONDS:g} s to match {text}: simplify it, or list the "
                "modules by name"
            )

    deadline, handler = time.thread_time() + MAX_MATCH_SECONDS, signal.signal(signal.SIGVTALRM, check_time)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_MATCH_SECONDS, MAX_MATCH_SECONDS / 10)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def _spellings(module: str) -> set[str]:
    """transformers renames a vision model's modules as it loads them, and a config may have either name."""
    if (bare := module.replace("language_model.", "")) == module:
        return {module}
    return {module, bare, f"language_model.{bare}", bare.replace("model.", "model.language_model.", 1)}


def _runs(module: str) -> Iterable[str]:
    words = module.split(".")
    return (".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop))
