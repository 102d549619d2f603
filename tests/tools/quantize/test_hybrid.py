"""Qwen3.5: every fold keeps the function, by the float64 oracle, and other servers can load the result."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from nybble import NybbleError
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.w8a8 import W8A8Weight
from nybble.models.checkpoint import writer
from nybble.models.config import read_config
from nybble.quant.weights import fitting, smoothquant
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from nybble.tools.quantize.job import Options, calibrate, quantize
from support import oracle

LAYERS = "model.language_model.layers"
IDS = np.random.default_rng(0).integers(300, size=48)
# Every token takes every expert, so that no near tie in the router adds to a loss.
FAMILIES = {"qwen3_5": {}, "qwen3_5_moe": {"num_experts": 2, "moe_intermediate_size": 128}}
TAKERS = {  # of each norm's or matrix's outputs
    "input_layernorm": r"in_proj_\w+|[qkv]_proj",
    "post_attention_layernorm": r"gate|shared_expert_gate|gate_proj|up_proj|gate_up_proj",
    "linear_attn.norm": "out_proj",
    "shared_expert.up_proj": r"shared_expert\.down_proj",
}


def add_outliers(tensors):
    """A few channels grow, and the model computes what it did. Experts are stacked, as they are published."""
    for name, tensor in tensors.items():
        for maker, takers in TAKERS.items():
            if name.endswith(f"{maker}.weight"):
                offset = "layernorm" in maker
                tensor[::32] = (tensor[::32].astype(np.float32) + offset) * 16 - offset
            if name.startswith(LAYERS) and re.search(rf"\.({takers})\.weight$", name):
                tensor[:, ::32] /= 16
    for experts in {name.split(".0.up_proj")[0] for name in tensors if "experts.0.up_proj" in name}:
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            own = ([tensors.pop(f"{experts}.{n}.{part}_proj.weight") for part in parts] for n in range(2))
            tensors[f"{experts}.{stack}"] = np.stack([np.concatenate(each) for each in own])


def hybrid(folder, edit, family, dtype):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    language = {"model_type": family, **heads, **FAMILIES[family]}
    write_vision_checkpoint(folder, "qwen3_5", dtype=dtype, language=language)
    edit(folder, lambda tensors: tensors.update({"mtp.fc.weight": tensors["lm_head.weight"][:128].copy()}))
    return edit(folder, add_outliers)


def tensors_of(folder):
    return {name: it for path in folder.glob("*.safetensors") for name, it in load_file(path).items()}


@pytest.mark.parametrize("method", ["awq", "smooth"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_folded_model_is_the_original_until_it_is_rounded(
    family, method, options, edit, tmp_path, monkeypatch
):
    def unrounded(weight, scales):
        return W8A8Weight(weight.name, weight.values * scales, np.ones(weight.outputs, np.float32))

    def as_floats(config, name, parts, *order):
        floats = [DenseWeight(name, part.dequantize().astype(np.float32)) for part in parts]
        return module_tensors(config, name, floats, *order)

    module_tensors = writer._module_tensors
    monkeypatch.setattr(fitting, "round_gptq", lambda _, weight, __, scales, *rest: unrounded(weight, scales))
    monkeypatch.setattr(smoothquant, "_rounded", lambda _, weight, scales: unrounded(weight, scales))
    monkeypatch.setattr(writer, "_module_tensors", as_floats)
    source, out = hybrid(tmp_path / "model", edit, family, "float32"), tmp_path / "out"
    quantize(source, out, options, method=method)
    assert np.abs(oracle.logprobs(out, IDS) - oracle.logprobs(source, IDS)).max() < 1e-4

    before, after = tensors_of(tmp_path / "model"), tensors_of(out)
    for name in after:
        if name.endswith(tuple(f"{maker}.weight" for maker in TAKERS)):
            offset = "layernorm" in name
            ratios = np.abs(before[name] + offset) / np.abs(after[name] + offset)
            assert ratios[::32].mean() > 2 * np.median(ratios), name  # the outliers were moved
        if "layernorm" in name:  # so that the fold also holds for whoever loads it in 16 bits
            assert np.array_equal(after[name].astype(ml_dtypes.bfloat16).astype(np.float32), after[name])


@pytest.fixture(scope="module", params=FAMILIES)
def made(request, options, edit, tmp_path_factory):
    def as_published(tensors):
        for name in ("A_log", "norm.weight"):
            name = f"{LAYERS}.0.linear_attn.{name}"
            tensors[name] = tensors[name].astype(np.float32) * np.float32(1.0001)

    source = tmp_path_factory.mktemp("model")
    hybrid(source, edit, request.param, "bfloat16")
    folders = {method: tmp_path_factory.mktemp(method) for method in ("awq", "rtn", "smooth")}
    edit(source, as_published)
    for method, folder in folders.items():
        quantize(str(source), folder, options, method=method)
    return source, folders


def test_calibration_beats_plain_rounding(made):
    source, folders = made
    exact = oracle.logprobs(source, IDS)
    kl = {m: (np.exp(exact) * (exact - oracle.logprobs(to, IDS))).sum(-1).mean() for m, to in folders.items()}
    assert kl["awq"] < kl["rtn"] / 3 and kl["smooth"] < kl["awq"] / 10, kl


def test_what_is_not_quantized_is_kept_bit_for_bit_and_experts_are_written_one_by_one(made):
    source, folders = made
    before = tensors_of(source)
    kept = [
        name
        for name in before
        if re.search(r"^mtp\.|visual|A_log|dt_bias|conv1d|[qk]_norm|model\.norm", name)
    ]
    assert {"mtp.fc.weight", "model.visual.pos_embed.weight", f"{LAYERS}.0.linear_attn.A_log"} < set(kept)
    for after in map(tensors_of, folders.values()):
        for name in kept:
            assert (after[name].dtype, after[name].tobytes()) == (before[name].dtype, before[name].tobytes())
        assert not any(name.endswith("_proj") for name in after)
        assert any("experts.1.up_proj" in name for name in after) == any("experts" in name for name in before)


def test_the_skip_lists_name_exactly_the_matrices_that_stay_in_floats(made):
    """By the rules of transformers 5.27 and vLLM 0.36, under each name that they give a module."""
    for method, folder in made[1].items():
        section = json.loads((folder / "config.json").read_text())["quantization_config"]
        tensors = tensors_of(folder)
        for name, tensor in tensors.items():
            module, _, kind = name.rpartition(".")
            if tensor.ndim != 2 or kind not in ("weight", "qweight") or "embed" in module:
                continue
            floats = tensor.dtype.kind != "i"
            in_vllm = module.replace("model.visual", "visual").replace(
                "model.language_model", "language_model.model"
            )
            if method == "smooth":
                rules = section["ignore"]
                found = [
                    module in rules or any(re.match(r[3:], module) for r in rules if r.startswith("re:"))
                ]
            else:
                rules, alone = section["modules_to_not_convert"], module.replace("language_model.", "")
                found = [
                    any(it.startswith(f"{r}.") or it.endswith(r) for r in rules) for it in (module, alone)
                ]
                found.append(any(rule in re.sub("(gate|up)_proj", "gate_up_proj", in_vllm) for rule in rules))
            assert set(found) == {floats}, (method, module)


def test_the_output_still_takes_images(made):
    assert all(
        read_config(folder).vision == read_config(made[0]).vision is not None for folder in made[1].values()
    )


def test_eval_agrees_with_the_oracle_and_runs_on_a_packed_cache(made, text):
    def evaluated(flags):
        sizes = f"--text {text} --windows 2 --window-tokens 70 --device cpu --dtype float32 --json"
        result = CliRunner().invoke(nybble, f"eval {flags} {sizes}", catch_exceptions=False)
        return json.loads(result.stdout)

    source, out = made[0], made[1]["awq"]
    ids = Tokenizer(out, vocab_size=320, stop_ids=()).encode(text.read_text())[:140]
    theirs, ours = (
        np.array([oracle.logprobs(it, w)[:-1] for w in np.reshape(ids, (2, 70))]) for it in (source, out)
    )
    wanted = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
    assert evaluated(f"{out} --reference {source}")["kl"] == pytest.approx(wanted, rel=1e-3)
    assert 0 < evaluated(f"{source} --reference {source} --kv-cache int8")["kl"] < 1e-3


def test_it_calibrates_on_the_built_in_text_and_reuses_saved_statistics(edit, tmp_path):
    source = hybrid(tmp_path / "model", edit, "qwen3_5_moe", "float16")
    options = Options(calib_samples=3, calib_seqlen=24, eval_samples=1, batch_size=2, device="cpu")
    saved = load_file(calibrate(source, tmp_path / "saved", options))
    sites = {name.removesuffix(".absmax") for name in saved if name.endswith(".absmax")}
    assert {"layers.0.qkvz", "layers.0.delta_out", "layers.1.o", "layers.1.down"} < sites
    for folder in ("saved", "afresh"):
        quantize(source, tmp_path / folder, options, method="smooth")
    ours, theirs = tensors_of(tmp_path / "saved"), tensors_of(tmp_path / "afresh")
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize(
    ("file", "key", "section", "method"),
    [
        ("config.json", "quantization_config", {"quant_method": "fp8"}, "fp8"),
        ("config.json", "quantization_config", {"quant_method": "mxfp4"}, "mxfp4"),
        ("hf_quant_config.json", "quantization", {"quant_algo": "NVFP4"}, "modelopt"),
    ],
)
def test_a_source_in_fp8_or_fp4_is_refused(file, key, section, method, options, tmp_path):
    path = write_checkpoint(tmp_path / "model", model_type="qwen3_5") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {key: section}))
    with pytest.raises(NybbleError, match=f"already quantized, by {method}: give its original"):
        quantize(str(path.parent), tmp_path / "out", options)
