"""Whole models with experts or in W8A8: against the float64 oracle, on ranks, and in the memory plan."""

import json
import logging

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.models.checkpoint import metadata
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support import oracle
from support.ranks import BACKENDS, on_ranks
from support.scoring import worst_error

QWEN = {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
W8A8 = {"quantization_config": FORMATS["w8a8"]}
MODELS = {
    "mixtral": {"model_type": "mixtral", "intermediate_size": 72},
    "qwen3_moe-awq-with-a-dense-layer": {**QWEN, "group_size": 64, "mlp_only_layers": [0]},
    # Every expert is chosen, since a code that moves can tip a near tie in the router.
    "qwen3_moe-w8a8": {**QWEN, **W8A8, "num_experts": 3, "num_hidden_layers": 1},
    "llama-w8a8": {**W8A8, "attention_bias": True, "mlp_bias": True, "intermediate_size": 200},
}
# The published sizes of Qwen3-30B-A3B.
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def allowed(model, backend):
    """In W8A8 the least difference in an input can move its code by a whole step."""
    return 0.25 if "w8a8" in model else {"numpy": 1e-4, "emulator": 0.03}[backend]


def start(folder, **options):
    return start_runner(EngineOptions(folder=str(folder), max_batch_size=4, **options))[0]


def plan(folder, *flags):
    result = CliRunner().invoke(nybble, ["plan", str(folder), "--json", *flags], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("model", "backend"),
    [*((model, "numpy") for model in MODELS), ("qwen3_moe-awq-with-a-dense-layer", "emulator")],
)
def test_log_probabilities_match_the_oracle_in_the_planned_memory(tmp_path, caplog, model, backend):
    folder = write_checkpoint(tmp_path, **MODELS[model])
    runner = start(folder, **BACKENDS[backend], kv_tokens=16384)
    assert worst_error(runner, folder, prompt_lengths=(37, 3, 1)) < allowed(model, backend)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    flags = [f"--{name}={value}" for name, value in BACKENDS[backend].items()]
    (rank,) = plan(folder, *flags, "--max-batch-size", "4", "--kv-tokens", "16384")["ranks"]
    used = (runner.decoder.device.memory if backend == "emulator" else runner.decoder.device).used_bytes
    assert used == sum(rank[f"{part}_bytes"] for part in ("weights", "workspace", "kv"))


@pytest.mark.parametrize(
    ("model", "backend"),
    [("qwen3_moe-awq-with-a-dense-layer", "numpy"), ("qwen3_moe-w8a8", "emulator")],
)
def test_two_ranks(tmp_path, model, backend):
    folder = write_checkpoint(tmp_path, **MODELS[model])
    with on_ranks(folder, 2, **BACKENDS[backend], step_tokens=16) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(19, 2)) < allowed(model, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_w8a8_quantizes_the_input_of_every_projection(tmp_path, backend):
    """Each input gets an outlier that no weight reads, and whose scale rounds every other channel to zero.

    With ordinary inputs, float16 changes enough codes to hide whether they are quantized at all.
    """
    file = write_checkpoint(tmp_path, **MODELS["llama-w8a8"]) / "model.safetensors"
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith(".bias")]:
        tensors[name][:] = 0
    embeddings = tensors["model.embed_tokens.weight"]
    embeddings[:, 0] = embeddings.max()
    outliers = {
        "0.input_layernorm.weight": (
            2000,
            ["0.self_attn.q_proj", "0.self_attn.k_proj", "0.self_attn.v_proj"],
        ),
        "0.post_attention_layernorm.weight": (2000, ["0.mlp.gate_proj", "0.mlp.up_proj"]),
        "1.self_attn.v_proj.bias": (4000, ["1.self_attn.o_proj"]),
        "1.mlp.gate_proj.bias": (150, ["1.mlp.down_proj"]),
        "1.mlp.up_proj.bias": (150, []),
    }
    for name, (value, readers) in outliers.items():
        tensors[f"model.layers.{name}"][0] = value
        for reader in readers:
            tensors[f"model.layers.{reader}.weight"][:, ::64] = 0  # channel 0 of each head
    save_file(tensors, file)
    quantized, unquantized = (oracle.logprobs(tmp_path, range(20), weights_only=it) for it in (False, True))
    assert np.abs(quantized - unquantized).mean() > 0.3
    assert worst_error(start(tmp_path, **BACKENDS[backend]), tmp_path, prompt_lengths=(20, 1)) < 0.003


@pytest.mark.parametrize(("format", "weight_bytes"), [("awq", 0.5 + 5 / 128), ("w8a8", 1)])
def test_the_plan_counts_every_expert_and_looks_at_one(tmp_path, monkeypatch, format, weight_bytes):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B | {"quantization_config": FORMATS[format]}))
    stored, seen = metadata.usually_stored, set()
    monkeypatch.setattr(metadata, "usually_stored", lambda place: seen.add(place.expert) or stored(place))
    planned = plan(tmp_path, "--gpu-memory-gib", "80")
    weights = 48 * 2048 * (128 * 3 * 768 + 9216) * weight_bytes + 2 * 151936 * 2048 * 2
    assert planned["fits"] and weights < planned["ranks"][0]["weights_bytes"] < 1.01 * weights
    assert seen == {None, 0}


EXPERT = "model.layers.0.block_sparse_moe.experts.2.w2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{EXPERT}.bias": np.ones(128, np.float16)}, r"experts\.2\.w2.* has a bias"),
        (
            {f"{EXPERT}.weight": np.ones((128, 256), np.float16)},
            r"experts\.2\.w2.* holds float16 weights, and .*experts\.0\.w2.* holds 4-bit .* groups of 64",
        ),
    ],
)
def test_an_expert_unlike_the_others_is_refused_by_name(tmp_path, change, message):
    file = write_checkpoint(tmp_path, model_type="mixtral", group_size=64) / "model.safetensors"
    tensors = load_file(file)
    if f"{EXPERT}.weight" in change:
        tensors = {name: values for name, values in tensors.items() if not name.startswith(EXPERT)}
    save_file(tensors | change, file)
    with pytest.raises(NybbleError, match=message):
        start(tmp_path, device="cpu")


def test_too_large_a_top_k_is_refused(tmp_path):
    sizes = {"num_experts": 40, "num_experts_per_tok": 33, "moe_intermediate_size": 8}
    with pytest.raises(NybbleError, match="num_experts_per_tok is 33, expected at most 32"):
        start(write_checkpoint(tmp_path, **QWEN | sizes), device="cpu")
