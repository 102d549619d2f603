"""The settings of AutoRound, which borrows the other tools' packings. `extra_config` has the exceptions."""

from __future__ import annotations

import re

from ..json_file import JsonSettings
from ..scheme import Scheme
from .floats import E4M3_NAMES, fp4_scheme, read_block
from .integers import overridden, read_bits, read_group, read_integer_kind
from .rules import SchemeRule, SchemeRules, by_name, read_pattern

# How each packs integers, and whether it stores zeros less one. Floats have compressed-tensors' tensors.
PACKINGS = {
    "auto_round:auto_gptq": ("gptq", True),
    "auto": ("gptq", True),
    "auto_round:gptq": ("gptq", True),
    "auto_round:gptqmodel": ("gptq", False),
    "auto_round": ("gptq", False),
    "auto_round:auto_awq": ("awq", False),
    "auto_round:awq": ("awq", False),
}
DATA_TYPES = (
    *("int", "fp", "fp8", "nv_fp", "nv_fp4", "nv_fp4_with_static_gs"),
    *("mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil"),
)


def read_auto_round(settings: JsonSettings) -> SchemeRules:
    for key in ("rotation_config", "spinquant_config"):
        if settings.values.get(key):
            raise settings.fault(key, "null")
    usual, extra = _read_scheme(settings), settings.section("extra_config")
    own = {key: _read_scheme(overridden(settings, extra.section(key))) for key in extra.values}
    names = {key: own.pop(key) for key in list(own) if re.fullmatch(r"[\w.]+", key)}
    patterns = (
        SchemeRule(each, patterns=(read_pattern(settings, "extra_config", key),)) for key, each in own.items()
    )
    if not (rules := SchemeRules(usual, (*by_name(names.items()), *patterns))).schemes:
        raise settings.fault("bits", "4 or 8")
    return rules


def _read_scheme(settings: JsonSettings) -> Scheme | None:
    if settings.count("bits") >= 16:
        return None
    data_type = settings.choice("data_type", DATA_TYPES, "int")
    if data_type == "int":
        return _read_integers(settings)
    settings.choice("fmt", E4M3_NAMES, "e4m3")
    if data_type.startswith(("nv", "mx")) and settings.count("bits") == 4:
        return fp4_scheme(settings, "nvfp4" if data_type.startswith("nv") else "mxfp4", "compressed-tensors")
    read_bits(settings, "bits", 8)
    if isinstance(group := settings.values.get("group_size"), list):
        return read_block(settings, "group_size", "fp8")
    return (
        Scheme("fp8", "fp8", rows=None)
        if group == 0
        else Scheme("fp8", "fp8", read_group(settings, "group_size"))
    )


def _read_integers(settings: JsonSettings) -> Scheme:
    key = settings.spelling("packing_format", "backend")  # as older versions call it
    packing, less_one = PACKINGS[settings.choice(key, tuple(PACKINGS), "auto_round:auto_gptq")]
    if settings.count("act_bits", 16) < 16:
        raise settings.fault("act_bits", "16, as packed integers multiply 16-bit activations")
    if packing == "awq":
        read_bits(settings, "bits", 4)
    kind, group = read_integer_kind(settings, "bits"), read_group(settings, "group_size", 128)
    return Scheme(kind, packing, group, symmetric=settings.flag("sym", True), zeros_less_one=less_one)
