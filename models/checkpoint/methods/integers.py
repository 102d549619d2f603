"""The settings of AWQ, GPTQ and SmoothQuant, whose weights are integers."""

from __future__ import annotations

from ....gpu.formats.int4 import GROUP_SIZES
from ..json_file import JsonSettings
from ..scheme import Kind, Scheme
from .rules import SchemeRule, SchemeRules, read_pattern, unquantized


def read_awq(settings: JsonSettings) -> SchemeRules:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    if str(settings.values.get("backend")).lower() == "llm-awq":
        raise settings.fault("backend", "autoawq, which packs its weights differently")
    read_bits(settings, settings.spelling("bits", "w_bit"), 4)
    if not settings.flag("zero_point", True):
        raise settings.fault("zero_point", "true")
    group = read_group(settings, settings.spelling("group_size", "q_group_size"), 128)
    return SchemeRules(
        Scheme("int4", "awq", group, symmetric=False), (unquantized(settings, "modules_to_not_convert"),)
    )


def read_gptq(settings: JsonSettings) -> SchemeRules:
    """In `dynamic`, a pattern after -: leaves modules out, and any other overrides their settings."""
    usual, dynamic, rules = _gptq_scheme(settings), settings.section("dynamic"), []
    for key in dynamic.values:
        scheme = None if key.startswith("-:") else _gptq_scheme(overridden(settings, dynamic.section(key)))
        pattern = read_pattern(settings, "dynamic", key.removeprefix("-:").removeprefix("+:"))
        rules.append(SchemeRule(scheme, patterns=(pattern,)))
    return SchemeRules(usual, tuple(rules), head=usual if settings.flag("lm_head", False) else None)


def read_smooth_quant(settings: JsonSettings) -> SchemeRules:
    settings.choice("quant_dtype", ("int8", "torch.int8"), "int8")
    return SchemeRules(Scheme("w8a8", "smooth_quant"))


def _gptq_scheme(settings: JsonSettings) -> Scheme:
    kind = read_integer_kind(settings, "bits")
    version = settings.choice(settings.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
    if settings.flag("is_marlin_format", False):
        raise settings.fault("is_marlin_format", "false")
    group = read_group(settings, "group_size", 128)
    # Static groups are fixed before the inputs are sorted, and one group cannot be scattered.
    scattered = settings.flag("desc_act", False) and not settings.flag("static_groups", False) and bool(group)
    symmetric = settings.flag("sym", True)
    return Scheme(
        kind, "gptq", group, symmetric=symmetric, act_order=scattered, zeros_less_one=version == "gptq"
    )


def overridden(settings: JsonSettings, own: JsonSettings) -> JsonSettings:
    """A module's own settings over the model's. A fault then names the module."""
    given = {key: value for key, value in own.values.items() if key in own}
    return JsonSettings(settings.values | given, own.place)


def read_bits(settings: JsonSettings, key: str, *allowed: int) -> int:
    if (bits := settings.count(key, allowed[0])) not in allowed:
        raise settings.fault(key, " or ".join(map(str, allowed)))
    return bits


def read_integer_kind(settings: JsonSettings, key: str) -> Kind:
    return "int4" if read_bits(settings, key, 4, 8) == 4 else "int8"


def read_group(settings: JsonSettings, key: str, default: int | None = None) -> int | None:
    if settings.values.get(key) == -1:
        return None
    if (group := settings.count(key, default)) % min(GROUP_SIZES):
        raise settings.fault(key, f"a multiple of {min(GROUP_SIZES)}, or -1 for one group")
    return group
