import json
import math

import numpy as np
import pytest

from nybble import NybbleError
from nybble.models.checkpoint.json_file import JsonSettings
from nybble.models.config import read_config
from nybble.models.rope import read_layer_rope, read_rope, rope_table
from nybble.tools.dev.synthetic.decoder import CONFIG
from support.oracle import rope_frequencies

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048}


def table_for(folder, settings, positions):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    attention = (config := read_config(folder)).attention_blocks[0]
    return rope_table(attention.rope, attention.head_size, positions, config.context)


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


def turns_of(table):
    return table[..., 0] + 1j * table[..., 1]


def test_longrope_has_a_table_of_short_factors_and_one_of_long_factors():
    short, long = np.linspace(1, 2, 24), np.linspace(1, 40, 24)
    scaling = {"type": "longrope", "short_factor": short.tolist(), "long_factor": long.tolist()}
    values = {"rope_scaling": scaling, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.75}
    rope = read_rope(JsonSettings(values, ""), 4096, 64, partial=True)
    tables = turns_of(rope_table(rope, 64, 100, 4096)).reshape(2, 100, 32)
    for table, factors in zip(tables, (short, long), strict=True):
        angles = np.outer(range(100), 1e4 ** -(np.arange(24) / 24) / factors)
        np.testing.assert_allclose(table[:, :24], 2**0.5 * np.exp(1j * angles), atol=2e-7)  # 4096 is 64²
        assert (table[:, 24:] == 1).all()


@pytest.mark.parametrize("factors", [None, [1] * 31, [1] * 31 + [0], [1] * 31 + ["2"]])
def test_longrope_needs_a_factor_for_each_pair(factors):
    scaling = {"type": "longrope", "short_factor": [1] * 32, "long_factor": factors}
    with pytest.raises(NybbleError, match="long_factor is"):
        read_rope(JsonSettings({"rope_scaling": scaling}, ""), 4096, 64, partial=False)


def test_proportional_rope_turns_the_first_pairs_at_the_whole_head_s_frequencies():
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6, "factor": 2}
    config = JsonSettings({"rope_parameters": {"full_attention": full}}, "")
    rope = read_layer_rope(config, "full_attention", 4096, 512)
    angles = np.outer(range(50), np.pad(1e6 ** -(np.arange(64) / 256) / 2, (0, 192)))
    np.testing.assert_allclose(turns_of(rope_table(rope, 512, 50, 4096)), np.exp(1j * angles), atol=2e-7)


def test_each_type_of_layer_has_its_own_settings_in_either_spelling():
    linear = {"rope_type": "linear", "factor": 8}
    old = {"rope_theta": 1e6, "rope_local_base_freq": 2e4, "rope_scaling": linear}
    new = {"full_attention": linear | {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 2e4}}
    for values in (old, {"rope_parameters": new}):
        full, sliding = (read_layer_rope(JsonSettings(values, ""), kind, 4096, 64) for kind in new)
        assert (full.base, full.factor, sliding.base, sliding.factor) == (1e6, 8, 2e4, 1)
    with pytest.raises(NybbleError, match="an object for each of full_attention"):
        read_layer_rope(JsonSettings({"rope_parameters": linear}, ""), "full_attention", 4096, 64)
