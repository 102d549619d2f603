"""Latent attention's configs, formats, shards and cache. test_families.py serves each family."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.formats.dense import DenseFormat
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.sharding import whole
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error

ATTENTION = "model.layers.0.self_attn"
YARN = {
    "type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 64,
    "mscale": 0.6,
    "mscale_all_dim": 1.1,
}
exhaustive = pytest.mark.exhaustive


def write(folder, **settings):
    """One layer, which has a plain MLP."""
    return write_checkpoint(folder, model_type="deepseek_v3", num_hidden_layers=1, **settings)


def rewrite(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    change(tensors)
    save_file(tensors, path)


def read(folder, name="deepseek_v3", **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": name, **settings}))
    return read_config(folder)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("deepseek_v3", (61, 58, 128, 1536, 128, 128)), ("glm4_moe_lite", (47, 46, 20, 768, 192, 256))],
)
def test_an_empty_config_has_the_defaults_of_transformers(tmp_path, name, sizes):
    config = read(tmp_path, name)
    own, sparse = config.attention_blocks[0], sum(bool(mlp.experts) for _, mlp in config.layers)
    assert (
        len(config.layers),
        sparse,
        len(own.heads),
        own.query_rank,
        own.plain_size,
        own.value_size,
    ) == sizes
    assert [own.page_bytes(bits, np.dtype(np.float16)) / 64 for bits in (16, 8, 4)] == [1152, 644, 388]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_lora_rank": 256}, "kv_lora_rank is 256, expected 512"),
        ({"qk_rope_head_dim": 128}, "qk_rope_head_dim is 128, expected 64"),
        ({"qk_nope_head_dim": 100}, "qk_nope_head_dim is 100, expected a multiple of 16"),
        ({"v_head_dim": 1024}, "v_head_dim is 1024, expected at most 512"),
        ({"q_lora_rank": 8192}, "q_lora_rank is 8192, expected at most 7168"),
        ({"sliding_window": 100}, "sliding_window is 100, expected null"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "mscale_all_dim is 1.1, expected 0 with linear"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5, expected 1"),
    ],
)
def test_other_maths_is_refused(tmp_path, settings, message):
    with pytest.raises(NybbleError, match=message):
        read(tmp_path, **settings)


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}, 1),
        ({"q_lora_rank": 48, "rope_scaling": YARN, "attention_bias": True, "v_head_dim": 48}, 2),
    ],
)
def test_each_setting_against_the_expanded_form(tmp_path, settings, ranks):
    folder = write(tmp_path, num_attention_heads=3, **settings)
    with on_ranks(folder, ranks, step_tokens=32, **NUMPY) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(70, 3)) < 1e-4


@pytest.mark.parametrize(
    ("format", "options", "allowed"),
    [
        *((format, NUMPY, 1e-4) for format in ("awq", "gptq-act-order", "fp8", "nvfp4")),
        pytest.param("fp8", {"device": "emulator"}, 0.03, marks=exhaustive),
        pytest.param("awq", {"device": "emulator", "batch_invariant": True}, 0.03, marks=exhaustive),
        ("fp8", {}, 0.015),
    ],
)
def test_every_matrix_may_be_quantized(tmp_path, format, options, allowed):
    """kv_a's 576 rows end in half an FP8 block."""
    folder = write(tmp_path, quantization_config={**FORMATS, **SCALED_FORMATS}[format], packed_roles=["kv_b"])
    stored = open_weights(folder, read_config(folder)).metadata().stored
    assert (
        stored[f"{ATTENTION}.kv_b_proj"].format
        == stored[f"{ATTENTION}.o_proj"].format
        != DenseFormat("float16")
    )
    with on_ranks(folder, 1, step_tokens=16, **options) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(20, 3)) < allowed


def with_uneven_gains(tensors):
    """The same function, from latents whose channels differ widely in size."""
    sizes = 2.0 ** np.random.default_rng(0).integers(-4, 5, 512)
    tensors[f"{ATTENTION}.kv_a_layernorm.weight"] *= sizes.astype(np.float16)
    tensors[f"{ATTENTION}.kv_b_proj.weight"] /= sizes.astype(np.float16)


@pytest.mark.parametrize(
    ("cache", "options", "allowed"),
    [
        ("int8", NUMPY, 0.12),
        ("int4", {}, 2),
        pytest.param("int4", {"device": "emulator"}, 2, marks=exhaustive),
    ],
)
def test_a_packed_cache_evens_out_the_latent_s_channels(tmp_path, cache, options, allowed):
    rewrite(folder := write(tmp_path), with_uneven_gains)
    with on_ranks(folder, 1, kv_cache=cache, **options) as (runner, _):
        assert runner.kv_bits == [int(cache[-1])]
        assert allowed / 20 < worst_error(runner, folder, prompt_lengths=(70,)) < allowed


def test_a_layer_with_sharp_scores_keeps_more_bits(tmp_path):
    rewrite(folder := write(tmp_path), lambda own: own[f"{ATTENTION}.q_b_proj.weight"].__imul__(12))
    with on_ranks(folder, 1, kv_cache="int4", **NUMPY) as (runner, _):
        assert runner.kv_bits == [8]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("bias", np.ones(256, np.float32), "kv_b_proj has a bias"),
        ("weight", np.full((256, 512), 1e5, np.float32), "kv_b_proj holds a value past float16's"),
    ],
)
def test_what_cannot_be_absorbed_is_named(tmp_path, name, values, message):
    rewrite(folder := write(tmp_path), lambda own: own.update({f"{ATTENTION}.kv_b_proj.{name}": values}))
    with pytest.raises(NybbleError, match=message), on_ranks(folder, 1):
        pass


def test_a_draft_layer_is_skipped_and_a_layer_has_seven_operations(tmp_path):
    draft = {"model.layers.1.eh_proj.weight": np.ones((8, 8), np.float16)}
    rewrite(folder := write(tmp_path), lambda own: own.update(draft))
    weights = open_weights(folder, read_config(folder))
    device = CpuDevice(capacity_of(weights.config, rows=1, slots=1, samples=1))
    calls = Decoder(device, LoadedModel(device, weights, whole(weights.config))).trace(1)
    attention = ["matmul"] * 3 + ["matmul_heads", "attend_latent", "matmul_heads", "matmul"]
    assert [call.operation for call in calls] == ["gather", *attention, *["matmul"] * 3]
