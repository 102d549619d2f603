"""Refusals, interruptions, saved calibration and memory."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.numpy import save_file

from nybble import NybbleError
from nybble.gpu.cuda.attention import PagedAttention
from nybble.quant.weights import layerwise, work_dir
from nybble.quant.weights.stepper import Stepper
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize import machine
from nybble.tools.quantize.job import Options, calibrate, quantize


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("model-*")}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def fail(*arguments, **named):
    raise AssertionError("this work should not have been done")


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"group_size": 64}, "", "already quantized, by awq"),
        ({"intermediate_size": 96}, "--group-size 64", "widths, 96 and 128: use --group-size 32\n"),
        ({"intermediate_size": 72}, "", "72 and 128: use --method smooth"),
        ({}, "--group-size -1", "-1 is not supported: use --group-size 32 or 64 or 128"),
        ({}, "--method smooth --group-size 64", "leave out --group-size"),
        ({}, "--calib-seqlen 2048", "takes at most 1024"),
        ({}, "--calib-dataset TEXT", "10240 are needed, for 16 windows of 512 and 4 more"),
        ({}, "--calib-dataset wikitext3", "wikitext2, c4, pileval"),
        ({}, "--eval-text TEXT --eval-samples 99", "99 x 512 = 50688 are needed"),
        ({}, "--calib-samples 1000000 --calib-seqlen 1024", "lower --calib-samples"),
    ],
)
def test_bad_input_is_refused_before_any_work(config, flags, message, text, tmp_path, monkeypatch):
    monkeypatch.setattr(Stepper, "run", fail)
    model, out = write_checkpoint(tmp_path / "model", **config), tmp_path / "new" / "out"
    flags = flags.replace("TEXT", str(text)).split()
    result = CliRunner().invoke(nybble, ["quantize", str(model), "--work-dir", str(out), *flags])
    assert result.exit_code == 1 and message in result.output, result.output
    assert not out.parent.exists()


def test_what_a_refusal_suggests_works(model, options, tmp_path):
    with pytest.raises(NybbleError, match=r"--calib-samples \d+ or") as refusal:
        quantize(model, tmp_path, replace(options, calib_samples=99, calib_seqlen=512))
    samples = int(str(refusal.value).split("--calib-samples ")[1].split()[0])
    with pytest.raises(NybbleError):
        calibrate(model, tmp_path, replace(options, calib_samples=samples + 1, calib_seqlen=512))
    assert calibrate(model, tmp_path, replace(options, calib_samples=samples, calib_seqlen=512)).exists()


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", np.nan), ("bfloat16", -np.inf), ("float32", np.inf)]
)
@pytest.mark.parametrize("name", ["lm_head", "model.layers.1.mlp.up_proj"])
def test_a_weight_that_is_not_finite_is_named(dtype, value, name, options, tmp_path, edit):
    def spoil(tensors):
        tensors[f"{name}.weight"][255, 7] = value

    with pytest.raises(NybbleError, match=rf"{name}\S* holds {value} at \[255, 7\], and 1 of"):
        quantize(edit(write_checkpoint(tmp_path / "model", dtype=dtype), spoil), tmp_path / "out", options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["awq", "rtn", "smooth"])
def test_a_disk_that_cannot_hold_the_output_is_refused(method, model, options, tmp_path, monkeypatch):
    quantize(model, tmp_path / "first", options, method=method)
    size = sum(path.stat().st_size for path in (tmp_path / "first").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size - 1))
    with pytest.raises(NybbleError, match=r"needs [\d.]+ MB, and its disk has 0\.\d MB free"):
        quantize(model, tmp_path / "second", options, method=method)


def test_a_run_that_its_container_cannot_hold_is_refused(model, options, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "host_bytes", lambda: 1 << 20)
    with pytest.raises(NybbleError, match=r"may take 1\.0 MiB: lower --calib-samples"):
        quantize(model, tmp_path, options)


def test_a_folder_in_use_is_left_alone(model, options, tmp_path):
    before = sorted(Path(model).iterdir())
    with pytest.raises(NybbleError, match=r"holds 5 files, such as config\.json"):
        quantize(model, Path(model), options)
    assert sorted(Path(model).iterdir()) == before
    with pytest.raises(NybbleError, match="is a file"):
        quantize(model, before[0], options)
    with work_dir.claim(tmp_path), pytest.raises(NybbleError, match="in use by another run"):
        quantize(model, tmp_path, options)


def test_kernels_that_disagree_with_the_cpu_do_not_quantize(model, options, tmp_path, monkeypatch):
    monkeypatch.setattr(PagedAttention, "attend", lambda *_, **__: None)
    with pytest.raises(NybbleError, match="first layer is off"):
        quantize(model, tmp_path, replace(options, device="emulator", calib_seqlen=8))


@pytest.mark.parametrize("method", ["awq", "smooth"])
def test_an_interrupted_run_resumes_to_the_same_bytes(method, model, tmp_path, monkeypatch):
    options, out = Options(calib_samples=2, calib_seqlen=32, eval_samples=1, device="cpu"), tmp_path / "out"
    quantize(model, tmp_path / "whole", options, method=method)
    write_layer, written = layerwise.write_layer, []

    def write_once(folder, config, index, *layer):
        written.append(index)
        if written == [0, 1]:
            raise OSError(28, "No space left on device")
        write_layer(folder, config, index, *layer)

    monkeypatch.setattr(layerwise, "write_layer", write_once)
    with pytest.raises(NybbleError, match=r"No space left.*will resume"):
        quantize(model, out, options, method=method)
    assert names(out) == [".partial"]
    with pytest.raises(NybbleError, match="unfinished run in which --calib-samples was 2"):
        quantize(model, out, replace(options, calib_samples=3), method=method)
    with pytest.raises(NybbleError, match="unfinished run in which the model was"):
        quantize(str(write_checkpoint(tmp_path / "other", seed=1)), out, options, method=method)
    quantize(model, out, options, method=method)
    assert written == [0, 1, 1]
    assert shards(out) == shards(tmp_path / "whole") and not (out / ".partial").exists()


def test_a_run_cut_at_any_rename_is_no_model_and_resumes(model, options, tmp_path, monkeypatch):
    options, renames = replace(options, calib_samples=1, calib_seqlen=8, eval_samples=1), []

    def counted(rename):
        def cut(source, target):
            renames.append(target)
            if len(renames) == last:
                raise KeyboardInterrupt
            return rename(source, target)

        return cut

    monkeypatch.setattr(Path, "rename", counted(Path.rename))
    monkeypatch.setattr(Path, "replace", counted(Path.replace))
    last = 0
    quantize(model, tmp_path / "whole", options, method="smooth")
    for last in range(1, len(renames) + 1):
        renames.clear()
        with pytest.raises(KeyboardInterrupt):
            quantize(model, out := tmp_path / str(last), options, method="smooth")
        assert not (out / "config.json").exists()
        quantize(model, out, options, method="smooth")
        assert names(out) == names(tmp_path / "whole")
        assert shards(out) == shards(tmp_path / "whole")


def test_the_layout_of_saved_calibration_is_pinned(model, text, tmp_path):
    """Users keep these files. If the vocabulary's digest changed, all of them would be refused."""
    flags = f"--calib-dataset {text} --calib-samples 3 --calib-seqlen 40"
    assert (
        CliRunner()
        .invoke(nybble, ["calibrate", model, "--work-dir", str(tmp_path), *flags.split()])
        .exit_code
        == 0
    )
    assert names(tmp_path) == ["calibration.safetensors"]
    with safe_open(tmp_path / "calibration.safetensors", "np") as file:
        texts, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert len(texts.pop("weights")) == 64
    assert texts == {
        "format": "nybble-calibration",
        "version": "1",
        "source": "text.txt",
        "vocabulary": "759d35124a4ad8efd7b1d22d934162b778a50ec7f4d768414e62d00a14968784",
    }
    assert {name: (each.dtype.name, each.shape) for name, each in tensors.items()} == {
        "windows": ("int32", (3, 40)),
        "held_out": ("int32", (4, 40)),
    } | {
        f"layers.{layer}.{site}.{statistic}": ("float32", (width,))
        for layer in range(2)
        for site, width in {"qkv": 128, "o": 128, "gate_up": 128, "down": 256}.items()
        for statistic in ("absmax", "mean_square")
    }
    with safe_open(Path(model) / "model.safetensors", "np") as file:
        x = file.get_tensor("model.embed_tokens.weight")[tensors["windows"].ravel()].astype(np.float64)
        x *= file.get_tensor("model.layers.0.input_layernorm.weight") / np.sqrt(
            (x * x).mean(1, keepdims=True) + 1e-5
        )
    np.testing.assert_allclose(tensors["layers.0.qkv.absmax"], np.abs(x).max(0), rtol=1e-4)
    np.testing.assert_allclose(tensors["layers.0.qkv.mean_square"], (x * x).mean(0), rtol=1e-4)


def test_saved_calibration_is_reused_as_far_as_it_fits(model, options, tmp_path, monkeypatch):
    path = calibrate(model, tmp_path / "saved", options)
    saved, other = (
        Options(calib_dataset=str(path), device="cpu"),
        str(write_checkpoint(tmp_path / "other", seed=1)),
    )
    for name, folder in (("fresh", model), ("other-fresh", other)):
        quantize(folder, tmp_path / name, options, method="smooth")
    quantize(other, tmp_path / "other-saved", saved, method="smooth")
    assert shards(tmp_path / "other-saved") == shards(tmp_path / "other-fresh")
    monkeypatch.setattr(layerwise, "measure_block", fail)
    quantize(model, tmp_path / "saved", Options(device="cpu"), method="smooth")
    assert shards(tmp_path / "saved") == shards(tmp_path / "fresh")

    path = tmp_path / "saved-calibration" / path.name
    saved = replace(saved, calib_dataset=str(path))
    with pytest.raises(NybbleError, match="at most --calib-samples 8, --calib-seqlen 64"):
        quantize(model, tmp_path / "out", replace(saved, calib_samples=9))
    with pytest.raises(NybbleError, match="another vocabulary"):
        quantize(str(write_checkpoint(tmp_path / "wider", vocab_size=400)), tmp_path / "out", saved)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(NybbleError, match="cannot read"):
        quantize(model, tmp_path / "out", saved)
    save_file({}, path, {"format": "nybble-calibration", "version": "2"})
    with pytest.raises(NybbleError, match="upgrade nybble"):
        quantize(model, tmp_path / "out", saved)


PEAKS = """
import json, re, sys
from pathlib import Path
from nybble.tools.quantize.job import Options, quantize
options = Options(calib_dataset=sys.argv[1], calib_samples=1, calib_seqlen=16, eval_samples=1, device="cpu")
for model in sys.argv[2:]:
    quantize(model, Path(model + "-out"), options)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def test_peak_memory_does_not_grow_with_the_layers(text, tmp_path):
    """Pages of a mapped file count too. The extra layers weigh 16 MB."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "dtype": "float32"}
    models = [write_checkpoint(tmp_path / str(n), num_hidden_layers=n, **sizes) for n in (2, 10)]
    done = subprocess.run([sys.executable, "-c", PEAKS, text, *models], capture_output=True, check=True)
    few, many = map(json.loads, done.stdout.split())
    assert many - few < 5000  # KiB
