"""Each family's vision encoder against the `cpu` device's: on a card, two layers at their published sizes."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.formats.dense import DENSE
from ...gpu.selfcheck.error import rounding
from ...models.checkpoint.reader import open_weights
from ...models.config import read_config
from ...models.decoder import capacity_of
from ...models.vision.encoder import Encoder
from ...server.engine.startup.plan.planner import GPU_STEP_TOKENS
from ..dev.synthetic.vision import LARGE_TOWER, write_vision_checkpoint
from .check import Target, require
from .shapes import half_types

ROUNDINGS = 10  # that a tile's embeddings may be off by, as a share of their length. The emulator's are by 2.


@dataclass(frozen=True, slots=True)
class Published:
    """A published model's sizes. The language model's width decides the connector's."""

    family: str
    width: int
    intermediate: int
    heads: int
    side: int
    language_width: int
    tower_kind: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def options(self) -> dict[str, Any]:
        """For `write_vision_checkpoint`. The language model is never run, so all else about it is tiny."""
        tower = {
            **self.tower_kind,
            "hidden_size": self.width,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "image_size": self.side,
        }
        language = {"hidden_size": self.language_width, "head_dim": 64, "num_hidden_layers": 1}
        return {"tower": tower, "language": language, **self.settings}


ENCODERS = {
    "InternVL2-8B": Published("internvl_chat", 1024, 4096, 16, 448, 4096),
    "InternVL2-26B": Published("internvl_chat", 3200, 12800, 25, 448, 6144, LARGE_TOWER),
    "MiniCPM-V 2.5": Published(
        "minicpmv", 1152, 4304, 16, 980, 4096, settings={"query_num": 96, "slice_config": {}}
    ),
    "SmolVLM-256M": Published("idefics3", 768, 3072, 12, 512, 576, settings={"scale_factor": 4}),
}


def encoder_against_cpu(target: Target, name: str) -> str:
    model = ENCODERS[name]
    half, folder = half_types(target.driver.card)[-1], Path(tempfile.mkdtemp(dir=target.scratch))
    options = model.options() if target.on_gpu else {"tower": model.tower_kind}
    config = read_config(write_vision_checkpoint(folder, model.family, dtype=half.name, **options))
    vision = config.vision
    assert vision
    capacity, weights = capacity_of(config, GPU_STEP_TOKENS, 1, 1), open_weights(folder, config)
    shape = (vision.side, vision.side + (0 if vision.fold else vision.patch), 3)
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
    shares = np.linalg.norm(launched - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    error = shares.max() / rounding(half)
    found = f"embeddings are within {error:.2g} roundings of the CPU's, and {ROUNDINGS} are allowed"
    require(error <= ROUNDINGS, found)
    return found
