"""The JSON files of a checkpoint, read so that every fault names its file and key."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import NybbleError


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        value = json.loads(data)  # given bytes, it allows for a byte-order mark and UTF-16
    except OSError as error:
        raise NybbleError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise NybbleError(f"{path} holds a JSON {type(value).__name__}, expected an object")
    return value


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise NybbleError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there")


@dataclass(frozen=True, slots=True)
class Settings:
    """Typed reads of a JSON object. Null counts as absent, and a key with no default is required."""

    values: dict[str, Any]
    place: str  # what a message puts before a key

    @classmethod
    def read(cls, path: Path) -> Settings:
        return cls(read_json(path), f"{path}: ")

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that is in use."""
        return next((key for key in keys if key in self), keys[0])

    def section(self, key: str) -> Settings:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.fault(key, "an object")
        return Settings(value, f"{self.place}{key}.")

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.fault(key, "a number, not negative")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if value := self.number(key, default):
            return value
        raise self.fault(key, "a number above 0")

    def count(self, key: str, default: int | None = None, *, most: float = math.inf) -> int:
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
        found = json.dumps(self.values[key], ensure_ascii=False) if key in self.values else "missing"
        return NybbleError(f"{self.place}{key} is {found}, expected {expected}")

    def _get(self, key: str, default: object) -> Any:
        return self.values[key] if key in self else default
