"""The settings of compressed-tensors, which llm-compressor writes: a scheme for each group of targets."""

from __future__ import annotations

from collections.abc import Iterable

from ..json_file import JsonSettings
from ..scheme import Scheme
from .floats import fp4_scheme, read_block
from .integers import read_bits, read_group, read_integer_kind
from .rules import SchemeRule, SchemeRules, by_name, read_names, read_pattern

NAME = "compressed-tensors"
LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def read_compressed_tensors(settings: JsonSettings) -> SchemeRules:
    """`ignore` comes first, then a target that is a name, then patterns in sorted order, and last a class."""
    if settings.values.get("transform_config"):
        raise settings.fault("transform_config", "null")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    layout, groups = (
        settings.choice("format", (*LAYOUTS, "mixed-precision")),
        settings.section("config_groups"),
    )
    targets: dict[str, Scheme | None] = {}
    for group in map(groups.section, groups.values):
        own_layout = group.choice("format", (*LAYOUTS, "mixed-precision", "dense"), layout)
        scheme = _read_scheme(group, own_layout) if "weights" in group else None
        targets |= dict.fromkeys(read_names(group, "targets") or ["Linear"], scheme)
    if not any(targets.values()):
        raise settings.fault("config_groups", "one scheme or more for the weights")

    linear, embedding = targets.pop("Linear", None), targets.pop("Embedding", None)
    ignored = _rules(settings, "ignore", dict.fromkeys(read_names(settings, "ignore")))
    listed = (*ignored, *_rules(settings, "config_groups", targets))
    return SchemeRules(linear, listed, head=linear, embedding=embedding, whole_names=True)


def _rules(settings: JsonSettings, key: str, targets: dict[str, Scheme | None]) -> Iterable[SchemeRule]:
    yield from by_name(item for item in targets.items() if not item[0].startswith("re:"))
    for target in sorted(target for target in targets if target.startswith("re:")):
        yield SchemeRule(targets[target], patterns=(read_pattern(settings, key, target.removeprefix("re:")),))


def _read_scheme(group: JsonSettings, layout: str) -> Scheme:
    weights = group.section("weights")
    if "output_activations" in group:
        raise group.fault("output_activations", "null")
    integers = layout in ("pack-quantized", "int-quantized")
    if weights.choice("type", ("int",) if integers else ("int", "float"), "int") == "float":
        return _read_floats(weights)
    if layout not in ("pack-quantized", "int-quantized", "mixed-precision"):
        raise weights.fault("type", f"float, in the format {layout}")
    in_bytes = layout == "int-quantized" or (layout == "mixed-precision" and "input_activations" in group)
    return _read_w8a8(group) if in_bytes else _read_packed(group)


def _read_floats(weights: JsonSettings) -> Scheme:
    if not weights.flag("symmetric", True):
        raise weights.fault("symmetric", "true")
    weights.choice("actorder", ("false", "weight", "static"), "false")
    if read_bits(weights, "num_bits", 8, 4) == 4:
        strategy = weights.choice("strategy", ("tensor_group", "group"))
        return fp4_scheme(weights, "nvfp4" if strategy == "tensor_group" else "mxfp4", NAME)
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
    if strategy == "block":
        return read_block(weights, "block_structure", NAME)
    group = read_group(weights, "group_size") if strategy == "group" else None
    return Scheme("fp8", NAME, group, rows=None if strategy == "tensor" else 1)


def _read_packed(scheme: JsonSettings) -> Scheme:
    weights = scheme.section("weights")
    kind = read_integer_kind(weights, "num_bits")
    if "input_activations" in scheme:
        raise scheme.fault("input_activations", "null, as packed integers multiply 16-bit activations")
    grouped = weights.choice("strategy", ("group", "channel"), "group") == "group"
    group = read_group(weights, "group_size") if grouped else None
    order = weights.choice("actorder", ("false", "weight", "static", "group", "dynamic", "true"), "false")
    scattered = order in ("group", "dynamic", "true") and bool(group)
    return Scheme(kind, NAME, group, symmetric=weights.flag("symmetric", True), act_order=scattered)


def _read_w8a8(scheme: JsonSettings) -> Scheme:
    if "input_activations" not in scheme:
        raise scheme.fault("input_activations", "dynamic 8-bit ones, as int-quantized weights run as W8A8")
    weights, activations = scheme.section("weights"), scheme.section("input_activations")
    for side in (weights, activations):
        read_bits(side, "num_bits", 8)
        if not side.flag("symmetric", True):
            raise side.fault("symmetric", "true")
    weights.choice("strategy", ("channel", "tensor"), "tensor")
    activations.choice("type", ("int",), "int")
    if not activations.flag("dynamic", False):
        raise activations.fault("dynamic", "true")
    activations.choice("strategy", ("token",), "token")
    return Scheme("w8a8", NAME)
