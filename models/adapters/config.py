"""PEFT's adapter_config.json. Whatever would change the maths is honoured or refused, never ignored."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ... import NybbleError
from ...gpu.lora import MAX_RANK
from ..checkpoint.json_file import JsonSettings
from ..checkpoint.methods.rules import read_names, read_pattern
from ..checkpoint.model_files import ADAPTER

MERGE = "merge the adapter into its base with PEFT's merge_and_unload, and serve the result"
UNSERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "a module that was trained whole",
    "trainable_token_indices": "a trained row of the embedding",
    "lora_bias": "a bias on B",
    "target_parameters": "an adapter on a parameter, such as the routed experts'",
    "layer_replication": "a repeated layer",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
}
# PEFT switches each of its variants on by a `use_*` or a `*_config`. These leave a plain adapter, or only
# set up an `init_lora_weights`, which is judged on its own.
PLAIN = {
    "use_rslora",
    *(f"{n}_config" for n in ["megatron", "runtime", "loftq", "eva", "corda", "astra", "lora_ga"]),
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, also change the base's weights.
PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

Selector = Callable[[str], bool]


@dataclass(frozen=True, slots=True)
class _Pattern:
    """A setting that differs by module. The first expression that matches the end of a name gives it."""

    usual: float
    others: list[tuple[re.Pattern[str], float]]

    def of(self, module: str) -> float:
        return next((value for pattern, value in self.others if pattern.fullmatch(module)), self.usual)


class AdapterConfig:
    """Modules are named as they were in the model that was trained."""

    def __init__(self, folder: Path) -> None:
        self.settings = settings = JsonSettings.read(folder / ADAPTER)
        _refuse_variants(settings)
        self.base = str(settings.values.get("base_model_name_or_path") or "")
        self._rslora = settings.flag("use_rslora", False)
        self._ranks = _pattern(settings, "r", "rank_pattern", _rank)
        self._alphas = _pattern(settings, "lora_alpha", "alpha_pattern", _alpha)
        targets = settings.values.get("target_modules")
        self._all = not targets or str(targets).lower() == "all-linear"  # then the tensors say which
        self.listed = [] if isinstance(targets, str) else read_names(settings, "target_modules")
        self._targeted, self._excluded = (_selector(settings, f"{n}_modules") for n in ("target", "exclude"))
        self._layers = _layers(settings)

    def targets(self, module: str, layer: int | None = None) -> bool:
        """As in PEFT, `layers_to_transform` does not apply to a module that is listed by its whole name."""
        if self._excluded(module):
            return False
        in_layers = layer is None or not self._layers or layer in self._layers
        return module in self.listed or (in_layers and (self._all or self._targeted(module)))

    def rank(self, module: str) -> int:
        return int(self._ranks.of(module))

    def scale(self, module: str) -> float:
        """alpha / rank, or with rsLoRA (Kalajdzievski, 2023) alpha / √rank"""
        return float(self._alphas.of(module) / self.rank(module) ** (0.5 if self._rslora else 1))


def _refuse_variants(settings: JsonSettings) -> None:
    if str(settings.values.get("peft_type", "LORA")).upper() != "LORA":
        raise settings.fault("peft_type", f"LORA: {MERGE}")
    for key, value in settings.values.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in PLAIN
        if value and (key in UNSERVED or is_variant):
            what = UNSERVED.get(key, "that variant of LoRA")
            raise NybbleError(f"{settings.quote(key)}, and {what} is not served: {MERGE}")
    if (settings.values.get("bias") or "none") != "none":
        raise NybbleError(f"{settings.quote('bias')}, and trained biases are not served: {MERGE}")
    if (
        "init_lora_weights" in settings
        and str(settings.values["init_lora_weights"]).lower() not in PLAIN_INITS
    ):
        raise NybbleError(
            f"{settings.quote('init_lora_weights')}, so the adapter was trained over changed base weights: "
            f"save it with PEFT's path_initial_model_for_weight_conversion, or {MERGE}"
        )


def _rank(settings: JsonSettings, key: str) -> float:
    if (rank := settings.count(key, 8)) > MAX_RANK:
        raise settings.fault(key, f"a rank of at most {MAX_RANK}: {MERGE}")
    return rank


def _alpha(settings: JsonSettings, key: str) -> float:
    return settings.number(key, 8)


def _pattern(
    settings: JsonSettings, usual: str, key: str, read: Callable[[JsonSettings, str], float]
) -> _Pattern:
    section = settings.section(key)
    others = [(read_pattern(settings, key, rf"(.*\.)?({it})"), read(section, it)) for it in section.values]
    return _Pattern(read(settings, usual), others)


def _selector(settings: JsonSettings, key: str) -> Selector:
    """A string is an expression for the whole name, and a list has the ends of names."""
    if isinstance(text := settings.values.get(key), str):
        pattern = read_pattern(settings, key, text)
        return lambda module: bool(pattern.fullmatch(module))
    ends = tuple(f".{name}" for name in read_names(settings, key))
    return lambda module: f".{module}".endswith(ends)


def _layers(settings: JsonSettings) -> list[int]:
    given: Any = settings.values.get(key := "layers_to_transform")
    layers = [] if given is None else given if isinstance(given, list) else [given]
    if any(type(layer) is not int for layer in layers):
        raise settings.fault(key, "a layer's number, or a list of them")
    return layers
