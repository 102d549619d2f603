"""From the name that a user gives to an adapter's folder on this machine."""

from __future__ import annotations

from pathlib import Path

from ... import NybbleError
from ..checkpoint.model_files import ADAPTER
from ..checkpoint.source import download, folder_or_hub_id
from .config import AdapterConfig

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).exists()


def base_of(folder: Path) -> str:
    """The path or hub id that the adapter names as its base. It may be empty."""
    return AdapterConfig(folder).base


def resolve_adapter(name: str, *, cache: str | None = None) -> Path:
    """The folder itself, or a hub adapter's folder in `cache` or the hub's own, downloading what it lacks."""
    found = folder_or_hub_id(name, ADAPTER, "an adapter's")
    folder = found if isinstance(found, Path) else download(found[0], [ADAPTER], found[1], cache)
    if not is_adapter(folder):
        raise NybbleError(f"{name} has no {ADAPTER}: give a folder that PEFT's save_pretrained wrote")
    AdapterConfig(folder)  # refuse an adapter before fetching its weights, not after
    if not isinstance(found, Path):
        for file in WEIGHT_FILES:
            if (download(found[0], [file], folder.name, cache) / file).exists():
                break
    return folder
