"""A quantized or converted copy keeps the draft layer, and still gives it the inputs that it was made for."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from nybble.gpu.spans import Span
from nybble.models.checkpoint.tensor_files import map_tensors
from nybble.models.config import read_config
from nybble.quant.weights.checkpoint import skipped_tensors
from nybble.tools.convert import convert
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize.job import quantize
from support import oracle
from support.draft_layers import DRAFTS, IDS, layer_logprobs, run, started
from support.oracle_draft import draft_logprobs

exhaustive = pytest.mark.exhaustive
# Every token takes every expert, so that no near tie in the router adds to a loss.
SIGMOID = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
FAMILIES = {
    "qwen3_5_moe": {"num_experts": 2, "full_attention_interval": 1},
    "glm4_moe": SIGMOID,
    "deepseek_v3": SIGMOID,
}


def write(folder, family):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64}
    return write_checkpoint(folder, model_type=family, draft_layer=True, **sizes, **FAMILIES[family])


def divergence(source, copy):
    """Of the copy's draft layer as it is served, from the oracle on the source."""
    model, draft = started(copy, speculate="mtp")
    return kl(draft_logprobs(source, IDS, DRAFTS), layer_logprobs(model, draft.decoder))


def kl(exact, found):
    return (np.exp(exact) * (exact - found)).sum(-1).mean()


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("glm4_moe", "awq"),
        ("qwen3_5_moe", "smooth"),
        ("qwen3_5_moe", "mixed"),
        pytest.param("deepseek_v3", "mixed", marks=exhaustive),
        pytest.param("qwen3_5_moe", "awq", marks=exhaustive),
        pytest.param("deepseek_v3", "awq", marks=exhaustive),
    ],
)
def test_quantize(tmp_path, options, family, method):
    """It loses only by the error in the hidden states, so about as much as the model does."""
    source = write(tmp_path / "model", family)
    quantize(str(source), tmp_path / "out", replace(options, eval_samples=1), method=method)
    model, _ = started(tmp_path / "out", speculate="mtp")
    _, found = run(model, IDS, model.new_states(1, 64), Span(0, 0, len(IDS), len(IDS)))
    own = kl(oracle.logprobs(source, IDS), found)
    assert divergence(source, tmp_path / "out") < 3 * own
    names, before, after = read_config(source).names, map_tensors(source), map_tensors(tmp_path / "out")
    for name in [name for name in before if name.startswith((*names.skipped, names.final_norm))]:
        assert np.array_equal(before[name].array(), after[name].array()), name


@pytest.mark.parametrize(("family", "file"), [("glm4_moe", "mtp"), ("qwen3_5_moe", "model_extra_tensors")])
def test_a_layer_in_a_file_that_is_not_listed_is_served_and_kept(tmp_path, family, file):
    whole = write(tmp_path / "whole", family)
    source, skipped = shutil.copytree(whole, tmp_path / "model"), read_config(whole).names.skipped
    tensors = {name: tensor.array() for name, tensor in map_tensors(whole).items()}
    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith(skipped)}
    save_file(tensors, source / "model.safetensors")
    save_file(own, source / f"{file}.safetensors")
    assert abs(divergence(whole, source)) < 1e-5
    assert skipped_tensors(source, read_config(source)).keys() == own.keys()


def test_convert(tmp_path):
    source = write(tmp_path / "model", "deepseek_v3")
    assert CliRunner().invoke(convert, [str(source), "--dst-path", str(tmp_path / "out")]).exit_code == 0
    assert abs(divergence(source, tmp_path / "out")) < 1e-5
