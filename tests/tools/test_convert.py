import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from nybble.server.generate.inputs import InputProcessor
from nybble.tools import convert as module
from nybble.tools.cli import nybble
from nybble.tools.convert_folder import staging_folder
from nybble.tools.dev.synthetic.decoder import write_checkpoint


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", group_size=64, num_hidden_layers=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "deep" / "out"


@pytest.fixture
def convert(source, out):
    def convert(*flags, model=source):
        return CliRunner().invoke(nybble, ["convert", str(model), "--dst_path", str(out), *map(str, flags)])

    return convert


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_skipped_tower_is_kept_with_its_infinite_bounds(convert, out, tmp_path):
    model, name = write_checkpoint(tmp_path / "gemma", model_type="gemma4"), "model.audio_tower.a.input_min"
    path = model / "model.safetensors"
    save_file(load_file(path) | {name: np.array(-np.inf, np.float32)}, path)
    assert convert(model=model).exit_code == 0
    assert load_file(out / "model.safetensors")[name].tolist() == -np.inf


def test_the_copy_stands_alone_with_the_same_tensors(convert, source, out, tmp_path, monkeypatch):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in source.iterdir():  # as in the hub's cache
        (snapshot / path.name).symlink_to(path)
    monkeypatch.setattr(module, "SHARD_BYTES", 100_000)
    assert "AWQ 4-bit in groups of 64" in convert(model=snapshot).stdout
    wanted = load_file(source / "model.safetensors")
    shutil.rmtree(source)

    homes = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert homes.keys() == wanted.keys() and len(set(homes.values())) > 1
    for name, file in homes.items():
        np.testing.assert_array_equal(load_file(out / file)[name], wanted[name], strict=True)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert InputProcessor(out).tokenizer.encode("X") == [88]


def test_another_tokenizer_and_template(convert, out, tmp_path):
    other = write_checkpoint(tmp_path / "other", num_hidden_layers=1)
    (other / "tokenizer_config.json").write_text('{"bos_token": "<|endoftext|>", "add_bos_token": true}')
    (other / "additional_chat_templates").mkdir()
    (other / "additional_chat_templates/default.jinja").write_text("would win over the chosen one")
    template = '{"user": "U", "assistant": "A", "stop_words": ["<|im_start|>", "Z"]}'
    assert convert("--tokenizer-path", other / "tokenizer.json", "--chat-template", template).exit_code == 0
    model = InputProcessor(out)
    assert model.chat_prompt([{"role": "user", "content": "X"}], [], {}).text == "<|endoftext|>UXA"
    assert model.tokenizer.stop_ids == {ord("Z"), 318, 319}


def test_it_overwrites_only_when_asked_and_only_the_model(convert, source, out):
    write_checkpoint(out, shards=2, num_hidden_layers=1)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert "or --overwrite" in convert().stderr
    assert "own folder" in convert("--overwrite", model=out).stderr
    assert "stop word" in convert("--overwrite", "--chat-template", "llama3").stderr
    assert contents(out) == before
    (out / ".converting").mkdir()  # what a killed run leaves
    (out / ".converting" / "model-00009-of-00009.safetensors").touch()
    assert convert("--overwrite", "True").exit_code == 0
    assert contents(out).keys() == {*contents(source), "notes.txt"}


def spoil(source, name, change):
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {name: change(tensors[name])}, source / "model.safetensors")


def fail_with(error):
    def save(tensors, path, metadata):
        path.write_bytes(b"half")
        raise error

    return save


FAULTS = {
    "lm_head.weight holds nan": lambda source, patch: spoil(source, "lm_head.weight", lambda x: x * np.nan),
    "lm_head.weight has shape [319": lambda source, patch: spoil(source, "lm_head.weight", lambda x: x[1:]),
    "has no tokenizer.json": lambda source, patch: (source / "tokenizer.json").unlink(),
    "0.0 MB free": lambda source, patch: patch(shutil, "disk_usage", lambda _: SimpleNamespace(free=9)),
    "No space left": lambda source, patch: patch(module, "save_file", fail_with(OSError("No space left"))),
    "Aborted": lambda source, patch: patch(module, "save_file", fail_with(KeyboardInterrupt())),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_failure_is_named_and_leaves_nothing(convert, source, out, monkeypatch, words):
    FAULTS[words](source, monkeypatch.setattr)
    result = convert()
    assert result.exit_code == 1 and words in result.stderr and ".converting" not in result.stderr
    assert not out.parent.exists()


def test_claims_that_the_files_contradict_and_a_second_run(convert, out):
    assert "the weights are AWQ 4-bit in groups of 64" in convert("--model-format", "hf").stderr
    assert "--group-size is 128, but" in convert("--group-size", 128).stderr
    assert not out.parent.exists()
    with staging_folder(out, overwrite=False):
        assert "another run" in convert("--overwrite").stderr


UNRELATED = [
    "model-finetuned.safetensors",
    "model.safetensors.bak",
    "pytorch_model_best.bin",
    "tokenizer.py",
    "vocab.csv",
    "chat_template.md",
    "words.tiktoken",
    "LICENSE",
    "upload.py",
]


def with_code(folder, module, licence):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModel": f"{module}.Model"}}))
    (folder / f"{module}.py").write_text(f"# of {folder.name}")
    (folder / "LICENSE").write_text(licence)
    return folder


@pytest.mark.parametrize("earlier", [False, True])
def test_overwrite_touches_no_unrelated_file(convert, source, out, earlier):
    out.mkdir(parents=True)
    if earlier:
        write_checkpoint(out, shards=2, num_hidden_layers=1)
    for name in UNRELATED:
        (out / name).write_text("mine")
    wanted = contents(source).keys() | UNRELATED
    (source / "upload.py").write_text("theirs")
    assert convert("--overwrite").exit_code == 0
    assert contents(out).keys() == wanted
    assert {(out / name).read_text() for name in UNRELATED} == {"mine"}


@pytest.mark.parametrize(
    ("earlier", "name"),
    [
        (False, "config.json"),
        (False, "tokenizer.json"),
        (False, "model.safetensors"),
        (False, "chat_template.jinja"),  # the new model has none, and would use this
        (True, "LICENSE"),
        (True, "modeling.py"),
        (True, "adapter_config.json"),
    ],
)
def test_a_clash_is_an_error_before_anything_changes(convert, source, out, earlier, name, monkeypatch):
    with_code(source, "modeling", "terms")
    out.mkdir(parents=True)
    if earlier:
        write_checkpoint(out, num_hidden_layers=1)
    (out / name).write_text('{"model_type": "llama", "learning_rate": 0.1}')
    before = contents(out)
    monkeypatch.setattr(module, "save_file", fail_with(AssertionError("too late")))
    result = convert("--overwrite")
    assert result.exit_code == 1 and f"holds {name}, " in result.stderr
    assert contents(out) == before


def test_a_converted_models_code_and_licence_go_with_it(convert, source, out, tmp_path):
    first = with_code(write_checkpoint(tmp_path / "first", num_hidden_layers=1), "modeling_a", "old terms")
    assert convert(model=first).exit_code == 0
    assert convert("--overwrite", model=with_code(source, "modeling_b", "new terms")).exit_code == 0
    assert contents(out).keys() == contents(source).keys() and (out / "LICENSE").read_text() == "new terms"


@pytest.mark.parametrize("name", ["LICENSE", "LICENSE.md"])
def test_a_users_licence_stays_though_a_model_had_the_same(convert, out, tmp_path, name):
    first = with_code(write_checkpoint(tmp_path / "first", num_hidden_layers=1), "modeling", "Apache 2.0")
    out.mkdir(parents=True)
    (out / name).write_text("Apache 2.0")
    assert convert("--overwrite", model=first).exit_code == 0
    assert convert("--overwrite").exit_code == 0
    assert [path.name for path in out.glob("LICENSE*")] == [name]


def test_a_swap_that_is_cut_short_is_undone(convert, out, monkeypatch):
    write_checkpoint(out, shards=2, num_hidden_layers=1)
    before, rename = contents(out), Path.rename
    for last in (1, len(before), len(before) + 3):
        calls = itertools.count(1)

        def cut(source, target, last=last, calls=calls):
            rename(source, target)
            if next(calls) == last:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", cut)
        assert convert("--overwrite").exit_code == 1
        assert contents(out) == before
