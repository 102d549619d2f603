"""From the name that a user gives to a folder on this machine."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ... import NybbleError
from ..config import read_config
from .model_files import CONFIG_FILES, NAMED_TEMPLATES, OTHER_VOCABULARIES, TOKENIZER_SETTINGS, VOCABULARIES
from .sentence_transformers import EMBEDDING_FILES
from .tensor_files import DRAFT_FILES, LAYOUTS, STRAYS, chosen_weights, read_index

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)
SETTINGS_FILES = (*CONFIG_FILES, *EMBEDDING_FILES)
SMALL_FILES = (*SETTINGS_FILES, *VOCABULARIES, *TOKENIZER_SETTINGS, NAMED_TEMPLATES, "tokenizer.[0-9]*.json")


def resolve_model(
    name: str,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    cache: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    base: bool = False,
) -> Path:
    """The folder itself, or a hub model's folder in `cache` or the hub's own, downloading what it lacks.

    `overrides` and `base` are as for `read_config`.
    """
    if isinstance(found := folder_or_hub_id(name, "config.json", "a model's"), Path):
        return found
    name, revision = found
    folder = download(name, SMALL_FILES if weights or tokenizer else SETTINGS_FILES, revision, cache)
    read_config(folder, overrides, base=base)  # refuse a model before fetching its weights, not after
    if (weights or tokenizer) and not any((folder / file).exists() for file in VOCABULARIES):
        download(name, OTHER_VOCABULARIES, folder.name, cache)
    if weights and not download_weights(name, folder, cache):
        raise NybbleError(
            f"{name} has no safetensors or pytorch_model*.bin files: GGUF and others are not read"
        )
    return folder


def folder_or_hub_id(name: str, config: str, whose: str) -> Path | tuple[str, str | None]:
    """A hub id comes with its revision. The path of a folder's `config` stands for the folder."""
    try:
        path = Path(name).expanduser()
        if name and path.is_dir():
            return path
    except (OSError, RuntimeError) as error:  # not ours to search, or the home of an unknown user
        raise NybbleError(f"there is no folder {name!r} within reach: {error}") from None
    if path.is_file():
        if path.name == config:
            return path.parent
        raise NybbleError(f"{name} is a file, expected {whose} folder or a hub id")
    if not (hub_id := HUB_ID.fullmatch(name)):
        raise NybbleError(f"there is no folder {name!r}, and a hub id has the form owner/name[@revision]")

    name, revision = hub_id.groups()
    path = Path(name)
    if path.parent.is_dir():  # a typo in models/llama must not fetch what a stranger keeps under that name
        raise NybbleError(
            f"there is no folder {path.name!r} in {path.parent.resolve()}; "
            f"if {name} is a hub id, run from a place that has no folder {path.parent.name!r}"
        )
    return name, revision


def download_weights(name: str, folder: Path, cache: str | None) -> bool:
    """Whether there are any. Repositories often hold them several times, in other formats and subfolders."""
    commit = folder.name
    if chosen := chosen_weights(folder):
        download(name, [chosen], commit, cache)
        if chosen.endswith(".json"):
            download(name, sorted(set(read_index(folder / chosen).values())), commit, cache)
        return True
    for single, index, pattern in LAYOUTS:
        download(name, [single, index, *DRAFT_FILES], commit, cache)
        if (folder / single).exists():
            return True
        if (folder / index).exists():
            download(name, sorted(set(read_index(folder / index).values())), commit, cache)
            return True
        download(name, [pattern], commit, cache, skip=["*/*", *(f"{stray}*" for stray in STRAYS)])
        if any(folder.glob(pattern)):
            return True
    return False


def lists_weights(name: str, commit: str) -> bool | None:
    """Whether a repository has a model's own, with none downloaded. None if the hub does not say."""
    from huggingface_hub import HfApi

    try:
        files = [
            each.rfilename for each in HfApi().model_info(name, revision=commit, timeout=10).siblings or ()
        ]
    except Exception:  # as in `download`
        return None
    own = [file for file in files if "/" not in file and not file.startswith(STRAYS)]
    return any(fnmatch.filter(own, pattern) for *_, pattern in LAYOUTS)


def download(
    name: str, patterns: Iterable[str], commit: str | None, cache: str | None, skip: list[str] | None = None
) -> Path:
    """The hub's client shows the progress, and answers from its cache when the hub is out of reach."""
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(
            snapshot_download(
                name, revision=commit, allow_patterns=[*patterns], ignore_patterns=skip, cache_dir=cache
            )
        )
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the hub, then set HF_TOKEN or run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"it has no branch, tag or commit {commit!r}"
    except errors.RepositoryNotFoundError:
        reason = "the hub has no such model, or it is private and HF_TOKEN gives no access"
    except errors.LocalEntryNotFoundError as error:
        reason = f"the cache lacks it, and the hub gave no copy: {error.__cause__ or 'offline'}"
    except Exception as error:  # the client passes on the errors of whichever transport it uses
        reason = f"{type(error).__name__}: {error}"
    raise NybbleError(f"there is no folder {name!r}, and it cannot be downloaded: {reason.splitlines()[0]}")
