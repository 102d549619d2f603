"""From MODEL and --adapters to folders on this machine: the base model's, and each LoRA adapter's."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import NybbleError
from .engine.ipc.messages import OWN_ADAPTER, EngineOptions

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1024
NAME = re.compile(r"[^,]{1,200}")  # /metrics lists them with commas


def named_adapters(pairs: Iterable[tuple[Any, Any]]) -> dict[str, str] | None:
    """From each one's name, and its path or hub id."""
    adapters: dict[str, str] = {}
    for name, path in pairs:
        if not (isinstance(name, str) and NAME.fullmatch(name) and name.isprintable()):
            raise NybbleError(f"an adapter's name has 1 to 200 characters, and no comma: {name!a:.80}")
        if not (isinstance(path, str) and path):
            raise NybbleError(f"the adapter {name!r} needs a path or a hub id")
        if name in adapters:
            raise NybbleError(f"two adapters are named {name!r}: give each a name of its own, as NAME=PATH")
        adapters[name] = path
    if len(adapters) > MAX_ADAPTERS:
        raise NybbleError(f"there are {len(adapters)} adapters, and a server takes at most {MAX_ADAPTERS}")
    return adapters or None


def resolve_served(
    options: EngineOptions, *, weights: bool = True, tokenizer: bool = True, cache: str | None = None
) -> EngineOptions:
    """With absolute folders in place of all names. Bad adapters and drafts are refused first."""
    from ..models.adapters.source import resolve_adapter
    from ..models.checkpoint.source import resolve_model
    from .engine.startup.draft import with_draft_fetched

    options, adapters = with_own_adapter(options, weights=weights, cache=cache), {}
    for name, source in (options.adapters or {}).items():
        with blamed_on(name):
            adapters[name] = str(resolve_adapter(source, cache=cache).absolute())
    options = with_draft_fetched(options, weights=weights, cache=cache)
    folder = resolve_model(
        options.folder,
        weights=weights,
        tokenizer=tokenizer,
        cache=cache,
        overrides=options.hf_overrides,
        base=options.is_adapted,
    )
    return replace(options, folder=str(folder.absolute()), adapters=adapters or None)


def with_own_adapter(options: EngineOptions, *, weights: bool, cache: str | None = None) -> EngineOptions:
    """If MODEL holds an adapter, that becomes OWN_ADAPTER, as transformers would apply it.

    Its base is the weights beside it, or else the model that its config names. No name is made a folder yet.
    """
    from ..models.adapters.source import is_adapter
    from ..models.checkpoint.model_files import ADAPTER, TOKENIZER_SETTINGS
    from ..models.checkpoint.source import download, download_weights, folder_or_hub_id
    from ..models.checkpoint.tensor_files import has_weights

    found = folder_or_hub_id(options.folder, "config.json", "a model's")
    folder = (
        found if isinstance(found, Path) else download(found[0], [ADAPTER, "config.json"], found[1], cache)
    )
    if not is_adapter(folder):
        return options
    holds_base = (folder / "config.json").exists()  # which some trainers save beside an adapter alone
    if isinstance(found, Path):
        own, holds_base = str(folder), holds_base and (options.random_weights or has_weights(folder))
    else:
        own = f"{found[0]}@{folder.name}"
        download(found[0], TOKENIZER_SETTINGS, folder.name, cache)  # for its chat template
        holds_base = holds_base and (not weights or download_weights(found[0], folder, cache))
    base = own if holds_base else _base_named_by(folder, options.folder)
    return replace(options, folder=base, adapters={OWN_ADAPTER: own, **(options.adapters or {})})


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except NybbleError as error:
        raise NybbleError(f"the adapter {name!r}: {error}" if name else str(error)) from None


def _base_named_by(folder: Path, typed: str) -> str:
    from ..models.adapters.source import base_of, is_adapter
    from ..models.checkpoint.source import folder_or_hub_id

    remedy = f"Give its base as MODEL, with --adapters NAME={typed}"
    if not (base := base_of(folder)):
        raise NybbleError(f"{typed} is an adapter, and names no base model. {remedy}")
    try:
        found = folder_or_hub_id(base, "config.json", "a model's")
    except NybbleError as error:
        raise NybbleError(f"{typed} is an adapter, and its base is not here: {error}. {remedy}") from None
    if isinstance(found, Path) and is_adapter(found):
        raise NybbleError(f"{typed} is an adapter for {base}, which holds an adapter too. {remedy}")
    log.info("%s is an adapter, and is served over its base, %s", typed, base)
    return base
