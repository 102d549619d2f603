"""Gemma 4 with every feature. The quantizer runs a block at a time, so it carries what layers share."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from nybble.gpu.cpu.device import CpuDevice
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.quant.weights.arrays import Arrays
from nybble.quant.weights.report import measure
from nybble.quant.weights.stepper import Stepper, capacity_for
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from nybble.tools.quantize.job import quantize
from support import oracle

WINDOWS = np.random.default_rng(0).integers(300, size=(3, 40), dtype=np.int32)
CARRIED = {
    "model.audio_tower.conv.weight": np.ones(128, np.float16),
    "model.audio_tower.conv.input_max": np.array(np.inf, np.float16),
    "model.language_model.layers.3.self_attn.k_norm.weight": np.ones(128, np.float16),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory, edit):
    """Every token takes every expert, so that no near tie in the router adds to a loss."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, model_type="gemma4", **GEMMA4_WHOLE | {"num_experts": 2})
    edit(folder, lambda tensors: tensors.update(CARRIED))
    return folder


def logprobs(folder):
    return np.stack([oracle.logprobs(folder, window)[:-1] for window in WINDOWS])


def test_the_report_has_the_perplexity_of_the_whole_model(source):
    weights = open_weights(source, config := read_config(source))
    device = CpuDevice(capacity_for(config, 40, 2))
    found = measure(Stepper(device, Arrays(device), weights, 40, 2), weights, weights, WINDOWS)
    wanted = -np.take_along_axis(logprobs(source), WINDOWS[:, 1:, None], axis=2).mean()
    assert np.log(found.perplexity) == pytest.approx(wanted, abs=1e-4)


def test_calibration_beats_plain_rounding_and_what_is_not_served_is_kept(source, options, tmp_path):
    kl = {
        m: quantize(str(source), tmp_path / m, options, method=m).accuracy.kl
        for m in ("awq", "rtn", "smooth")
    }
    assert kl["awq"] < kl["rtn"] / 3 and kl["smooth"] < kl["rtn"] / 30
    exact, out = logprobs(source), tmp_path / "smooth"
    assert (np.exp(exact) * (exact - logprobs(out))).sum(axis=2).mean() < 0.003
    assert set(CARRIED) < {name for path in out.glob("*.safetensors") for name in load_file(path)}
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    for module in ("per_layer_model_projection", "layers.0.per_layer_input_gate", "layers.0.router.proj"):
        assert f"model.language_model.{module}" in ignored
