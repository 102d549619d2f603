"""What the tuner found on a card, kept between starts. All models share one file."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ... import __version__
from ..cache import SEAL_BYTES, cache_folder, copies, making, remember, sealed
from ..driver import Card
from . import cublas, nvrtc
from .compiler import SOURCE_FOLDER
from .tuning import is_wgmma, kernel_of


class Findings(msgspec.Struct):
    """A *subject* is a digest of one rank's forward pass and limits."""

    winners: dict[str, str] = {}  # by problem, also where the default won
    refused: set[str] = set()  # the `refusal` of each candidate that was wrong or failed
    finished: set[str] = set()  # subjects that have had their time, whether or not that was enough
    overlaps: dict[str, bool] = {}  # by subject: whether its launches should overlap

    def __or__(self, newer: Findings) -> Findings:
        """A candidate that either side has refused loses, even where the other found it right."""
        refused, both = self.refused | newer.refused, (*self.winners.items(), *newer.winners.items())
        kept = {problem: winner for problem, winner in both if refusal(problem, winner) not in refused}
        winners = dict(sorted(kept.items()))  # so that equal findings give one fingerprint
        return Findings(winners, refused, self.finished | newer.finished, self.overlaps | newer.overlaps)


def refusal(problem: Hashable, candidate: object) -> str:
    """What one fault bars. A wgmma kernel has had no self-check, so it is barred from every problem."""
    return kernel_of(candidate) if is_wgmma(candidate) else f"{candidate} for {problem}"


def name_of(card: Card, dtype: np.dtype[Any]) -> str:
    """Of all that a timing depends on. The sources and NVRTC stand for the cubins of any model."""
    code = __version__, _sources_digest(), nvrtc.version(), cublas.build()
    subject = code, card.name, card.arch, card.sms, card.driver_version, dtype.name
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:16]


def path_of(name: str) -> Path:
    return cache_folder("tunings") / name


def read(name: str) -> Findings:
    """A fallback is written when the cache cannot be, so it is the newer."""
    findings = Findings()
    for copy in copies(path_of(name)):
        with suppress(OSError, msgspec.DecodeError):
            stored = copy.read_bytes()
            if sealed(data := stored[:-SEAL_BYTES]) == stored:
                findings |= msgspec.json.decode(data, type=Findings)
    return findings


def add(name: str, findings: Findings) -> None:
    """Others' entries stay, even those being added at this moment."""
    with making(path := path_of(name)):
        remember(path, msgspec.json.encode(read(name) | findings))


@cache
def _sources_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCE_FOLDER.rglob("*.cu*"))))).hexdigest()
