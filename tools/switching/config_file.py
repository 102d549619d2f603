"""vLLM's --config: a YAML file whose keys are flags."""

from __future__ import annotations

import json
from pathlib import Path

from ... import NybbleError
from ...models.checkpoint.text_file import read_text

MAX_BYTES = 64 << 10


def config_words(path: str) -> list[str]:
    import yaml  # here, to keep it out of start-up

    text = read_text(Path(path).expanduser(), MAX_BYTES)
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):  # they can nest to any size
            raise NybbleError(f"{path} has a YAML alias: write its value out")
        settings = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise NybbleError(f"{path} must have a line for each flag, such as `max-model-len: 8192`")
    flags = {f"--{str(key).strip().lstrip('-').lower()}": value for key, value in settings.items()}
    if "--config" in flags:
        raise NybbleError(f"{path} names another config: put all the flags in one file")
    return [f"{flag}={_word(value)}" for flag, value in flags.items() if value not in (None, [])]


def _word(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_word, value))
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)
