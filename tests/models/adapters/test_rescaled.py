"""An adapter of the 16-bit original, over a base whose channels the quantizer has rescaled."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.models.adapters.rescaled import needs_scales
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import adapters
from support.adapted import TOKENS, Served


def quantize(original, folder, method):
    flags = ["--device=cpu", "--calib-samples=4", "--calib-seqlen=64", "--eval-samples=1", "--method", method]
    result = CliRunner().invoke(nybble, ["quantize", str(original), "--work-dir", str(folder), *flags])
    assert result.exit_code == 0, result.output
    return folder


def weights_of(folder):
    return open_weights(folder, read_config(folder))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Its fused matrices are reordered as they are read, and uneven gains give it scales far from 1."""
    folder = tmp_path_factory.mktemp("bases")
    original, rng = write_checkpoint(folder / "original", model_type="internlm2"), np.random.default_rng(0)
    tensors = adapters.load_file(path := original / "model.safetensors")
    for name in (name for name in tensors if "_norm" in name):
        tensors[name] = tensors[name] * rng.choice(np.float16([0.2, 1.5]), len(tensors[name]))
    adapters.save_file(tensors, path)
    return original, quantize(original, folder / "smooth", "smooth")


def served_with(base, folder):
    served = Served(base, [folder])
    served.pool.load(0, 0)
    return served.logprobs([0])[0]


def test_an_adapter_answers_as_over_the_base_that_it_names(bases, tmp_path):
    errors = {}
    for named in bases:
        folder = adapters.write_adapter(tmp_path, bases[0], base_model_name_or_path=str(named))
        got = served_with(bases[1], folder)
        for base in bases:
            errors[base == named, named] = np.abs(got - adapters.logprobs(base, folder, TOKENS[0])).mean()
    assert all(error < 0.07 if same else error > 0.25 for (same, _), error in errors.items()), errors


def test_awqs_scales_are_found_through_its_rounding(bases, tmp_path):
    original, awq = weights_of(bases[0]), weights_of(quantize(bases[0], tmp_path / "awq", "awq"))
    wanted, scales = (
        original.gains(0)["attention_norm"] / awq.gains(0)["attention_norm"],
        awq.folded_scales(0),
    )
    assert np.abs(wanted - 1).mean() > 0.1
    assert np.abs(np.outer(*scales["q"]) / wanted - 1).mean() < 0.03
    norm = original.layer(0)[1].input_gain / awq.layer(0)[1].input_gain
    of_up, of_down = np.outer(*scales["up"]) / norm, np.outer(*scales["down"])
    assert of_up.std() > 0.02 and np.abs(of_up.mean(axis=1) * of_down.mean(axis=0) - 1).mean() < 0.05


def test_a_base_that_is_not_on_this_machine_is_known_by_its_name(bases, tmp_path):
    for place, name, same in [
        ("models--owner--x/snapshots/abc", "owner/x", True),
        ("X-AWQ", "/elsewhere/X-AWQ/", True),
        ("X", "owner/X", False),
        ("Y", "", False),
    ]:
        assert needs_scales(name, weights_of(shutil.copytree(bases[1], tmp_path / place))) != same


def test_only_a_checkpoint_that_may_hide_scales_gets_a_warning(bases, tmp_path, caplog):
    theirs, rounded = (
        write_checkpoint(tmp_path / "awq", group_size=64),
        quantize(bases[0], tmp_path / "r", "rtn"),
    )
    caplog.clear()
    for name, folder in [("owner/x", bases[0]), ("owner/x", rounded), (str(theirs), theirs)]:
        assert not needs_scales(name, weights_of(folder)) and not caplog.records
    assert not needs_scales("owner/x", weights_of(theirs))
    assert "owner/x" in caplog.text and "nybble quantize" in caplog.text


def test_damaged_scales_are_refused(bases, tmp_path):
    path = min(shutil.copytree(bases[1], tmp_path / "copy").glob("model-*"))
    adapters.save_file(
        adapters.load_file(path), path, {"folded_scales.0": json.dumps({"q": ["AAA=", "AAA="]})}
    )
    with pytest.raises(NybbleError, match="damaged channel scales: those of 'q'"):
        weights_of(path.parent).folded_scales(0)
