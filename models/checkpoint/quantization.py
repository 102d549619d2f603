"""How a checkpoint says that it is quantized."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from ... import NybbleError
from ...gpu.formats.base import WeightFormat
from ...gpu.formats.int4 import GROUP_SIZES, Int4Format
from ...gpu.formats.w8a8 import W8A8
from .json_file import JsonSettings

# Before config.json had a section for it, each tool wrote a file of its own, which named no method.
SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}
TITLES = {
    "awq": "AWQ",
    "gptq": "GPTQ",
    "compressed-tensors": "compressed-tensors",
    "smooth_quant": "SmoothQuant",
}


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str  # a key of TITLES
    bits: int  # of a weight. With 8, activations are quantized as well, each token by its own scale.
    group: int | None = None  # the inputs that share a scale; None if all do
    symmetric: bool = True
    act_order: bool = False  # a group's inputs are scattered
    zeros_less_one: bool = False  # as GPTQ's first version stores them

    @staticmethod
    def of(format: WeightFormat) -> Quantization | None:
        """As `nybble quantize` writes that format."""
        if format == W8A8:
            return Quantization("compressed-tensors", 8)
        return Quantization("awq", 4, format.group_size, symmetric=False) if format.group_size else None

    @property
    def format(self) -> WeightFormat:
        return W8A8 if self.bits == 8 else Int4Format(self.group or max(GROUP_SIZES))

    def __str__(self) -> str:
        if not self.format.group_size:
            return f"{TITLES[self.method]} {self.format}"
        groups = f"in groups of {self.group}" if self.group else "per channel"
        return f"{TITLES[self.method]} 4-bit {groups}{' with act-order' * self.act_order}"

    def served_group(self, inputs: int) -> int | None:
        """A group that is too large for the kernels is read as several, each with a copy of its scale."""
        if not self.format.group_size:
            return None
        return max(math.gcd(self.group or 0, max(GROUP_SIZES), inputs), min(GROUP_SIZES))


def read_quantization(folder: Path, config: JsonSettings) -> Quantization | None:
    settings = _find_settings(folder, config)
    if settings is None:
        return None
    method = settings.choice("quant_method", tuple(TITLES))
    if method == "smooth_quant":
        settings.choice("quant_dtype", ("int8", "torch.int8"), "int8")
        return Quantization(method, 8)
    return {"awq": _read_awq, "gptq": _read_gptq, "compressed-tensors": _read_compressed}[method](settings)


def check_model_format(claimed: str | None, found: Quantization | None) -> None:
    """The format is always read from the files, so a claim can only be confirmed or contradicted."""
    if claimed is None:
        return
    names = [found.method, *[found.format.name] * found.format.quantizes_input] if found else ["hf", "llama"]
    if claimed.strip().lower() not in names:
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
    if section.values:
        return section
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = JsonSettings.read(folder / name)
            return JsonSettings({"quant_method": method} | side.values, side.place)
    return None


def _read_awq(settings: JsonSettings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    if str(settings.values.get("backend")).lower() == "llm-awq":
        raise settings.fault("backend", "autoawq, which packs its weights differently")
    _require_bits(settings, settings.spelling("bits", "w_bit"), 4)
    if not settings.flag("zero_point", True):
        raise settings.fault("zero_point", "true")
    group = _read_group(settings, settings.spelling("group_size", "q_group_size"), 128)
    return Quantization("awq", 4, group, symmetric=False)


def _read_gptq(settings: JsonSettings) -> Quantization:
    _require_bits(settings, "bits", 4)
    version = settings.choice(settings.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    if settings.flag("is_marlin_format", False):
        raise settings.fault("is_marlin_format", "false")
    if not all(rule.startswith("-:") for rule in settings.section("dynamic").values):
        raise settings.fault("dynamic", "only rules that leave a module unquantized, which start with -:")
    group = _read_group(settings, "group_size", 128)
    # Static groups are fixed before the inputs are sorted, and one group cannot be scattered.
    scattered = settings.flag("desc_act", False) and not settings.flag("static_groups", False) and bool(group)
    return Quantization("gptq", 4, group, settings.flag("sym", True), scattered, version == "gptq")


def _read_compressed(settings: JsonSettings) -> Quantization:
    for key in ("kv_cache_scheme", "transform_config"):
        if settings.values.get(key):
            raise settings.fault(key, "null")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    layout = settings.choice("format", ("pack-quantized", "int-quantized"))
    groups = settings.section("config_groups")
    read = _read_w4a16 if layout == "pack-quantized" else _read_w8a8
    schemes = set()
    for scheme in map(groups.section, groups.values):
        scheme.choice("format", (layout,), layout)
        scheme.section("weights").choice("type", ("int",), "int")
        if "output_activations" in scheme:
            raise scheme.fault("output_activations", "null")
        schemes.add(read(scheme))
    if len(schemes) != 1:
        raise settings.fault("config_groups", "one scheme for all the quantized layers")
    return schemes.pop()


def _read_w4a16(scheme: JsonSettings) -> Quantization:
    weights = scheme.section("weights")
    _require_bits(weights, "num_bits", 4)
    if "input_activations" in scheme:
        raise scheme.fault("input_activations", "null, as 4-bit weights multiply 16-bit activations")
    grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
    group = _read_group(weights, "group_size") if grouped else None
    order = weights.choice("actorder", ("false", "weight", "static", "group", "dynamic", "true"), "false")
    scattered = order in ("group", "dynamic", "true") and bool(group)
    return Quantization("compressed-tensors", 4, group, weights.flag("symmetric", True), scattered)


def _read_w8a8(scheme: JsonSettings) -> Quantization:
    if "input_activations" not in scheme:
        raise scheme.fault("input_activations", "dynamic 8-bit ones, as 8-bit weights run as W8A8")
    weights, activations = scheme.section("weights"), scheme.section("input_activations")
    for side in (weights, activations):
        _require_bits(side, "num_bits", 8)
        if not side.flag("symmetric", True):
            raise side.fault("symmetric", "true")
    weights.choice("strategy", ("channel", "tensor"), "tensor")
    activations.choice("type", ("int",), "int")
    if not activations.flag("dynamic", False):
        raise activations.fault("dynamic", "true")
    activations.choice("strategy", ("token",), "token")
    return Quantization("compressed-tensors", 8)


def _require_bits(settings: JsonSettings, key: str, bits: int) -> None:
    if settings.count(key, bits) != bits:
        raise settings.fault(key, str(bits))


def _read_group(settings: JsonSettings, key: str, default: int | None = None) -> int | None:
    if settings.values.get(key) == -1:
        return None
    if (group := settings.count(key, default)) % min(GROUP_SIZES):
        raise settings.fault(key, f"a multiple of {min(GROUP_SIZES)}, or -1 for one group")
    return group
