"""The settings of `fp8`, `mxfp4` and ModelOpt, whose weights are small floats.

How they would quantize activations and the KV cache is not read: we keep both as they are.
"""

from __future__ import annotations

from ....gpu.formats.int4 import GROUP_SIZES
from ..json_file import JsonSettings
from ..scheme import FP4_GROUPS, Kind, Scheme
from .integers import read_group
from .rules import SchemeRules, by_name, unquantized

E4M3_NAMES = ("e4m3", "float8_e4m3fn")
MODELOPT_BLOCKS = ("fp8_pb_wo", "fp8_pb", "fp8_block_scales")
MODELOPT_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token", *MODELOPT_BLOCKS, "mxfp8"), "fp8"),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), "nvfp4"),
    **dict.fromkeys(("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), "mxfp4"),
}


def read_fp8(settings: JsonSettings) -> SchemeRules:
    settings.choice("fmt", E4M3_NAMES, "e4m3")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    blocked = "weight_block_size" in settings
    scheme = read_block(settings, "weight_block_size", "fp8") if blocked else Scheme("fp8", "fp8", rows=None)
    return SchemeRules(scheme, (unquantized(settings, "modules_to_not_convert", "ignored_layers"),))


def read_mxfp4(settings: JsonSettings) -> SchemeRules:
    return SchemeRules(
        fp4_scheme(settings, "mxfp4", "mxfp4"), (unquantized(settings, "modules_to_not_convert"),)
    )


def read_modelopt(settings: JsonSettings) -> SchemeRules:
    """hf_quant_config.json has the settings under `quantization`, as has an older config.json."""
    settings = settings.section("quantization") if "quantization" in settings else settings
    if settings.choice("quant_algo", (*MODELOPT_KINDS, "mixed_precision")) != "mixed_precision":
        scheme = _modelopt_scheme(settings)
        return SchemeRules(scheme, (unquantized(settings, "exclude_modules", "ignore"),), head=scheme)
    if not (layers := settings.section("quantized_layers")).values:
        raise settings.fault("quantized_layers", "the quant_algo of each quantized module")
    return SchemeRules(
        None, tuple(by_name((name, _modelopt_scheme(layers.section(name))) for name in layers.values))
    )


def _modelopt_scheme(settings: JsonSettings) -> Scheme:
    algorithm = settings.choice("quant_algo", tuple(MODELOPT_KINDS))
    if (kind := MODELOPT_KINDS[algorithm]) != "fp8":
        return fp4_scheme(settings, kind, "modelopt")
    if algorithm in MODELOPT_BLOCKS:
        side = read_group(settings, "group_size", 128)
        return Scheme(kind, "modelopt", side, rows=side)
    return Scheme(
        kind, "modelopt", 32 if algorithm == "mxfp8" else None, rows=None if algorithm == "fp8" else 1
    )


def fp4_scheme(settings: JsonSettings, kind: Kind, packing: str) -> Scheme:
    if settings.count("group_size", group := FP4_GROUPS[kind]) != group:
        raise settings.fault("group_size", f"{group} in {kind.upper()}")
    return Scheme(kind, packing, group)


def read_block(settings: JsonSettings, key: str, packing: str) -> Scheme:
    """FP8 with a scale for each block. Older versions of compressed-tensors write "128x128"."""
    sides = settings.values.get(key)
    if isinstance(sides, str):
        sides = [side.isdecimal() and int(side[:9]) for side in sides.split("x")]
    whole = isinstance(sides, list) and all(type(side) is int and 0 < side < 1 << 24 for side in sides)
    if not (sides and whole) or len(sides) != 2 or sides[1] % min(GROUP_SIZES):
        raise settings.fault(key, f"[outputs, inputs], with inputs a multiple of {min(GROUP_SIZES)}")
    return Scheme("fp8", packing, sides[1], rows=sides[0])
