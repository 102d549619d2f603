"""gpt-oss's config, and its stacks. The oracle reads the same experts stored one by one."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.formats.fp4 import MXFP4
from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.stored_tensor import StoredTensor
from nybble.models.config import read_config
from nybble.models.sharding import split_model
from nybble.quant.weights.survey import refuse_quantized
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.ranks import BACKENDS, on_ranks
from support.scoring import worst_error

KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
IN_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}}
SIZES = {"hidden_size": 192, "intermediate_size": 96, "head_dim": 64, "num_hidden_layers": 1}


@pytest.fixture
def read(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss", **settings}))
        return read_config(tmp_path)

    return read


def stacked(tensors):
    """As they are published: gate's outputs alternate with up's, and floats have their inputs first."""
    stem = "model.layers.0.mlp.experts"
    found = {name: tensor for name, tensor in tensors.items() if not name.startswith(stem)}
    for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        for suffix, ours in {
            "": "weight",
            "_bias": "bias",
            "_blocks": "weight_packed",
            "_scales": "weight_scale",
        }.items():
            if f"{stem}.0.down_proj.{ours}" in tensors:
                own = np.stack(
                    [
                        np.stack([tensors[f"{stem}.{n}.{part}_proj.{ours}"] for part in parts], 1)
                        for n in range(4)
                    ]
                )
                own = own.reshape(4, -1, *own.shape[3:])
                own = own.reshape(*own.shape[:2], -1, 16) if suffix == "_blocks" else own
                found[f"{stem}.{stack}{suffix}"] = np.ascontiguousarray(own if suffix else own.swapaxes(1, 2))
    return found


def write_pair(place, **settings):
    """Some of the experts' biases take them past the clamps."""
    plain, stack = (write_checkpoint(place / name, model_type="gpt_oss", **SIZES | settings) for name in "ab")
    tensors = load_file(plain / "model.safetensors")
    for name in tensors:
        if name.endswith(("gate_proj.bias", "up_proj.bias")):
            tensors[name][::12] *= 30
    save_file(tensors, plain / "model.safetensors")
    save_file(stacked(tensors), stack / "model.safetensors")
    return plain, stack


@pytest.mark.parametrize(
    ("settings", "backend", "tp", "bound"),
    [
        ({}, "numpy", 1, 1e-4),
        (IN_MXFP4, "numpy", 2, 1e-4),  # the down bias counts once
        (IN_MXFP4, "cpu", 1, 0.01),
        pytest.param(IN_MXFP4, "emulator", 1, 0.05, marks=pytest.mark.exhaustive),
    ],
)
def test_the_published_stacks_match_the_oracle(tmp_path, settings, backend, tp, bound):
    plain, stack = write_pair(tmp_path, **settings)
    with on_ranks(stack, tp, **BACKENDS[backend], step_tokens=32) as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(40, 2)) < bound


def test_an_empty_config_has_the_defaults_of_transformers(read):
    config = read()
    (windowed, moe), (full, _) = config.layers[:2]
    assert (len(config.layers), config.hidden, config.context, config.dtype) == (36, 2880, 131072, "bfloat16")
    assert (windowed.window, full.window, full.sinks, full.biases) == (128, None, True, set("qkvo"))
    assert (full.rope.kind, full.rope.factor, full.rope.original_context) == ("yarn", 32, 4096)
    assert (moe.count, moe.top_k, len(moe.expert.channels)) == (128, 4, 2880)
    assert read(rope_parameters={"rope_type": "default"}).layers[0][0].rope.kind == "default"


@pytest.mark.parametrize("key", ["swiglu_limit", "swiglu_alpha"])
def test_another_clamp_is_refused(read, key):
    with pytest.raises(NybbleError, match=f"{key} is 5, expected"):
        read(**{key: 5})


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_are_cut_between_mxfp4s_groups(read, ranks):
    own = [shard.config.layers[0][1].expert.channels for shard in split_model(read(**IN_MXFP4), ranks)]
    assert [channel for channels in own for channel in channels] == list(range(2880))
    assert all(channels.start % MXFP4.group_size == 0 for channels in own)


def test_the_experts_stay_packed_and_are_not_quantized_again(tmp_path):
    _, stack = write_pair(tmp_path, **IN_MXFP4)
    experts = open_weights(stack, read_config(stack)).layer(0)[1].experts
    assert {weight.format for expert in experts for weight in expert.values()} == {MXFP4}
    with pytest.raises(NybbleError, match="already quantized, by mxfp4: serve it as it is"):
        refuse_quantized(stack)


def test_a_stack_with_its_outputs_first_or_no_bias_is_named(tmp_path):
    _, stack = write_pair(tmp_path)
    tensors, name = load_file(stack / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    faults = {
        f"{name} has shape [4, 192, 96], the config needs [4, 96, 192]": tensors
        | {name: tensors[name].swapaxes(1, 2).copy()},
        f"{name}_bias is missing": {key: each for key, each in tensors.items() if key != f"{name}_bias"},
    }
    for message, changed in faults.items():
        save_file(changed, stack / "model.safetensors")
        with pytest.raises(NybbleError, match=re.escape(message)):
            open_weights(stack, read_config(stack))


def test_alternate_rows_are_read_ahead_to_their_last(tmp_path):
    stack = StoredTensor("stack", tmp_path, "U8", (2, 6, 10), memoryview(bytes(120)))
    up = stack.rows_at(1, range(1, 6, 2))
    assert (up.nbytes, up.offset, up.offset + up.span) == (30, 70, 120)


def test_a_transposed_expert_is_copied_to_its_last_column(tmp_path):
    values = np.arange(2 * 300 * 6, dtype=np.int32).reshape(2, 300, 6)
    stack = StoredTensor("stack", tmp_path, "I32", values.shape, memoryview(values.tobytes()))
    up = stack.transposed().rows_at(1, range(1, 6, 2)).array()
    assert up.flags.c_contiguous and np.array_equal(up, values[1, :, 1::2].T)
