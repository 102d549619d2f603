"""Each family's vision encoder against the `cpu` device's: on a card, two layers at their published sizes."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.selfcheck.error import rounding
from ...models.config import read_config
from ...models.layers import capacity_of
from ...models.vision.encoder import Encoder
from ...models.vision.synthetic import LARGE_TOWER, write_vision_checkpoint
from ...models.weights import open_weights
from ...server.engine.plan.planner import GPU_STEP_TOKENS
from .check import Target, require
from .shapes import half_types

ROUNDINGS = (
    10  # that a view's embeddings may be off by, as a share of their length. The emulator is off by 2.
)


def _tower(width: int, intermediate: int, heads: int, side: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": intermediate, "num_attention_heads": heads}
    return sizes | {"image_size": side}


# The family, its tower's kind, and for a card, the tower's sizes and the rest of the config's.
ENCODERS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "InternVL2-8B": ("internvl_chat", {}, _tower(1024, 4096, 16, 448), {}),
    "InternVL2-26B": ("internvl_chat", LARGE_TOWER, _tower(3200, 12800, 25, 448), {}),
    "MiniCPM-V 2.5": ("minicpmv", {}, _tower(1152, 4304, 16, 980), {"query_num": 96, "slice_config": {}}),
    "SmolVLM-256M": ("idefics3", {}, _tower(768, 3072, 12, 512), {"scale_factor": 4}),
}


def encoder_against_cpu(target: Target, name: str) -> str:
    family, kind, sizes, settings = ENCODERS[name]
    half, folder = half_types(target.driver.card)[-1], Path(tempfile.mkdtemp(dir=target.scratch))
    options = {"tower": kind | sizes, **settings} if target.on_gpu else {"tower": kind}
    config = read_config(write_vision_checkpoint(folder, family, dtype=half.name, **options))
    vision = config.vision
    assert vision
    capacity, weights = capacity_of(config, GPU_STEP_TOKENS, 1, 1), open_weights(folder, config)
    shape = (vision.side, vision.side + (0 if vision.fold else vision.patch), 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    wanted = Encoder(CpuDevice(capacity), config, weights).encode(pixels)

    device = KernelDevice(target.driver, half, capacity)
    device.matmuls.start(target.driver, [0])
    with device.scratch():
        encoder = Encoder(device, config, weights)
        launched = device.read(encoder.encode(pixels))
        encoder.encode(~pixels)
        require(encoder.capture(checked=False), "its graph cannot be captured")
        replayed = device.read(encoder.encode(pixels))
    require(np.array_equal(launched, replayed), "the same view gave other bits the second time")
    error = np.max(np.linalg.norm(launched - wanted, axis=1) / np.linalg.norm(wanted, axis=1)) / rounding(
        half
    )
    found = f"embeddings are within {error:.2g} roundings of the CPU's, and {ROUNDINGS} are allowed"
    require(error <= ROUNDINGS, found)
    return found
