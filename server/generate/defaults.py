"""The checkpoint's sampling parameters, for those that a request leaves out."""

from __future__ import annotations

import logging
from pathlib import Path

import msgspec

from ...models.checkpoint.json_file import JsonSettings
from .request import Json, SamplingParams

log = logging.getLogger(__name__)

CHECKPOINT_DEFAULTS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_defaults(folder: Path) -> Json:
    """Hand-written files have "false", 0 or "0.7", which are taken as they were meant."""
    path = folder / "generation_config.json"
    if not path.exists():
        return {}
    stored, defaults = JsonSettings.read(path), {}
    for name in filter(stored.__contains__, CHECKPOINT_DEFAULTS):
        value = int_if_whole(stored.values[name])
        if name == "top_p" and isinstance(value, int | float) and value > 1:
            log.warning("top_p is %s in %s, which keeps every token", value, path)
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
