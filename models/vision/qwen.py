"""The settings of Qwen3.5's encoder, which takes a whole image at its own shape.

Its dynamic resolution and its positions in three axes (M-RoPE) are Qwen2-VL's (Wang et al., 2024).
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ... import NybbleError
from ..checkpoint.json_file import MAX_BYTES, JsonSettings
from ..checkpoint.plain_file import open_plain, read_plain
from ..checkpoint.tensor_files import INDEX, SINGLE
from .config import PREPROCESSOR, DynamicResolution, EncoderConfig, read_tower
from .families import VISION_FAMILIES

# An image of 1920 x 1080 keeps its size. The tower's time grows with the square of this.
IMAGE_TOKENS, MAX_IMAGE_TOKENS = 2048, 16384
MIN_PIXELS, MAX_PIXELS = 256**2, 4096**2  # as published, for a folder that does not say
MAX_ASPECT = 200  # transformers takes nothing thinner


def read_qwen(folder: Path, written: JsonSettings, hidden: int) -> EncoderConfig | None:
    """None for a checkpoint of the language model alone."""
    if written.flag("language_model_only", False) or _lacks_tower(folder):
        return None
    section, images = written.section("vision_config"), read_image_processor(folder)
    tower = JsonSettings({**VISION_FAMILIES["qwen3_5"].tower_defaults, **section.values}, section.place)
    side = math.isqrt(learned := tower.count("num_position_embeddings", most=1 << 16))
    if side**2 != learned:
        raise tower.fault("num_position_embeddings", "a square number")
    if tower.count("out_hidden_size") != hidden:
        raise tower.fault("out_hidden_size", f"{hidden}, the language model's hidden_size")
    patch, fold = tower.count("patch_size", most=64), tower.count("spatial_merge_size", most=4)
    frames = tower.count("temporal_patch_size", most=8)
    for key, wanted in (("patch_size", patch), ("merge_size", fold), ("temporal_patch_size", frames)):
        if images.count(key, wanted) != wanted:
            raise images.fault(key, f"{wanted}, as in config.json")
    if not images.flag("do_resize", True):
        raise images.fault("do_resize", "true")

    size, rope = images.section("size"), tower.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    most = images.count("max_pixels", size.count(size.spelling("longest_edge", "max_pixels"), MAX_PIXELS))
    least = images.count("min_pixels", size.count(size.spelling("shortest_edge", "min_pixels"), MIN_PIXELS))
    base, sections = rope.positive("rope_theta", 10000), _read_sections(written.section("text_config"))
    sized = JsonSettings(tower.values | {"image_size": side * patch}, tower.place)
    dynamic = DynamicResolution(least, most, frames, base, sections)
    vision = replace(read_tower("qwen3_5", sized, images, hidden), fold=fold, dynamic=dynamic)
    return with_image_tokens(vision, IMAGE_TOKENS)


def with_image_tokens(vision: EncoderConfig, limit: int) -> EncoderConfig:
    """For images of up to `limit` tokens, or for the largest that the processor makes if that is less."""
    assert vision.dynamic
    if not 0 < limit <= MAX_IMAGE_TOKENS:
        raise NybbleError(f"--max-image-tokens is {limit}, expected 0 to {MAX_IMAGE_TOKENS}")
    least, most = (
        -(-n // vision.token_side**2) for n in (vision.dynamic.min_pixels, vision.dynamic.max_pixels)
    )
    # It passes its own bound where it rounds the sides of a small or a thin image up.
    thin = math.isqrt(MAX_ASPECT * most) + 1
    tokens = min(limit, max(most, thin, least + 2 * math.isqrt(MAX_ASPECT * least) + 2))
    return replace(vision, tokens=tokens, max_patches=tokens * vision.fold**2)


def read_image_processor(folder: Path) -> JsonSettings:
    """transformers 5 writes its settings into processor_config.json, and looks there first."""
    combined, own = folder / "processor_config.json", folder / PREPROCESSOR
    if combined.exists() and "image_processor" in (settings := JsonSettings.read(combined)):
        return settings.section("image_processor")
    return JsonSettings.read(own) if own.exists() else JsonSettings({}, f"{own}: ")


def _lacks_tower(folder: Path) -> bool:
    """Some quantizers drop it and keep its settings. A folder that lists no tensors is taken at its word."""
    with suppress(OSError, NybbleError):  # the weights' reader reports any fault
        if (folder / INDEX).exists():
            names = read_plain(folder / INDEX, MAX_BYTES)
        else:
            with open_plain(folder / SINGLE) as file:
                names = file.read(min(int.from_bytes(file.read(8), "little"), MAX_BYTES))
        return b"embed_tokens" in names and b"visual." not in names
    return False


def _read_sections(text: JsonSettings) -> tuple[int, int, int]:
    rope = text.section("rope_scaling" if "rope_scaling" in text else "rope_parameters")
    if not rope.flag("mrope_interleaved", True):
        raise rope.fault("mrope_interleaved", "true")
    given = rope.values.get("mrope_section") or [11, 11, 10]
    if not isinstance(given, list) or len(given) != 3 or any(type(n) is not int or n < 0 for n in given):
        raise rope.fault("mrope_section", "three counts of pairs: for time, rows and columns")
    return given[0], given[1], given[2]
