"""The weight formats with scales of their own, by the names that benchmarks and checks give them."""

from __future__ import annotations

from dataclasses import replace

from ...gpu.formats.base import WeightFormat
from ...gpu.formats.fp4 import MXFP4, NVFP4
from ...gpu.formats.fp8 import FP8
from ...gpu.formats.int8 import Int8Format
from ...models.checkpoint.quantization import Quantization
from ...models.config import ModelConfig

SCALED: dict[str, WeightFormat] = {
    "fp8": FP8,
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "int8-g64": Int8Format(64),  # larger groups have the same records
    "int8-g32": Int8Format(32),
}


def format_names(text: str) -> list[str]:
    names = list(SCALED) if text == "all" else [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(SCALED):
        raise ValueError(f"{text!r} is not all, or a list of some of {','.join(SCALED)}")
    return list(dict.fromkeys(names))


def in_format(config: ModelConfig, format: WeightFormat) -> ModelConfig:
    return replace(config, group_size=format.group_size, quantization=Quantization.of(format))
