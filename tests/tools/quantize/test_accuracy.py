"""Whole runs on tiny models, judged by the float64 oracle."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open

from nybble.models.families.table import FAMILIES
from nybble.quant.weights.arrays import gpu_arrays
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize import machine
from nybble.tools.quantize.job import quantize
from support import oracle
from support.scoring import worst_error
from support.strict_cupy import StrictCupy


@pytest.fixture(scope="module")
def made(model, options, tmp_path_factory):
    folders = {method: tmp_path_factory.mktemp(method) for method in ("awq", "rtn", "smooth")}
    return {method: (to, quantize(model, to, options, method=method)) for method, to in folders.items()}


def test_calibration_beats_plain_rounding_and_eight_bits_beat_both(made):
    kl = {method: report.accuracy.kl for method, (_, report) in made.items()}
    assert kl["awq"] < kl["rtn"] / 3
    assert kl["smooth"] < 0.008  # with no smoothing, the outliers make it 0.1


def test_the_report_is_printed_and_saved_and_agrees_with_the_oracle(text, tmp_path, tmp_path_factory):
    model = str(write_checkpoint(tmp_path_factory.mktemp("model"), model_type="mistral", sliding_window=40))
    flags = f"--calib-samples 2 --calib-seqlen 150 --eval-samples 2 --eval-text {text} --group-size 64"
    result = CliRunner().invoke(nybble, ["quantize", model, "--work-dir", str(tmp_path), *flags.split()])
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "quantization_report.json").read_text())

    windows = np.reshape(
        Tokenizer(tmp_path, vocab_size=320, stop_ids=()).encode(text.read_text())[:300], (2, 150)
    )
    theirs, ours = (
        np.array([oracle.logprobs(each, ids)[:-1] for ids in windows]) for each in (model, tmp_path)
    )
    found = saved["accuracy"]
    assert found["kl"] == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=1e-3)
    for key, logprobs in (("perplexity", ours), ("original_perplexity", theirs)):
        assert found[key] == pytest.approx(
            np.exp(-np.take_along_axis(logprobs, windows[:, 1:, None], 2).mean()), rel=1e-3
        )
    assert f"kl               {found['kl']:.3g} nats" in result.stdout
    assert "2 x 150 tokens of the built-in text" in result.stdout
    assert 0.95 < saved["bytes"] / sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < 1
    assert (saved["version"], saved["method"], saved["group_size"]) == (1, "awq", 64)


def test_the_report_finds_the_worst_layer(tmp_path, options, edit):
    def spoil(tensors):  # weights that no input reaches, and that stretch every group
        tensors["model.layers.1.mlp.up_proj.weight"][::64] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:, ::64] = 2

    model = edit(write_checkpoint(tmp_path / "model", num_hidden_layers=4), spoil)
    assert quantize(model, tmp_path / "out", options, method="rtn").accuracy.worst_layers[0] == 1


@pytest.mark.parametrize(
    ("method", "section", "tensors"),
    [
        (
            "awq",
            {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
            {"qweight": ("I32", [256, 16]), "qzeros": ("I32", [2, 16]), "scales": ("F16", [2, 128])},
        ),
        (
            "smooth",
            {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]},
            {"weight": ("I8", [128, 256]), "weight_scale": ("F32", [128, 1])},
        ),
    ],
)
def test_the_layout_of_a_checkpoint_is_pinned(made, method, section, tensors):
    folder, down = made[method][0], "model.layers.1.mlp.down_proj."
    assert {path.name for path in folder.iterdir()} == {
        *(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)),
        *("model.safetensors.index.json", "config.json", "generation_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "quantization_report.json"),
    }
    assert section.items() <= json.loads((folder / "config.json").read_text())["quantization_config"].items()
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    with safe_open(folder / homes[down + next(iter(tensors))], "np") as file:
        found = {name.removeprefix(down): file.get_slice(name) for name in homes if name.startswith(down)}
        assert {name: (each.get_dtype(), each.get_shape()) for name, each in found.items()} == tensors


@pytest.mark.parametrize(
    ("method", "dtype", "allowed"),
    [("awq", "float32", 1e-4), ("awq", "auto", 0.25), ("smooth", "float32", 0.2), ("smooth", "auto", 0.3)],
)
def test_the_output_serves_without_naming_its_format(made, method, dtype, allowed):
    """In W8A8, an activation on the edge between two codes may round the other way than in float64."""
    folder = made[method][0]
    runner, _ = start_runner(EngineOptions(folder=str(folder), device="cpu", dtype=dtype))
    assert worst_error(runner, folder, prompt_lengths=[20]) < allowed


@pytest.mark.parametrize("batch_size", [3, 8])
def test_the_batch_size_does_not_change_the_accuracy(model, options, made, tmp_path, batch_size):
    report = quantize(model, tmp_path, replace(options, batch_size=batch_size))
    assert report.accuracy.kl == pytest.approx(made["awq"][1].accuracy.kl, rel=0.1)


HYBRID = {"model_type": "qwen3_5_moe", "num_hidden_layers": 2, "num_experts_per_tok": 4}
LATENT = {"model_type": "deepseek_v3"}
SHAPES = {
    **{
        name: {"model_type": name, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        | {"full_attention_interval": 1}  # test_hybrid.py has Qwen3.5's other kind of layer
        for name in FAMILIES
    },
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "dtype": "bfloat16"},
    "queries with no latent": {"model_type": "deepseek_v3", "q_lora_rank": None, "attention_bias": True},
    "odd": {
        "hidden_size": 96,
        "intermediate_size": 160,
        "head_dim": 80,
        "vocab_size": 333,
        "dtype": "float32",
    },
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_family_quantizes(name, options, tmp_path):
    """The report reads the written files, so a scale folded into the wrong rows or a lost bias shows."""
    model = str(write_checkpoint(tmp_path / "model", num_hidden_layers=1, **SHAPES[name]))
    kl = {m: quantize(model, tmp_path / m, options, method=m).accuracy.kl for m in ("awq", "rtn", "smooth")}
    assert kl["awq"] < 0.8 * kl["rtn"] < 0.3
    assert kl["smooth"] < kl["rtn"] / 10  # among experts, a few tokens change their route


@pytest.mark.parametrize("method", ["awq", "rtn", "smooth"])
def test_dead_channels_and_empty_groups_give_finite_scales(method, options, tmp_path, edit):
    def deaden(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:70] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][:130] = 0
        tensors["model.layers.0.mlp.gate_proj.weight"][:, :64] = 0
        tensors["model.layers.1.self_attn.v_proj.weight"][:] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:] = 1e-30  # nothing, in float16

    model = edit(write_checkpoint(tmp_path / "model", dtype="bfloat16"), deaden)
    with np.errstate(divide="raise", invalid="raise"):
        report = quantize(
            model, tmp_path / "out", options, method=method, group_size=None if method == "smooth" else 64
        )
    assert report.accuracy.kl < 0.15
    for path in (tmp_path / "out").glob("*.safetensors"):
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                values = file.get_tensor(name).astype(np.float32)
                assert np.isfinite(values).all() and ("scale" not in name or (values > 0).all()), name


@pytest.mark.parametrize(
    ("method", "config"),
    [
        ("awq", {"dtype": "bfloat16"}),
        ("awq", {"model_type": "qwen3_moe"}),
        ("rtn", {}),
        ("smooth", {}),
        pytest.param("mixed", {"model_type": "qwen3_moe"}, marks=pytest.mark.exhaustive),
        *(pytest.param(method, HYBRID, marks=pytest.mark.exhaustive) for method in ("awq", "smooth")),
        *(pytest.param(method, LATENT, marks=pytest.mark.exhaustive) for method in ("awq", "smooth")),
    ],
)
def test_cupy_and_the_kernels_do_as_well_as_numpy(method, config, options, tmp_path, monkeypatch):
    def on_cupy(stack, backend, device):
        return stack.enter_context(gpu_arrays(device, StrictCupy(device), 7))

    model = str(
        write_checkpoint(tmp_path / "model", **{"num_hidden_layers": 1, "intermediate_size": 160, **config})
    )
    options = replace(options, calib_samples=4, batch_size=3)
    on_cpu = quantize(model, tmp_path / "cpu", options, method=method)
    monkeypatch.setattr(machine, "_open_arrays", on_cupy)
    on_card = quantize(model, tmp_path / "card", replace(options, device="emulator"), method=method)
    assert on_card.accuracy.kl == pytest.approx(on_cpu.accuracy.kl, rel=0.15)
