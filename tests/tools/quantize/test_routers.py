"""gpt-oss and GLM-4.5, whose routers and experts have biases that a fold must respect."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.w8a8 import W8A8Weight
from nybble.models.checkpoint import writer
from nybble.quant.weights import fitting, smoothquant
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize.job import quantize
from support import oracle

IDS = np.random.default_rng(0).integers(300, size=48)
SIZES = {"num_hidden_layers": 1, "intermediate_size": 64, "head_dim": 64}
# Every token takes every expert, so that no near tie in the router adds to a loss.
FAMILIES = {
    "gpt_oss": {"num_local_experts": 2},
    "glm4_moe": {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
}
DRAFT = "model.layers.1.eh_proj.weight"


def with_outliers(folder, edit, family, dtype):
    def change(tensors):
        for name, tensor in tensors.items():
            if "layernorm" in name:
                tensor[::32] *= 16
            elif (
                name.startswith("model.layers")
                and tensor.ndim == 2
                and not ("down" in name or "o_proj" in name)
            ):
                tensor[:, ::32] /= 16
        if family == "glm4_moe":
            tensors[DRAFT] = tensors["lm_head.weight"][:8].copy()

    return edit(write_checkpoint(folder, model_type=family, dtype=dtype, **SIZES, **FAMILIES[family]), change)


@pytest.mark.parametrize("method", ["awq", "smooth"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_folded_model_is_the_original_until_it_is_rounded(
    family, method, options, edit, tmp_path, monkeypatch
):
    def unrounded(weight, scales):
        ones = np.ones(weight.outputs, np.float32)
        return W8A8Weight(weight.name, weight.values * scales, ones, bias=weight.bias)

    def as_floats(config, name, parts, *order):
        floats = [DenseWeight(name, part.dequantize().astype(np.float32), bias=part.bias) for part in parts]
        return module_tensors(config, name, floats, *order)

    module_tensors = writer._module_tensors
    monkeypatch.setattr(fitting, "round_gptq", lambda _, weight, __, scales, *rest: unrounded(weight, scales))
    monkeypatch.setattr(smoothquant, "_rounded", lambda _, weight, scales: unrounded(weight, scales))
    monkeypatch.setattr(writer, "_module_tensors", as_floats)
    source, out = with_outliers(tmp_path / "model", edit, family, "float32"), tmp_path / "out"
    quantize(source, out, replace(options, calib_samples=2, eval_samples=1), method=method)
    assert np.abs(oracle.logprobs(out, IDS) - oracle.logprobs(source, IDS)).max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_beats_plain_rounding_and_a_draft_layer_is_carried_over(family, options, edit, tmp_path):
    source = with_outliers(tmp_path / "model", edit, family, "bfloat16")
    exact, kl = oracle.logprobs(source, IDS), {}
    for method in ("awq", "rtn", "smooth"):
        quantize(source, out := tmp_path / method, replace(options, eval_samples=1), method=method)
        kl[method] = (np.exp(exact) * (exact - oracle.logprobs(out, IDS))).sum(-1).mean()
    assert kl["awq"] < kl["rtn"] / 2 and kl["smooth"] < kl["awq"] / 10, kl
    if family == "glm4_moe":
        assert DRAFT in load_file(tmp_path / "awq" / "model-00002-of-00002.safetensors")
        written = json.loads((tmp_path / "awq" / "config.json").read_text())["quantization_config"]
        assert {"model.layers.0.mlp.gate", "model.layers.1"} < set(written["modules_to_not_convert"])
