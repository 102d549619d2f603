"""The JSON files of a checkpoint, read so that every fault names its file and key."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from ... import NybbleError
from .plain_file import read_plain

MAX_BYTES = 64 << 20  # an index of 200,000 tensors has 20 MB
MAX_NESTING = 64
MAX_COUNT = 1 << 40
MIN_NUMBER, MAX_NUMBER = 1e-30, 1e30  # apart from 0. The products of a few of them are finite.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_plain(path, MAX_BYTES))  # given bytes, it allows for a BOM and UTF-16
        _check_parts(value)
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise NybbleError(f"{path} holds a JSON {type(value).__name__}, expected an object")
    return value


def _check_parts(value: object) -> None:
    """Python's parser lets through what later code could neither print nor send."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if _SURROGATE.search("".join(part for part in level if isinstance(part, str))):
            raise ValueError("a string holds half of a surrogate pair")
        dicts = [part for part in level if isinstance(part, dict)]
        lists = [part for part in level if isinstance(part, list)]
        if not (level := list(chain(*lists, *dicts, *map(dict.values, dicts)))):
            return
    raise ValueError(f"it is nested over {MAX_NESTING} deep")


@dataclass(frozen=True, slots=True)
class JsonSettings:
    """Typed reads of a JSON object. Null counts as absent, and a key with no default is required."""

    values: dict[str, Any]
    place: str  # what a message puts before a key

    @classmethod
    def read(cls, path: Path) -> JsonSettings:
        return cls(read_json(path), f"{path}: ")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that is in use."""
        return next((key for key in keys if key in self), keys[0])

    def section(self, key: str) -> JsonSettings:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.fault(key, "an object")
        return JsonSettings(value, f"{self.place}{_short(key)}.")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not value >= 0:
            raise self.fault(key, "a number, not negative")
        if value and not MIN_NUMBER <= value <= MAX_NUMBER:
            raise self.fault(key, f"a number from {MIN_NUMBER} to {MAX_NUMBER}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if value := self.number(key, default):
            return value
        raise self.fault(key, "a number above 0")

    def count(self, key: str, default: int | None = None, *, most: float = MAX_COUNT) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or value < 1 or value % 1:
            raise self.fault(key, "a whole number above 0")
        if value > most:
            raise self.fault(key, f"at most {most}")
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.fault(key, "true or false")
        return bool(value)

    def choice(self, key: str, allowed: tuple[str, ...], default: str | None = None) -> str:
        """One of some lower-case words, however the file capitalises it."""
        word = str(self._get(key, default)).strip().lower()
        if word not in allowed:
            raise self.fault(key, " or ".join(allowed))
        return word

    def fault(self, key: str, expected: str) -> NybbleError:
        return NybbleError(f"{self.quote(key)}, expected {expected}")

    def quote(self, key: str) -> str:
        """Where a setting is and what it holds, to begin a message."""
        found = json.dumps(self.values[key], ensure_ascii=False) if key in self.values else "missing"
        return f"{self.place}{_short(key)} is {_short(found)}"

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if key in self else default


def _short(text: str) -> str:
    """Fit for a terminal."""
    text = text if len(text) <= 400 else f"{text[:400]}..."
    return text if text.isprintable() else ascii(text)
