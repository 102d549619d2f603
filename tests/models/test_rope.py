import json
import math

import numpy as np
import pytest

from nybble.models.config import read_config
from nybble.models.rope import rope_table
from nybble.tools.dev.synthetic.decoder import CONFIG
from support.oracle import rope_frequencies

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}


def table_for(folder, settings, positions):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    attention = (config := read_config(folder)).attention_blocks[0]
    return rope_table(attention.rope, attention.stored_head_size, positions, config.context)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.5},
        {"type": "dynamic", "factor": 2},
        LLAMA3,
        LLAMA3 | {"original_max_position_embeddings": 256},
        YARN,
        YARN | {"original_max_position_embeddings": 64},
        YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2, "attention_factor": 1.5},
    ],
)
def test_the_table_matches_the_equations_past_the_original_context(tmp_path, size, scaling):
    settings = {"head_dim": size, "rope_theta": 5e5, "rope_scaling": scaling}
    table = table_for(tmp_path, settings, 3000)
    frequencies, gain = rope_frequencies(CONFIG | settings, size)
    assert table.dtype == np.float32 and table.shape == (3000, size // 2, 2)
    wanted = gain * np.exp(1j * np.outer(range(3000), frequencies))
    np.testing.assert_allclose(table[..., 0] + 1j * table[..., 1], wanted, atol=2e-7)


@pytest.mark.parametrize(
    ("changes", "gain"),
    [
        ({}, 1.138629),  # 1 + ln(4) / 10
        ({"mscale": 0.7}, 1.138629),  # it counts only beside mscale_all_dim
        ({"mscale": 1, "mscale_all_dim": 1}, 1),
        ({"mscale": 2, "mscale_all_dim": 1}, 1.277259 / 1.138629),
        ({"factor": None, "original_max_position_embeddings": 512}, 1.069315),  # 1024 / 512
        ({"factor": 0.5}, 1),
    ],
)
def test_yarn_scales_cos_and_sin(tmp_path, changes, gain):
    table = table_for(tmp_path, {"rope_scaling": YARN | changes}, 3)
    np.testing.assert_allclose(np.hypot(table[..., 0], table[..., 1]), gain, rtol=1e-6)


def test_llama3_with_no_blend_is_a_step(tmp_path):
    table = table_for(tmp_path, {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, 2)
    plain = 1e4 ** -(np.arange(32) / 32)
    wanted = np.where(2 * math.pi / plain > 1024, plain / 8, plain)
    np.testing.assert_allclose(table[1, :, 1], np.sin(wanted), rtol=1e-6)


def test_far_positions_keep_their_precision(tmp_path):
    angle = 60_000 * 1e4 ** (-1 / 32)
    assert table_for(tmp_path, {}, 60_001)[-1, 1] == pytest.approx(
        [math.cos(angle), math.sin(angle)], abs=1e-7
    )
