"""The plans that `nybble bench tune` found fastest on a card, kept between starts.

An entry only names one of a problem's candidates, so no stale or damaged file can cause a bad launch.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ... import __version__
from ..cache import cache_folder, copies, making, write_atomically
from ..driver import Card


def path_of(card: Card, dtype: np.dtype[Any]) -> Path:
    subject = repr((__version__, card.name, card.arch, card.sms, dtype.name))
    return cache_folder("tunings") / f"{hashlib.sha256(subject.encode()).hexdigest()[:16]}.json"


def read(card: Card, dtype: np.dtype[Any]) -> dict[str, str]:
    winners: dict[str, str] = {}
    for copy in reversed([*copies(path_of(card, dtype))]):  # the cache overrides its fallbacks
        with suppress(OSError, ValueError, RecursionError):
            stored = json.loads(copy.read_bytes())
            entries = stored.items() if isinstance(stored, dict) else ()
            winners |= {key: name for key, name in entries if isinstance(name, str)}
    return winners


def add(card: Card, dtype: np.dtype[Any], winners: Mapping[str, str]) -> None:
    """Other models' entries stay, even those that are being added at this moment."""
    path = path_of(card, dtype)
    with making(path):
        merged = {**read(card, dtype), **winners}
        write_atomically(path, json.dumps(merged, indent=1, sort_keys=True).encode())
