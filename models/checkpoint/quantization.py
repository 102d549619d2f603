"""How a checkpoint says that it is quantized."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ... import NybbleError
from ...gpu.formats import fp4, fp8, int8
from ...gpu.formats.base import WeightFormat
from ...gpu.formats.int4 import GROUP_SIZES, Int4Format
from ...gpu.formats.w8a8 import W8A8
from .json_file import JsonSettings
from .methods.auto_round import read_auto_round
from .methods.compressed_tensors import read_compressed_tensors
from .methods.floats import read_fp8, read_modelopt, read_mxfp4
from .methods.integers import read_awq, read_gptq, read_smooth_quant
from .methods.rules import Place, SchemeRules
from .scheme import FP4_GROUPS, Scheme


class Method(NamedTuple):
    title: str  # empty if the scheme says it all
    read: Callable[[JsonSettings], SchemeRules]


METHODS = {
    "awq": Method("AWQ", read_awq),
    "gptq": Method("GPTQ", read_gptq),
    "compressed-tensors": Method("compressed-tensors", read_compressed_tensors),
    "smooth_quant": Method("SmoothQuant", read_smooth_quant),
    "auto-round": Method("AutoRound", read_auto_round),
    "modelopt": Method("ModelOpt", read_modelopt),
    "fp8": Method("", read_fp8),
    "mxfp4": Method("", read_mxfp4),
}
SPELLINGS = {"intel/auto-round": "auto-round", "auto_round": "auto-round", "modelopt_fp4": "modelopt"}
# Before config.json had a section for it, each tool wrote a file of its own, which named no method.
SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str  # a key of METHODS
    rules: SchemeRules
    act_order: bool = False  # whether any scheme's act-order applies

    @staticmethod
    def of(format: WeightFormat) -> Quantization | None:
        """With every layer in that format."""
        method, group = "compressed-tensors", format.group_size
        if isinstance(format, Int4Format):
            return Quantization("awq", SchemeRules(Scheme("int4", "awq", group, symmetric=False)))
        schemes = {
            W8A8: Scheme("w8a8", method),
            int8.Int8Format(group or 0): Scheme("int8", method, group),
            fp8.Fp8Format(group or 0): Scheme("fp8", method, group, rows=128),
            fp4.NVFP4: Scheme("nvfp4", method, group),
            fp4.MXFP4: Scheme("mxfp4", method, group),
        }
        return Quantization(method, SchemeRules(schemes[format])) if format in schemes else None

    @property
    def usual(self) -> Scheme:
        return self.rules.schemes[0]

    @property
    def quantizes_input(self) -> bool:
        return any(scheme.format.quantizes_input for scheme in self.rules.schemes)

    def scheme_of(self, module: str, place: Place = "layer") -> Scheme | None:
        scheme = self.rules.scheme_of(module, place)
        return scheme if self.act_order or scheme is None else replace(scheme, act_order=False)

    def __str__(self) -> str:
        schemes = " and ".join(dict.fromkeys(map(str, self.rules.schemes)))
        return f"{METHODS[self.method].title} {schemes}".strip()

    def served_group(self, inputs: int) -> int | None:
        """Ranks are best cut at multiples of this many inputs. For FP4 that is a record, and not a group."""
        if not self.usual.format.group_size:
            return None
        group = 0 if self.usual.kind in FP4_GROUPS else self.usual.group or 0
        return max(math.gcd(group, max(GROUP_SIZES), inputs), min(GROUP_SIZES))


def read_quantization(folder: Path, config: JsonSettings) -> Quantization | None:
    settings = _find_settings(folder, config)
    if settings is None:
        return None
    name = str(settings.values.get("quant_method")).strip().lower()
    method = SPELLINGS.get(name) or settings.choice("quant_method", tuple(METHODS))
    rules = METHODS[method].read(settings)
    return Quantization(method, rules, any(scheme.act_order for scheme in rules.schemes))


def check_model_format(claimed: str | None, found: Quantization | None) -> None:
    """The format is always read from the files, so a claim can only be confirmed or contradicted."""
    if claimed is None:
        return
    names = [found.method, *(scheme.kind for scheme in found.rules.schemes)] if found else ["hf", "llama"]
    if SPELLINGS.get(name := claimed.strip().lower(), name) not in names:
        raise NybbleError(
            f"--model-format is {claimed}, but the weights are {found or 'not quantized'}: "
            f"leave the flag out, or use --model-format {names[0]}"
        )


def count_groups(name: str, outputs: int, inputs: int, group_size: int) -> int:
    """The groups along the inputs of an AWQ layer, which has no way to store a partial group or word."""
    if inputs % group_size:
        raise NybbleError(f"{name} has {inputs} inputs, expected a multiple of the group size, {group_size}")
    if outputs % 8:
        raise NybbleError(f"{name} has {outputs} outputs, expected a multiple of 8 in a 4-bit layer")
    return inputs // group_size


def _find_settings(folder: Path, config: JsonSettings) -> JsonSettings | None:
    section = config.section(config.spelling("quantization_config", "compression_config"))
    if section.values:  # some versions of ModelOpt name only their algorithm
        implied = {"quant_method": "modelopt"} if "quant_algo" in section or "quantization" in section else {}
        return JsonSettings(implied | section.values, section.place)
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = JsonSettings.read(folder / name)
            return JsonSettings({"quant_method": method} | side.values, side.place)
    return None
