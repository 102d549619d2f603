"""Qwen3.5's configs, tensor names and shards. test_families.py serves each of its four forms."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.cpu.device import CpuDevice
from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.scheme import Scheme
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.sharding import split_model, whole
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import quantized
from support import oracle
from support.blocks import by_role
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error

BODY = "model.language_model."


@pytest.fixture
def read(tmp_path):
    def read(model_type="qwen3_5", outer=(), **settings):
        written = {"model_type": model_type, "text_config": settings, **dict(outer)}
        (tmp_path / "config.json").write_text(json.dumps(written))
        return read_config(tmp_path)

    return read


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def load(folder):
    return open_weights(folder, read_config(folder))


@pytest.mark.parametrize(
    ("name", "sizes"), [("qwen3_5", (32, 4096, 4, 0)), ("qwen3_5_moe", (40, 2048, 2, 256))]
)
def test_an_empty_config_has_the_defaults_of_transformers(read, name, sizes):
    config = read(name)
    attention, delta_net, mlp = config.layers[3][0], *config.layers[0]
    assert (len(config.layers), config.hidden, len(attention.kv_heads), len(mlp.experts)) == sizes
    assert (len(attention.heads), attention.head_size, attention.rope.pairs) == (16, 256, 32)
    assert (len(delta_net.key_heads), len(delta_net.value_heads)) == (16, 32)
    assert len(config.delta_net_blocks) == 3 * len(config.attention_blocks)
    assert config.is_recurrent and not config.tied_embeddings


def test_settings_are_found_in_the_section_or_beside_it(read):
    assert read(tie_word_embeddings=True).tied_embeddings
    assert read(outer={"tie_word_embeddings": True}).tied_embeddings
    assert read(dtype="float16", outer={"torch_dtype": "bfloat16"}).dtype == "bfloat16"
    assert read(outer={"eos_token_id": 7}).stop_ids == (7,)
    assert read(outer={"text_config": None, "rope_theta": 5e6}).attention_blocks[0].rope.base == 5e6
    kinds = ["full_attention", "linear_attention"]
    config = read(num_hidden_layers=2, layer_types=kinds, full_attention_interval=2)
    assert config.layers[0][0] in config.attention_blocks and config.layers[1][0] in config.delta_net_blocks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"linear_key_head_dim": 64}, "text_config.linear_key_head_dim is 64, expected 128"),
        ({"linear_value_head_dim": 256}, "linear_value_head_dim is 256, expected 128"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim is 3, expected 4"),
        ({"linear_num_key_heads": 5}, "linear_num_key_heads is 5, expected a divisor"),
        ({"linear_num_value_heads": 1 << 30}, "linear_num_value_heads .* expected at most 1024"),
        ({"attn_output_gate": False}, "attn_output_gate is false, expected true"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type .* expected silu or swish"),
        ({"head_dim": 96}, "head_dim is 96, expected 64 or 128 or 256"),
        ({"num_hidden_layers": 3}, "full_attention_interval .* full attention in at least one of the 3"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types .* linear_attention or full_attention"),
    ],
)
def test_other_maths_is_refused(read, settings, message):
    with pytest.raises(NybbleError, match=message):
        read(**settings)


@pytest.mark.parametrize(
    ("model_type", "body", "tower"),
    [
        ("qwen3_5", BODY, "model.visual."),
        ("qwen3_5", f"{BODY}language_model.language_model.", f"{BODY}visual."),
        ("qwen3_5_text", "model.", "model.visual."),
        ("qwen3_5_text", BODY, "model.visual."),
    ],
)
def test_names_as_transformers_saves_them_load_quietly(tmp_path, caplog, model_type, body, tower):
    folder = write_checkpoint(tmp_path, model_type=model_type, draft_layer=True)
    wanted, own = load(folder).layer(0)[0].parameters["a_log"].copy(), read_config(folder).names.body
    rewrite(folder, lambda tensors: {name.replace(own, body): each for name, each in tensors.items()})
    rewrite(folder, lambda tensors: tensors | {f"{tower}pos_embed.weight": np.ones((4, 8), np.float16)})
    assert np.array_equal(load(folder).layer(0)[0].parameters["a_log"], wanted)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("conv1d.weight", np.ones((1024, 4, 1), np.float16), r"conv1d.weight has shape \[1024, 4, 1\]"),
        ("dt_bias", np.full(4, np.nan, np.float16), "dt_bias holds nan"),
        ("conv1d.bias", np.ones(1024, np.float16), "conv1d.bias, .* has no place"),
    ],
)
def test_a_bad_tensor_of_the_delta_net_is_named(tmp_path, name, values, message):
    folder = write_checkpoint(tmp_path, model_type="qwen3_5")
    rewrite(folder, lambda tensors: tensors | {f"{BODY}layers.0.linear_attn.{name}": values})
    with pytest.raises(NybbleError, match=message):
        load(folder).layer(0)


def test_a_rank_takes_a_few_rows_of_a_packed_gate(tmp_path):
    folder = write_checkpoint(tmp_path, model_type="qwen3_5", group_size=32, linear_num_value_heads=8)
    name, how = f"{BODY}layers.0.linear_attn.in_proj_a", Scheme("int4", "awq", 32, symmetric=False)

    def pack(tensors):
        parts = quantized(name, tensors.pop(f"{name}.weight").astype(np.float32), how, seed=0)
        return tensors | {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}

    rewrite(folder, pack)
    weights = load(folder)
    rows = [by_role(weights.layer(0, shard)).delta_a.values for shard in split_model(weights.config, 2)]
    assert np.array_equal(np.vstack(rows), oracle.matrix(load_file(folder / "model.safetensors"), name))


@pytest.mark.parametrize("ranks", [1, 3])
def test_biases_yarn_and_stacked_experts_on_ranks_that_share_a_key_head(tmp_path, ranks):
    """Three ranks have 2, 1 and 3 of the six value heads."""
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "rope_theta": 100}
    settings = {"num_attention_heads": 3, "head_dim": 256, "attention_bias": True, "rope_parameters": rope}
    settings |= {"num_experts": 15, "num_experts_per_tok": 10, "moe_intermediate_size": 24}
    folder = write_checkpoint(tmp_path, model_type="qwen3_5_moe", linear_num_value_heads=6, **settings)

    def stack(tensors):
        for stem in (f"{BODY}layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{stem}.{n}.{role}_proj.weight") for n in range(15)])
                for role in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.gate_up_proj": np.hstack([gate, up]), f"{stem}.down_proj": down}
        return tensors

    rewrite(folder, stack)
    with on_ranks(folder, ranks, step_tokens=32, **NUMPY) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(70, 3)) < 1e-4


def test_gates_take_no_operations_of_their_own(tmp_path):
    weights = load(write_checkpoint(tmp_path, model_type="qwen3_5_moe"))
    device = CpuDevice(capacity_of(weights.config, rows=1, slots=1, samples=1))
    calls = Decoder(device, LoadedModel(device, weights, whole(weights.config))).trace(1)
    experts = ["matmul"] * 3 + ["route", "matmul_experts", "matmul_experts", "combine"]
    linear, full = ["matmul", "matmul", "delta_net", "matmul"], ["matmul", "attend", "matmul"]
    assert [call.operation for call in calls] == ["gather", *linear, *experts, *full, *experts, "matmul"]
