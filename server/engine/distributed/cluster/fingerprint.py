"""Finds the engine's model on another node. Ranks that load different weights would produce garbage."""

from __future__ import annotations

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..... import NybbleError
from .....models.checkpoint.model_files import CONFIG_FILES
from .....models.checkpoint.source import resolve_model

SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}")
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True, slots=True)
class ModelFingerprint:
    """Identifies the model that the engine has."""

    folder: Path
    weights: bool  # whether they are needed
    digests: dict[str, bytes] | None  # None for a hub model, which its commit identifies

    @classmethod
    def of(cls, folder: Path, *, weights: bool) -> Self:
        folder = folder.absolute()
        return cls(folder, weights, None if SNAPSHOT.fullmatch(str(folder)) else _digests(folder, weights))

    def locate(self) -> Path:
        """A hub model is fetched at the same commit. A folder must be at the same path, with equal files."""
        if hub := SNAPSHOT.fullmatch(str(self.folder)):
            return resolve_model(
                f"{hub['owner']}/{hub['name']}@{self.folder.name}",
                weights=self.weights,
                cache=hub["cache"] if self.folder.is_dir() else None,
            )
        advice = "Copy or mount the model at that path on every node, or name it by its hub id"
        if not self.folder.is_dir():
            raise NybbleError(f"there is no folder {self.folder}. {advice}")
        found, expected = _digests(self.folder, self.weights), self.digests or {}
        if differing := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
            raise NybbleError(f"{self.folder} differs from the original, first in {differing[0]}. {advice}")
        return self.folder


def _digests(folder: Path, weights: bool) -> dict[str, bytes]:
    patterns = [*CONFIG_FILES, *(WEIGHT_FILES if weights else ())]
    try:
        paths = [path for pattern in patterns for path in folder.glob(pattern)]
        with ThreadPoolExecutor() as threads:
            return dict(zip((path.name for path in paths), threads.map(_digest, paths), strict=True))
    except OSError as error:
        raise NybbleError(f"cannot read {error.filename or folder}: {error.strerror}") from None


def _digest(path: Path) -> bytes:
    """Of the whole file: a fine-tune may change only a few small tensors."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
