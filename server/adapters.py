"""From MODEL and --adapters to folders on this machine: the base model's, and each LoRA adapter's."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from functools import partial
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
    from ..models.checkpoint.source import resolve_model
    from ..models.checkpoint.tensor_files import has_weights
    from .engine.startup.draft import with_draft_fetched

    options = with_own_adapter(options, weights=weights, cache=cache)
    find_base = partial(
        resolve_model, options.folder, cache=cache, overrides=options.hf_overrides, base=options.is_adapted
    )
    if options.adapters:
        from .engine.startup.adapters import check_adapters, with_adapters_fetched

        options = with_adapters_fetched(options, cache)
        if weights and not has_weights(small := find_base(weights=False, tokenizer=False)):
            check_adapters(replace(options, folder=str(small)))  # before a long download
    options = with_draft_fetched(options, weights=weights, cache=cache)
    return replace(options, folder=str(find_base(weights=weights, tokenizer=tokenizer).absolute()))


def with_own_adapter(options: EngineOptions, *, weights: bool, cache: str | None = None) -> EngineOptions:
    """If MODEL holds an adapter, that becomes OWN_ADAPTER, as transformers would apply it.

    Its base is the weights beside it, or else the model that its config names. No name is made a folder yet.
    """
    from ..models.adapters.source import is_adapter
    from ..models.checkpoint.model_files import ADAPTER
    from ..models.checkpoint.source import download, download_weights, folder_or_hub_id, lists_weights
    from ..models.checkpoint.tensor_files import has_weights

    found = folder_or_hub_id(options.folder, "config.json", "a model's")
    folder = (
        found if isinstance(found, Path) else download(found[0], [ADAPTER, "config.json"], found[1], cache)
    )
    if not is_adapter(folder):
        return options
    own = str(folder) if isinstance(found, Path) else f"{found[0]}@{folder.name}"
    holds_base: bool | None = (folder / "config.json").exists()  # some trainers save one beside an adapter
    if holds_base and not (options.random_weights or has_weights(folder)):
        if isinstance(found, Path):
            holds_base = False
        elif (holds_base := lists_weights(found[0], folder.name)) is None:
            holds_base = not weights or download_weights(found[0], folder, cache)
    base = own if holds_base else _base_named_by(folder, options, cache)
    return replace(options, folder=base, adapters={OWN_ADAPTER: own, **(options.adapters or {})})


def _base_named_by(folder: Path, options: EngineOptions, cache: str | None) -> str:
    """QLoRA's names one in bitsandbytes' format, which is not read, so every error gives the way round."""
    from ..models.adapters.source import base_of, is_adapter
    from ..models.checkpoint.source import resolve_model
    from ..models.config import read_config

    typed, overrides = options.folder, options.hf_overrides
    remedy = f"Give its base as MODEL, with --adapters NAME={typed}"
    if not (base := base_of(folder)):
        raise NybbleError(f"{typed} is an adapter, and names no base model. {remedy}")
    try:
        found = resolve_model(
            base, weights=False, tokenizer=False, cache=cache, overrides=overrides, base=True
        )
        if is_adapter(found):
            raise NybbleError(f"{base} holds an adapter too")
        read_config(found, overrides)
    except NybbleError as error:
        raise NybbleError(
            f"{typed} is an adapter, and the base that it names cannot be served: {error}. {remedy}"
        ) from None
    log.info("%s is an adapter, and is served over its base, %s", typed, base)
    return base
