"""Finds the engine's model on another node. Ranks that load different weights would produce garbage."""

from __future__ import annotations

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..... import NybbleError
from .....models.adapters.source import WEIGHT_FILES as ADAPTER_FILES
from .....models.adapters.source import resolve_adapter
from .....models.checkpoint.model_files import CONFIG_FILES
from .....models.checkpoint.source import resolve_model

SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/[0-9a-f]{40}")
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True, slots=True)
class ModelFingerprint:
    """Identifies the model that the engine has, or one of its LoRA adapters."""

    folder: Path
    weights: bool  # whether they are needed
    digests: dict[str, bytes] | None  # None for a hub model, which its commit identifies
    adapter: bool = False

    @classmethod
    def of(cls, folder: Path, *, weights: bool, adapter: bool = False) -> Self:
        folder = folder.absolute()
        digests = None if SNAPSHOT.fullmatch(str(folder)) else _digests(folder, weights, adapter)
        return cls(folder, weights, digests, adapter)

    def locate(self) -> Path:
        """A hub model is fetched at the same commit. A folder must be at the same path, with equal files."""
        if hub := SNAPSHOT.fullmatch(str(self.folder)):
            name = f"{hub['owner']}/{hub['name']}@{self.folder.name}"
            cache = hub["cache"] if self.folder.is_dir() else None
            if self.adapter:
                return resolve_adapter(name, cache=cache)
            return resolve_model(name, weights=self.weights, cache=cache, base=True)
        advice = "Copy or mount the model at that path on every node, or name it by its hub id"
        if not self.folder.is_dir():
            raise NybbleError(f"there is no folder {self.folder}. {advice}")
        found, expected = _digests(self.folder, self.weights, self.adapter), self.digests or {}
        if differing := sorted(name for name in found | expected if found.get(name) != expected.get(name)):
            raise NybbleError(f"{self.folder} differs from the original, first in {differing[0]}. {advice}")
        return self.folder


def _digests(folder: Path, weights: bool, adapter: bool) -> dict[str, bytes]:
    patterns = [*CONFIG_FILES, *(WEIGHT_FILES if weights else ()), *(ADAPTER_FILES if adapter else ())]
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
