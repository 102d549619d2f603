"""From the name that a user gives to an adapter's folder on this machine."""

from __future__ import annotations

import os
from pathlib import Path

from ... import NybbleError
from ..checkpoint.model_files import ADAPTER, TOKENIZER_SETTINGS
from ..checkpoint.source import download, folder_or_hub_id
from .config import AdapterConfig

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).exists()


def base_of(folder: Path) -> str:
    """The path or hub id that the adapter names as its base, with any revision. It may be empty."""
    config = AdapterConfig(folder)
    revision = config.settings.values.get("revision")
    is_on_hub = config.base and not os.path.isdir(config.base)  # noqa: PTH112 (it may be too long for a path)
    return f"{config.base}@{revision}" if revision and is_on_hub else config.base


def resolve_adapter(name: str, *, cache: str | None = None) -> Path:
    """The folder itself, or a hub adapter's folder in `cache` or the hub's own, downloading what it lacks."""
    found = folder_or_hub_id(name, ADAPTER, "an adapter's")
    small = [ADAPTER, *TOKENIZER_SETTINGS]  # which may hold the chat template that it was trained with
    folder = found if isinstance(found, Path) else download(found[0], small, found[1], cache)
    if not is_adapter(folder):
        raise NybbleError(f"{name} has no {ADAPTER}: give a folder that PEFT's save_pretrained wrote")
    AdapterConfig(folder)  # refuse an adapter before fetching its weights, not after
    if not isinstance(found, Path):
        for file in WEIGHT_FILES:
            if (download(found[0], [file], folder.name, cache) / file).exists():
                break
    return folder
