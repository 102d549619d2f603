"""`--hf-overrides`: settings that take the place of config.json's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import NybbleError
from .json_file import JsonSettings

DECODER_SECTIONS = ("text_config", "llm_config")


def with_overrides(written: JsonSettings, overrides: Mapping[str, Any]) -> JsonSettings:
    """In a wrapped model, a setting that is given outside the decoder's section is for that too."""
    if "architectures" in overrides:
        raise NybbleError("--hf-overrides cannot set architectures: model_type and --task decide what is run")
    values = _merged(written.values, overrides)
    for section in DECODER_SECTIONS:
        if isinstance(own := values.get(section), dict):
            outer = {
                key: value for key, value in overrides.items() if key not in written.values or key in own
            }
            values[section] = _merged(
                own, {key: value for key, value in outer.items() if key != "model_type"}
            )
    return JsonSettings(values, f"{written.place}with --hf-overrides, ")


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects merge, so that a new kind of RoPE keeps its base. Nothing that is left outranks an override."""
    merged = dict(values)
    if "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
    for key, value in overrides.items():
        nested = isinstance(value, dict) and isinstance(values.get(key), dict) and key != "rope_scaling"
        merged[key] = _merged(values[key], value) if nested else value
    for key in overrides.keys() & {"rope_theta", "partial_rotary_factor"}:
        if isinstance(parameters := merged.get("rope_parameters"), dict) and key in parameters:
            merged["rope_parameters"] = parameters | {key: overrides[key]}
    return merged
