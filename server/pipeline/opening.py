"""From the arguments of `pipeline` to a running engine."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import msgspec

from ... import NybbleError
from ..adapters import named_adapters
from ..engine.ipc.messages import EngineOptions
from ..launch import LaunchOptions
from ..text.templates.choice import choose_template
from .configs import ChatTemplateConfig, VisionConfig
from .engine_config import EngineConfig
from .engine_thread import EngineThread
from .pipeline import Pipeline
from .speculative_config import SpeculativeConfig

OPTIONS = [name for name in EngineOptions.__struct_fields__ if name not in ("folder", "known_tokens")]
LARGEST = {"tp": 64, "kv_share": 1}  # the other numbers go into int32 tables


def pipeline(
    model_path: str | PathLike[str],
    backend_config: EngineConfig | None = None,
    chat_template_config: ChatTemplateConfig | str | PathLike[str] | None = None,
    log_level: str | None = None,
    max_log_len: int | None = None,
    trust_remote_code: bool = False,
    speculative_config: SpeculativeConfig | None = None,
    model_name: str | None = None,
    vision_config: VisionConfig | None = None,
    allowed_media_domains: Iterable[str] | None = None,
    **options: Any,
) -> Pipeline:
    """Load a folder or a hub model in an engine process of its own.

    `options` are the engine's flags of `nybble serve`, such as `device="cpu"` or `kv_cache="int8"`. Nothing
    depends on `max_log_len`, `trust_remote_code`, `model_name` or `vision_config`. The URL of an image in
    a message must be at one of `allowed_media_domains`, and so must that in a tuple, if they are given.
    """
    if not isinstance(speculative_config, SpeculativeConfig | None):
        raise NybbleError("speculative_config must be nybble's SpeculativeConfig")
    if speculative_config:
        options = speculative_config.options(fspath(model_path)) | options
    if isinstance(options.get("draft_model"), PathLike):
        options["draft_model"] = fspath(options["draft_model"])
    if log_level:
        _set_log_level(log_level)
    if isinstance(chat_template_config, ChatTemplateConfig):
        template = chat_template_config.choice()
    else:
        template = choose_template(None if chat_template_config is None else fspath(chat_template_config))
    config = backend_config or EngineConfig()
    if not isinstance(config, EngineConfig):
        raise NybbleError("backend_config must be nybble's TurbomindEngineConfig or PytorchEngineConfig")
    checked = _checked(config.options() | options)
    if allowed_media_domains is not None:
        from ..images.domains import check_domains

        allowed_media_domains = check_domains(allowed_media_domains)

    name = fspath(model_path)
    source = f"{name}@{config.revision}" if config.revision and not Path(name).is_dir() else name
    engine = msgspec.structs.replace(checked, folder=source)
    launch = LaunchOptions(engine, [name], template, allowed_media_domains, config.download_dir)
    return Pipeline(EngineThread(launch))


def _set_log_level(level: str) -> None:
    try:
        logging.getLogger("nybble").setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise NybbleError(f"log_level is {level!r}, expected one such as INFO or ERROR") from None


def _checked(options: dict[str, Any]) -> EngineOptions:
    """The checks that the command line makes of the same flags."""
    if unknown := [name for name in options if name not in OPTIONS]:
        raise NybbleError(f"pipeline has no option {unknown[0]!r}; it has {', '.join(OPTIONS)}")
    for name, value in options.items():
        limit = LARGEST.get(name, 2**31 - 1)
        if type(value) in (int, float) and not (math.isfinite(value) and 0 < value <= limit):
            raise NybbleError(f"{name} is {value}, expected a number above 0 and at most {limit}")
    if isinstance(adapters := options.get("adapters"), Mapping):
        paths = ((name, fspath(it) if isinstance(it, PathLike) else it) for name, it in adapters.items())
        options = options | {"adapters": named_adapters(paths)}
    try:
        checked = msgspec.convert(options | {"folder": ""}, EngineOptions)
    except msgspec.ValidationError as error:
        raise NybbleError(f"an option of the pipeline is wrong: {error}") from None
    return checked if "tp" in options else msgspec.structs.replace(checked, tp=len(checked.cards))
