"""The checkpoint's sampling parameters, for those that a request leaves out."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ... import NybbleError
from ...models.checkpoint.json_file import JsonSettings
from .request import Json, SamplingParams

log = logging.getLogger(__name__)

OVERRIDE_FLAG = "--override-generation-config"
CHECKPOINT_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_defaults(folder: Path, overrides: Mapping[str, Any]) -> Json:
    if other := overrides.keys() - set(CHECKPOINT_DEFAULTS):
        raise NybbleError(
            f"{OVERRIDE_FLAG} sets only {', '.join(CHECKPOINT_DEFAULTS)}, and not {min(other)!a:.80}"
        )
    path = folder / "generation_config.json"
    stored = _checked(JsonSettings.read(path), str(path)) if path.exists() else {}
    return with_defaults(_checked(JsonSettings(dict(overrides), f"{OVERRIDE_FLAG}: "), OVERRIDE_FLAG), stored)


def _checked(stored: JsonSettings, source: str) -> Json:
    """Hand-written files have "false", 0 or "0.7", which are taken as they were meant."""
    defaults = {}
    for name in filter(stored.__contains__, CHECKPOINT_DEFAULTS):
        value = int_if_whole(stored.values[name])
        if name == "top_p" and isinstance(value, int | float) and value > 1:
            log.warning("top_p is %s in %s, which keeps every token", value, source)
            continue
        given = {name: value.strip() if isinstance(value, str) else value}
        try:
            defaults[name] = getattr(msgspec.convert(given, SamplingParams, strict=False), name)
        except msgspec.ValidationError as error:
            raise stored.fault(name, str(error).removeprefix("Expected ").partition(" - at ")[0]) from None
    return defaults


def with_defaults(fields: Json, defaults: Json) -> Json:
    """A request that gives a temperature is sampled, even from a checkpoint that says not to sample."""
    return defaults | ({"do_sample": True} if "temperature" in fields else {}) | fields


def int_if_whole(value: object) -> object:
    """JSON has one kind of number, and some writers give 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
