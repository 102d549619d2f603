"""Tiny vision models, and for each a prompt with images. vision_answers/ has their log-probabilities."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nybble.models.config import read_config
from nybble.tools.dev.synthetic.vision import LARGE_TOWER, write_vision_checkpoint

ANSWERS = Path(__file__).parent / "vision_answers" / "answers.json"
PLACEHOLDER = 318  # stands in the prompt for each embedding


@dataclass(frozen=True)
class Case:
    family: str
    sizes: tuple  # the height and width of each tile
    options: dict = field(default_factory=dict)

    def write(self, folder):
        return write_vision_checkpoint(folder, self.family, **self.options)

    def tiles(self, seed=0):
        rng = np.random.default_rng(seed)
        return [rng.integers(0, 256, (*size, 3), np.uint8) for size in self.sizes]

    def prompt(self, folder):
        """The ids, and where each tile starts and stops."""
        rng, vision = np.random.default_rng(1), read_config(folder).vision
        ids, bounds = [], []
        for height, width in self.sizes:
            tokens = height * width // vision.token_side**2 if vision.dynamic else vision.tokens
            ids += rng.integers(0, 256, 3).tolist()
            bounds.append((len(ids), len(ids) + tokens))
            ids += [PLACEHOLDER] * tokens
        return ids + rng.integers(0, 256, 8).tolist(), bounds


TILES = ((56, 56),) * 2
CASES = {
    "internvl-internlm2": Case("internvl_chat", TILES),
    "internvl-large-llama": Case(
        "internvl_chat", TILES, {"tower": LARGE_TOWER, "language": {"model_type": "llama"}}
    ),
    "internvl-first-version-qwen2": Case(
        "internvl_chat",
        TILES,
        {
            "tower": {"num_hidden_layers": 3, "qk_normalization": True},
            "language": {"model_type": "qwen2"},
            "ps_version": "v1",
            "select_layer": -2,
        },
    ),
    # Its publisher pads the tiles of a batch and attends to the padding, so these have one length.
    "minicpmv": Case("minicpmv", ((42, 70), (70, 42)), {"language": {"hidden_size": 256}}),
    "minicpmv-tile-by-tile": Case(
        "minicpmv",
        ((56, 84), (14, 70)),
        {"tower": {"hidden_size": 128}, "batch_vision_input": False, "drop_vision_last_layer": True},
    ),
    "idefics3": Case("idefics3", ((64, 64),) * 2),
    # One is finer than the learned grid across, and coarser down. The other is a single column of tokens.
    "qwen3_5": Case("qwen3_5", ((16, 40), (24, 8))),
}
