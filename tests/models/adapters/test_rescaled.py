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
from nybble.tools import convert
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from support import adapters, oracle
from support.adapted import TOKENS, Served

OTHERS = {"qwen2": {}, "chatglm": {}, "qwen3_5_moe": {}, "deepseek_v3": {}, "gemma4": GEMMA4_WHOLE}


def quantize(original, folder, method):
    flags = ["--device=cpu", "--calib-samples=4", "--calib-seqlen=64", "--eval-samples=1", "--method", method]
    if method == "mixed":  # room for 8 bits in some matrices
        flags.append(f"--size-gb={0.47e-9 * (original / 'model.safetensors').stat().st_size}")
    result = CliRunner().invoke(nybble, ["quantize", str(original), "--work-dir", str(folder), *flags])
    assert result.exit_code == 0, result.output
    return folder


def weights_of(folder):
    return open_weights(folder, read_config(folder))


def uneven(folder, **model):
    """Uneven gains give it scales far from 1."""
    original, rng = write_checkpoint(folder, **model), np.random.default_rng(0)
    tensors = adapters.load_file(path := original / "model.safetensors")
    for name in (name for name in tensors if "_norm" in name or "layernorm" in name):
        tensors[name] = tensors[name] / 5 + rng.choice(np.float16([0, 1.3]), len(tensors[name]))
    adapters.save_file(tensors, path)
    return original


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Its fused matrices are reordered as they are read."""
    original = uneven(tmp_path_factory.mktemp("bases") / "original", model_type="internlm2")
    return original, quantize(original, original.with_name("smooth"), "smooth")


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


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("awq", "internlm2"),
        ("mixed", "internlm2"),
        *(
            pytest.param(method, family, marks=pytest.mark.exhaustive)
            for method in ("awq", "mixed", "smooth")
            for family in OTHERS
        ),
    ],
)
def test_the_stored_scales_are_all_that_a_method_changes_but_for_rounding(tmp_path, method, family):
    """This fails if a method rotates or reorders a matrix, or folds scales where none are stored."""
    source = uneven(tmp_path / "original", model_type=family, **OTHERS.get(family, {}))
    original, quantized = weights_of(source), weights_of(quantize(source, tmp_path / "out", method))
    spread = []
    for layer in range(len(original.config.layers)):
        scales = quantized.folded_scales(layer)
        for old, new in zip(original.layer(layer), quantized.layer(layer), strict=True):
            for role in old.matrices.keys() - {"kv_b"}:
                was, now = (each.matrices[role].dequantize().astype(np.float64) for each in (old, new))
                was *= np.outer(*scales[role])
                assert np.linalg.norm(now - was) < 0.3 * np.linalg.norm(was), (layer, role)
                slopes = (now * was).sum(axis=1) / (was * was).sum(axis=1)
                assert len(slopes) == 1 or slopes.std() < 0.035, (layer, role)
            if role := next((it for it in ("q", "gate", "delta_q", "kv_a") if it in old.matrices), None):
                spread.append(np.abs((folded := old.input_gain / new.input_gain) - 1).mean())
                assert np.abs(scales[role].inputs / folded - 1).mean() < 0.03, (layer, role)
    assert max(spread) > 0.05


@pytest.fixture(scope="module")
def awq(bases):
    return quantize(bases[0], bases[0].with_name("awq"), "awq")


def test_an_adapter_of_the_quantized_model_or_its_expanded_copy_is_applied_as_it_is(bases, awq, tmp_path):
    original, copy = weights_of(bases[0]), shutil.copytree(bases[0], tmp_path / "expanded")
    model, tensors = oracle.Model(awq, 1, 0, True), adapters.load_file(path := copy / "model.safetensors")
    for name, values in tensors.items():
        ours, how = adapters.llama_name(name), model.config["quantization_config"]
        is_matrix, module = values.ndim == 2, adapters.llama_name(name.removesuffix(".weight"))
        new = oracle.matrix(model.tensors, module, how) if is_matrix else model.tensors[ours]
        tensors[name] = np.ascontiguousarray(new, np.float32)
    adapters.save_file(tensors, path)
    for named, is_served in [(awq, True), (copy, True), (original.folder, False)]:
        folder = adapters.write_adapter(tmp_path / "adapter", copy, base_model_name_or_path=str(named))
        error = np.abs(served_with(awq, folder) - adapters.logprobs(copy, folder, TOKENS[0])).max()
        assert error < 2e-4 if is_served else error > 0.3


def test_a_converted_copy_keeps_the_scales(awq, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "SHARD_BYTES", 30_000)
    result = CliRunner().invoke(nybble, ["convert", str(awq), "--dst-path", str(tmp_path / "copy")])
    assert result.exit_code == 0 and len(list(tmp_path.glob("copy/model-*"))) > 3, result.output
    for layer in (0, 1):
        wanted = weights_of(awq).folded_scales(layer)
        assert wanted
        np.testing.assert_equal(weights_of(tmp_path / "copy").folded_scales(layer), wanted)


HUB = "models--owner--x/snapshots/abc"


@pytest.mark.parametrize(
    ("place", "name", "said"),
    [
        (HUB, "Owner/X", "are not rescaled"),
        (HUB, f"/elsewhere/hub/{HUB}", "are not rescaled"),
        (HUB, "other/x", "are rescaled"),
        ("X-AWQ", "/elsewhere/X-AWQ/", "are not rescaled"),
        ("X-4bit", "owner/X-4bit", "are not rescaled"),
        ("x.w8a8", "D:\\models\\x.w8a8", "are not rescaled"),
        ("model", "owner/X-AWQ", "unless this is a copy"),
        ("X-AWQ", "/awq/X", "are rescaled"),
        ("X-AWQ", "unsloth/X-bnb-4bit", "are rescaled"),
        ("X", "owner/X", "are rescaled"),
        ("Y", "", "are rescaled"),
    ],
)
def test_a_base_that_is_not_on_this_machine_is_known_by_its_name(bases, tmp_path, caplog, place, name, said):
    caplog.set_level("INFO", "nybble")
    served = weights_of(shutil.copytree(bases[1], tmp_path / place))
    assert needs_scales(name, served) == (said == "are rescaled")
    assert len(caplog.records) == 1 and said in caplog.text


def test_an_adapter_of_another_quantized_copy_or_another_model_gets_a_warning(bases, awq, tmp_path, caplog):
    other = write_checkpoint(tmp_path / "other", model_type="internlm2")
    for trained, served, said in [(awq, it, "only that checkpoint") for it in bases] + [
        (other, bases[0], "norms are not this one's")
    ]:
        caplog.clear()
        assert not needs_scales(str(trained), weights_of(served)) and said in caplog.text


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
