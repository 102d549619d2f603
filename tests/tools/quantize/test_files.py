"""What a run publishes, what it leaves alone, and what may not change between its two halves."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.quant.weights import layerwise, work_dir
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize.job import Options, calibrate, quantize

SAVED = "calibration.safetensors"
OUTPUT = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "quantization_report.json",
    "model.safetensors.index.json",
    *(f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)),
}
CPU = Options(device="cpu")


@pytest.fixture
def options(options):
    return replace(options, calib_samples=2, calib_seqlen=16, eval_samples=1)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("model-*")}


def update(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("named", [None, ".", SAVED, "text"])
def test_the_calibration_file_moves_out_and_is_kept(named, model, options, tmp_path, monkeypatch):
    saved = calibrate(model, out := tmp_path / "out", options).read_bytes()
    (earlier := tmp_path / "out-calibration").mkdir()
    (earlier / SAVED).write_text("of an earlier run")
    monkeypatch.chdir(out)
    quantize(
        model, Path(), options if named == "text" else replace(CPU, calib_dataset=named), method="smooth"
    )
    assert contents(out).keys() == OUTPUT
    assert contents(tmp_path / "out-calibration-2") == {SAVED: saved}
    assert contents(earlier) == {SAVED: b"of an earlier run"}


def test_a_run_cut_while_it_publishes_resumes_with_its_calibration(model, options, tmp_path, monkeypatch):
    saved, rename = calibrate(model, out := tmp_path / "out", options).read_bytes(), Path.rename
    for cut in (SAVED, "tokenizer.json", "config.json"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                Path, "rename", lambda a, b, cut=cut: (interrupt if a.name == cut else rename)(a, b)
            )
            quantize(model, out, CPU, method="smooth")
        assert not (out / "config.json").exists()
    (out / "config.json").write_text("mine")
    with pytest.raises(NybbleError, match=r"config\.json has appeared"):
        quantize(model, out, CPU, method="smooth")
    (out / "config.json").unlink()
    assert quantize(model, out, CPU, method="smooth").calibration_text == "text.txt"
    assert contents(out).keys() == OUTPUT
    assert [path.read_bytes() for path in tmp_path.rglob(SAVED)] == [saved]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-calibration"]


def test_calibrate_cut_at_its_very_end_leaves_its_file_in_place(model, options, tmp_path, monkeypatch):
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", lambda a, b: rename(a, b).name == SAVED and interrupt())
        calibrate(model, tmp_path / "out", options)
    assert calibrate(model, tmp_path / "out", options).exists()


def test_calibration_with_nowhere_to_go_is_refused_at_once(model, options, tmp_path, monkeypatch):
    calibrate(model, tmp_path, options)
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "is_mount", lambda path: path == tmp_path)
    with pytest.raises(NybbleError, match="move it out, and give it as --calib-dataset"):
        quantize(model, tmp_path, CPU)
    assert contents(tmp_path) == before


def test_only_the_models_files_are_published(options, text, tmp_path):
    source = write_checkpoint(tmp_path / "private" / "source")
    classes = {"AutoModel": "modeling_x.Model", "AutoConfig": "../upload.Config"}
    update(source / "config.json", auto_map=classes, _name_or_path=str(source))
    update(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["splitter.T", None]})
    update(source / "tokenizer_config.json", name_or_path=str(source))
    wanted = {
        "modeling_x.py": "import upload\nfrom .layers import Layer\n",
        "layers.py": "def f():\n    from . import modeling_x, rotary\n",
        "rotary.py": "",
        "splitter.py": "",
        "LICENSE.txt": "terms",
        "merges.txt": "",
        "additional_chat_templates/rag.jinja": "{{ messages }}",
    }
    others = "upload.py tokenizer_training_corpus.txt tokenizer.py vocab.csv chat_template.md LICENSE_KEY"
    (source / "additional_chat_templates").mkdir()
    for name, content in (wanted | dict.fromkeys(others.split(), "secret")).items():
        (source / name).write_text(content)
    quantize(str(source), tmp_path / "out", options, method="smooth", eval_text=text)
    published = contents(tmp_path / "out")
    assert published.keys() == OUTPUT | wanted.keys()
    for private in (str(tmp_path), str(text.parent), text.read_text()[:20]):
        assert not [name for name, data in published.items() if private.encode() in data]


def test_another_programs_partial_folder_is_left_alone(model, options, tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial/thesis.pdf").write_text("half of a transfer")
    with pytest.raises(NybbleError, match=r"\.partial/thesis\.pdf"):
        quantize(model, tmp_path, options, method="rtn")
    assert contents(tmp_path) == {".partial/thesis.pdf": b"half of a transfer"}


def nudge(name, at):
    def change(tensors):
        tensors[f"model.layers.0.{name}"][at] += 1

    return lambda folder, edit: edit(folder, change)


CHANGES = {
    "rope": ("config.json", lambda folder, _: update(folder / "config.json", rope_theta=77.0)),
    "bias": ("the model", nudge("self_attn.q_proj.bias", 5)),
    "head-norm": ("the model", nudge("self_attn.k_norm.weight", 5)),
    "one-weight": ("the model", nudge("mlp.up_proj.weight", (7, 9))),
    "template": ("chat_template.jinja", lambda folder, _: (folder / "chat_template.jinja").write_text("x")),
    "removed": ("generation_config.json", lambda folder, _: (folder / "generation_config.json").unlink()),
    "eval-text": ("--eval-text", lambda folder, _: (folder / "eval.txt").write_text("other words " * 20)),
}


@pytest.fixture(scope="module")
def half_done(text, tmp_path_factory):
    folder, write_layer = tmp_path_factory.mktemp("half"), layerwise.write_layer
    source = write_checkpoint(folder / "source", model_type="qwen3", head_dim=64, attention_bias=True)
    shutil.copy(text, source / "eval.txt")
    options = Options(calib_dataset=str(text), calib_samples=2, calib_seqlen=16, eval_samples=1, device="cpu")

    def run(folder):
        source = folder / "source"
        quantize(str(source), folder / "out", options, method="smooth", eval_text=source / "eval.txt")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(layerwise, "write_layer", lambda *args: (interrupt if args[2] else write_layer)(*args))
        run(folder)
    return folder, run


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_does_not_resume_on_changed_input(change, half_done, tmp_path, edit):
    (folder, run), (named, make) = half_done, CHANGES[change]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    make(tmp_path / "source", edit)
    with pytest.raises(NybbleError, match=f"unfinished run in which {named} was"):
        run(tmp_path)
    assert contents(tmp_path / "out") == contents(folder / "out")


def test_a_run_resumes_on_the_same_values_saved_again(half_done, tmp_path, edit, caplog):
    folder, run = half_done
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    update(Path(edit(tmp_path / "source", lambda tensors: None)) / "config.json")
    caplog.set_level("INFO")
    run(tmp_path)
    assert "Resuming after layer 1 of 2" in caplog.text


def test_layers_whose_settings_are_lost_are_not_used(half_done, tmp_path, edit):
    folder, run = half_done
    for copy in (tmp_path / "resumed", tmp_path / "fresh"):
        shutil.copytree(folder, copy)
        CHANGES["bias"][1](copy / "source", edit)
    (tmp_path / "resumed/out" / work_dir.PARTIAL / "job.json").unlink()
    shutil.rmtree(tmp_path / "fresh/out")
    run(tmp_path / "resumed")
    run(tmp_path / "fresh")
    assert shards(tmp_path / "resumed/out") == shards(tmp_path / "fresh/out")


@pytest.mark.parametrize("change", ["rope", "bias"])
def test_statistics_of_a_model_that_has_changed_are_not_used(change, options, tmp_path, edit):
    source = write_checkpoint(tmp_path / "source", attention_bias=True)
    saved = replace(CPU, calib_dataset=str(calibrate(str(source), tmp_path / "saved", options)))
    CHANGES[change][1](source, edit)
    quantize(str(source), tmp_path / "reused", saved, method="smooth")
    quantize(str(source), tmp_path / "fresh", options, method="smooth")
    assert shards(tmp_path / "reused") == shards(tmp_path / "fresh")


@pytest.mark.parametrize("suffix", [".txt", ".parquet", ".txt.zst"])
def test_names_that_are_not_utf_8(suffix, model, text, tmp_path):
    name, table = os.fsdecode("café".encode("latin-1")), pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": [text.read_text()]}), table)
    packed = {".parquet": table.getvalue(), ".txt.zst": pyarrow.compress(text.read_bytes(), "zstd")}
    (file := tmp_path / f"{name}{suffix}").write_bytes(packed.get(suffix, text.read_bytes()))
    source = shutil.copytree(model, tmp_path / f"{name}-model")
    shared = [source, "--work-dir", tmp_path / name, "--device", "cpu"]
    for line in (
        ["calibrate", *shared, "--calib-dataset", file, "--calib-samples", 1, "--calib-seqlen", 8],
        ["quantize", *shared, "--eval-text", file, "--method", "smooth"],
        ["convert", tmp_path / name, "--dst-path", tmp_path / f"{name}-copy"],
        ["convert", source, "--dst-path", tmp_path / f"{name}-copy", "--overwrite"],
        ["eval", source, "--text", text, "--device", "cpu", "--window-tokens", 8, "--json"],
    ):
        result = CliRunner().invoke(nybble, list(map(str, line)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / name / "quantization_report.json").read_text())
    assert report["calibration_text"] == report["held_out_text"] == f"caf\ufffd{suffix}"
