"""How a checkpoint says that it is quantized."""

from __future__ import annotations

from pathlib import Path

from .. import NybbleError
from ..gpu.weights import GROUP_SIZES
from .json_file import Settings

# Before config.json had a section for it, each tool wrote a file of its own, which named no method.
SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}


def read_group_size(folder: Path, config: Settings) -> int | None:
    """The group size of an AWQ checkpoint, or None if it is not quantized. Any other format is refused."""
    settings = _find_settings(folder, config)
    if settings is None:
        return None
    settings.choice("quant_method", ("awq",))
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    if str(settings.values.get("backend")).lower() == "llm-awq":
        raise settings.fault("backend", "autoawq, which packs its weights differently")
    if settings.count(key := settings.spelling("bits", "w_bit"), 4) != 4:
        raise settings.fault(key, "4")
    if not settings.flag("zero_point", True):
        raise settings.fault("zero_point", "true")
    key = settings.spelling("group_size", "q_group_size")
    if key in settings and settings.values[key] not in GROUP_SIZES:
        raise settings.fault(key, " or ".join(map(str, GROUP_SIZES)))
    return settings.count(key, 128)


def _find_settings(folder: Path, config: Settings) -> Settings | None:
    section = config.section(config.spelling("quantization_config", "compression_config"))
    if section.values:
        return section
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = Settings.read(folder / name)
            return Settings({"quant_method": method} | side.values, side.place)
    return None


def count_groups(name: str, outputs: int, inputs: int, group_size: int) -> int:
    """The groups along the inputs of an AWQ layer, which has no way to store a partial group or word."""
    if inputs % group_size:
        raise NybbleError(f"{name} has {inputs} inputs, expected a multiple of the group size, {group_size}")
    if outputs % 8:
        raise NybbleError(f"{name} has {outputs} outputs, expected a multiple of 8 in an AWQ layer")
    return inputs // group_size
