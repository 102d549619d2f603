"""Each family's vision encoder against the `cpu` device's: on a GPU, two layers at their published sizes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...gpu.backend import GPU
from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.formats.dense import DENSE
from ...gpu.selfcheck.error import rounding
from ...models.checkpoint.reader import open_weights
from ...models.config import read_config
from ...models.decoder import capacity_of
from ...models.vision.encoder import Encoder
from ..dev.synthetic.vision import LARGE_TOWER, write_vision_checkpoint
from .check import Target, require
from .shapes import half_types

ROUNDINGS = 10  # the relative error allowed in a tile's embeddings. The emulator's is 2.
# The family, the encoder's sizes, the language model's hidden size (the projector's output), and other keys.
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "image_size")
ENCODERS: dict[str, tuple[str, tuple[int, ...], int, dict[str, Any]]] = {
    "InternVL2-8B": ("internvl_chat", (1024, 4096, 16, 448), 4096, {}),
    "InternVL2-26B": ("internvl_chat", (3200, 12800, 25, 448), 6144, {"tower": LARGE_TOWER}),
    "MiniCPM-V 2.5": ("minicpmv", (1152, 4304, 16, 980), 4096, {"query_num": 96, "slice_config": {}}),
    "SmolVLM-256M": ("idefics3", (768, 3072, 12, 512), 576, {"scale_factor": 4}),
    "Qwen3.6-27B": ("qwen3_5", (1152, 4304, 16, 768), 5120, {}),
}


def encoder_against_cpu(target: Target, name: str) -> str:
    family, sizes, hidden, settings = ENCODERS[name]
    half, folder = half_types(target.driver.card)[-1], target.new_folder()
    options = {"tower": settings.get("tower", {})}
    if target.on_gpu:  # the language model never runs, so the rest of it stays tiny
        language = {"hidden_size": hidden, "head_dim": 64, "num_hidden_layers": 1}
        tower = options["tower"] | dict(zip(SIZES, sizes, strict=True))
        if family == "qwen3_5":
            tower |= {"patch_size": 16, "num_position_embeddings": (tower["image_size"] // 16) ** 2}
        options = settings | {"tower": tower, "language": language}
    if family == "qwen3_5":  # with no delta net, which would keep the older cards from this check
        options["language"] = options.get("language", {}) | {"full_attention_interval": 1}
    config = read_config(write_vision_checkpoint(folder, family, dtype=half.name, **options))
    vision = config.vision
    assert vision
    capacity, weights = capacity_of(config, GPU.step_tokens, 1, 1), open_weights(folder, config)
    shape = (vision.side, vision.side + (0 if vision.fold else vision.patch), 3)
    if vision.dynamic:
        shape = (vision.side // 3, 4 * vision.side // 3, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    wanted = Encoder(CpuDevice(capacity), config, weights).encode(pixels)

    device = KernelDevice(target.driver, half, capacity)
    device.matmuls.start(target.driver, [DENSE])
    with device.scratch():
        encoder = Encoder(device, config, weights)
        launched = device.read(encoder.encode(pixels))
        encoder.encode(~pixels)
        require(encoder.capture(checked=False), "its graph cannot be captured")
        replayed = device.read(encoder.encode(pixels))
    require(np.array_equal(launched, replayed), "the same tile gave other bits the second time")
    relative = np.linalg.norm(launched - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    error = relative.max() / rounding(half)
    found = f"embeddings are within {error:.2g} roundings of the CPU's, and {ROUNDINGS} are allowed"
    require(error <= ROUNDINGS, found)
    return found
