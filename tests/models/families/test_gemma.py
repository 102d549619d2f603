"""Gemma's configs, layouts of files and launches. test_families.py serves each of its forms."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.sampling import Sampling
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.sharding import whole
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.plan.planner import needs_range
from nybble.server.generate.errors import RequestError
from nybble.server.generate.inputs import InputProcessor
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, quantized
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error


@pytest.fixture
def read(tmp_path):
    def read(model_type, outer=(), **settings):
        written = {"model_type": model_type, "text_config": settings, **dict(outer)}
        (tmp_path / "config.json").write_text(json.dumps(written))
        return read_config(tmp_path)

    return read


def heads(config):
    return [(block.head_size, len(block.kv_heads), block.window) for block, *_ in config.layers]


def test_an_empty_config_has_the_defaults_of_transformers(read):
    third, fourth = read("gemma3"), read("gemma4")
    assert heads(third) == (([(256, 4, 4096)] * 5 + [(256, 4, None)]) * 5)[:26]
    assert heads(fourth) == ([(256, 4, 512)] * 5 + [(512, 4, None)]) * 5
    for config, scale in ((third, 1 / 16), (fourth, 1)):
        assert [(block.rope.base, block.score_scale) for block, *_ in config.layers[4:6]] == [
            (1e4, scale),
            (1e6, scale),
        ]
        assert config.tied_embeddings and config.embedding_scale == 48 and config.softcap is None
    assert third.per_layer is None and fourth.per_layer.width == 256


def test_the_full_layers_heads_in_either_spelling(read):
    common = {"num_hidden_layers": 7, "attention_k_eq_v": True}
    own = {"head_dim": 128, "num_key_value_heads": 2}
    listed = read("gemma4", per_layer_config={"5": own, "06": own}, **common)
    assert listed == read("gemma4", global_head_dim=128, num_global_key_value_heads=2, **common)
    assert heads(listed)[4:] == [(256, 4, 512), (128, 2, None), (128, 2, None)]  # the last is always full
    assert heads(read("gemma4", num_global_key_value_heads=2))[5] == (512, 4, None)  # only with k_eq_v


def test_the_end_of_a_turn_stops_though_only_the_outer_config_has_it(read):
    assert read("gemma4", {"eos_token_id": [1, 106]}, eos_token_id=1).stop_ids == (1, 106)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma3", "hidden_size", 8200),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "final_logit_softcapping", 0),
        ("gemma4", "global_head_dim", 1024),
        ("gemma4", "num_kv_shared_layers", 25),
        ("gemma4", "rope_parameters", None),
        ("gemma4", "hidden_size_per_layer_input", 12),
        ("gemma4", "vocab_size_per_layer_input", 1000),
        ("gemma4", "per_layer_config", {"00": {"intermediate_size": 64}}),
    ],
)
def test_what_is_not_served_is_refused_by_name(read, family, key, value):
    with pytest.raises(NybbleError, match=rf"text_config\.{key}.* is .*, expected"):
        read(family, **{key: value})


@pytest.mark.parametrize(
    ("family", "renamed"),
    [
        ("gemma3", {"language_model.model.": "model.language_model.", "language_model.lm_head": "lm_head"}),
        ("gemma4", {"model.language_model.": "language_model.model.", "lm_head": "language_model.lm_head"}),
    ],
)
async def test_either_layout_loads_and_its_tower_is_skipped(tmp_path, family, renamed, caplog):
    folder, path = write_checkpoint(tmp_path, model_type=family), tmp_path / "model.safetensors"
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"vision_config": {}}))
    config, tensors = read_config(folder), load_file(path)
    head = tensors[f"{config.names.head}.weight"].copy()
    for ours, theirs in renamed.items():
        tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
    save_file(tensors | {"model.vision_tower.a.weight": head, "vision_tower.b.weight": head}, path)
    weights = open_weights(folder, config)
    assert np.array_equal(weights.head().values, head) and not caplog.records
    assert needs_range(config, weights) and config.dtype == "float16"
    with pytest.raises(RequestError, match=f"vision tower of {family} is not supported"):
        await InputProcessor(folder).open_images([object()], b"", b"")


def operations(folder):
    config = read_config(folder)
    device = CpuDevice(capacity_of(config, 1, 1, 1))
    decoder = Decoder(device, LoadedModel(device, open_weights(folder, config), whole(config)))
    return Counter(call.operation for call in decoder.trace(1)), decoder


def test_a_sandwich_costs_one_launch_for_each_block(tmp_path):
    found, _ = operations(write_checkpoint(tmp_path, model_type="gemma4", final_logit_softcapping=30))
    assert found == {"gather": 1, "matmul": 2 * 4 + 1, "attend": 2, "sandwich_norm": 2 * 2, "softcap": 1}


def test_layers_that_differ_only_in_their_inputs_are_of_one_kind(tmp_path):
    sizes = {"num_hidden_layers": 4, "hidden_size_per_layer_input": 8}
    _, decoder = operations(write_checkpoint(tmp_path, model_type="gemma4", **sizes))
    assert len(decoder.abridged().blocks) == 2 * 2 * 3


@pytest.mark.parametrize(
    ("tp", "options", "bound"),
    [
        pytest.param(2, NUMPY, 2e-4, marks=pytest.mark.exhaustive),
        (1, {"device": "emulator", "dtype": "float16"}, 0.1),
        pytest.param(
            2,
            {"device": "emulator", "dtype": "float16", "batch_invariant": True},
            0.1,
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_every_feature_of_gemma_4_at_once(tmp_path, tp, options, bound):
    """Every token takes every expert, so that no near tie in the router adds to the error."""
    settings = GEMMA4_WHOLE | {"num_experts": 2, "global_head_dim": 64}
    folder = write_checkpoint(tmp_path, model_type="gemma4", **settings)
    with on_ranks(folder, tp, step_tokens=32, **options) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(35, 3)) < bound


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "format", [name for name in FORMATS if "act-order" not in name and name not in ("w8a8", "smooth-quant")]
)
def test_a_quantized_copy_of_gemma_4_with_its_small_matrices_quantized_too(tmp_path, format):
    settings = GEMMA4_WHOLE | {
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
        "hidden_size_per_layer_input": 128,
    }
    folder = write_checkpoint(tmp_path, model_type="gemma4", quantization_config=FORMATS[format], **settings)
    tensors, how = load_file(folder / "model.safetensors"), read_config(folder).quantization
    for name in [
        name.removesuffix(".weight")
        for name in tensors
        if re.search(r"per_layer\w*(gate|projection)\.", name)
    ]:
        parts = quantized(name, tensors.pop(f"{name}.weight").astype(np.float32), how.usual, 0)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    with on_ranks(folder, 1, step_tokens=32, **NUMPY) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(35,)) < 2e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "overflows"), [("auto", False), ("float16", True)])
def test_an_overflow_of_float16_is_an_error_though_a_norm_and_the_softcap_follow_it(
    tmp_path, dtype, overflows
):
    folder = write_checkpoint(tmp_path, model_type="gemma3_text", final_logit_softcapping=30)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.pre_feedforward_layernorm.weight"][:] = 1000
    save_file(tensors, folder / "model.safetensors")
    with on_ranks(folder, 1, device="emulator", dtype=dtype) as (runner, _):
        (loop := StepLoop(runner)).add(Generate(0, [1, 2, 3], 1, Sampling()))
        outputs = []
        while loop.busy:
            outputs += loop.step()
    assert ("not finite" in (outputs[-1].error or "")) == overflows
