"""What sentence-transformers' files say about an embedding model."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec

from ... import NybbleError
from .json_file import JsonSettings
from .text_file import read_text

Pooling = Literal["last", "mean"]

MODULES, POOLING_CONFIG = "modules.json", "1_Pooling/config.json"
TRANSFORMER_CONFIG, MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
EMBEDDING_FILES = (MODULES, POOLING_CONFIG, TRANSFORMER_CONFIG, MODEL_CONFIG)
MAX_MODULES_BYTES = 1 << 20
# The spellings of a mode: in `pooling_mode`, and in the name of an older flag.
_MODES: dict[str, Pooling] = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_pooling(folder: Path) -> Pooling | None:
    """None if the folder describes no pooling. Any other step of its pipeline is refused."""
    if not (path := folder / MODULES).exists():
        return None
    try:
        modules = msgspec.json.decode(read_text(path, MAX_MODULES_BYTES), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise NybbleError(f"{path} is not a list of sentence-transformers' modules: {error}") from None
    folders = {module.type.rpartition(".")[2]: module.path for module in modules}
    if "Pooling" not in folders:
        return None
    if other := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise NybbleError(
            f"{path} has a module {min(other)[:64]!a}, and only pooling and normalising are run"
        )
    if folders.get("Transformer") or f"{folders['Pooling']}/config.json" != POOLING_CONFIG:
        raise NybbleError(
            f"{path} must have the model in its own folder, and the pooling in {POOLING_CONFIG}"
        )
    _refuse_text_changes(folder)
    return _read_mode(JsonSettings.read(folder / POOLING_CONFIG))


def _read_mode(config: JsonSettings) -> Pooling:
    flags = [key for key in config.values if key.startswith("pooling_mode_") and config.flag(key, False)]
    given = (
        config.values.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags] or "mean"
    )
    first, *others = given if isinstance(given, list) else [given]
    if others or (mode := str(first).strip().lower()) not in _MODES:
        raise NybbleError(f"{config.place}the pooling is {given!a:.200}, expected either lasttoken or mean")
    return _MODES[mode]


def _refuse_text_changes(folder: Path) -> None:
    """An input is embedded as it was sent."""
    for file, key in ((TRANSFORMER_CONFIG, "do_lower_case"), (MODEL_CONFIG, "default_prompt_name")):
        if (folder / file).exists() and (config := JsonSettings.read(folder / file)).values.get(key):
            raise NybbleError(
                f"{config.quote(key)}, which is not applied: remove it, and do that in the client"
            )
