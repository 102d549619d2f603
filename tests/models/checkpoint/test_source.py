"""The real hub client, against a small hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from nybble import NybbleError
from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.source import resolve_model
from nybble.models.config import read_config
from nybble.server.adapters import resolve_served
from nybble.server.engine.distributed.cluster.fingerprint import ModelFingerprint
from nybble.server.engine.ipc.messages import OWN_ADAPTER, EngineOptions
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.adapters import write_adapter

NAME, COMMIT = "someone/tiny", "c0" * 20
NEEDED = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the repository NAME, and notes each file sent in `server.sent`."""

    def do_GET(self):
        folder, route = self.server.folder, self.path.partition("?")[0]
        files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        if NAME not in route:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in route and route.rpartition("/")[2] not in ("main", "v1.0", COMMIT):
            self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in route:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": digest(b)} for n, b in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif route.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(info).encode())
        elif self.server.gated:
            self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            name = route.partition(f"{COMMIT}/")[2]
            self.server.sent.add(name)
            self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})

    do_HEAD = do_GET

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent, server.gated = tmp_path / "published", set(), False
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("layout", ["single", "sharded", "named"])
def test_only_what_is_needed_is_fetched_and_then_works_offline(hub, monkeypatch, layout):
    write_checkpoint(hub.folder, shards=3 if layout == "sharded" else 1)
    if layout == "named":
        (hub.folder / "model.safetensors").rename(hub.folder / "tiny-fp16.safetensors")
    needed = {path.name for path in hub.folder.iterdir()}
    (hub.folder / "original").mkdir()
    for spare in ("consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "run.py"):
        (hub.folder / spare).write_text(spare)

    folder = resolve_model(NAME)
    assert hub.sent == needed
    open_weights(folder, read_config(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(NAME) == folder


@pytest.mark.parametrize("indexed", [True, False])
def test_older_files_are_fetched_where_there_are_no_others(hub, indexed):
    write_checkpoint(hub.folder)
    (hub.folder / "tokenizer.json").rename(hub.folder / "tokenizer.model")
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model-1.bin")
    (hub.folder / "added_tokens.json").write_text("{}")
    if indexed:
        (hub.folder / "pytorch_model.bin.index.json").write_text(
            '{"weight_map": {"a": "pytorch_model-1.bin"}}'
        )
    needed = {path.name for path in hub.folder.iterdir()}
    for spare in ("training_args.bin", "tokenization_internlm.py"):
        (hub.folder / spare).write_text(spare)
    resolve_model(NAME)
    assert hub.sent == needed


def test_a_hub_id_may_name_a_revision_and_a_cache(hub, tmp_path):
    write_checkpoint(hub.folder)
    folder = resolve_model(f"{NAME}@v1.0", cache=str(tmp_path / "other"))
    assert (
        folder.name == COMMIT
        and (folder / "model.safetensors").exists()
        and not (tmp_path / "cache/models--someone--tiny").exists()
    )
    with pytest.raises(NybbleError, match="no branch, tag or commit 'v2'"):
        resolve_model(f"{NAME}@v2")


def test_a_model_is_refused_before_its_weights_are_fetched(hub):
    (write_checkpoint(hub.folder) / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(NybbleError, match="gpt2"):
        resolve_model(NAME)
    assert hub.sent == NEEDED


def test_a_benchmark_can_do_without_the_weights(hub):
    write_checkpoint(hub.folder)
    assert read_config(resolve_model(NAME, weights=False)).hidden == 128
    assert hub.sent == NEEDED


def test_each_reason_for_no_download_is_told_apart(hub, monkeypatch):
    (write_checkpoint(hub.folder) / "model.safetensors").rename(hub.folder / "model.gguf")
    with pytest.raises(NybbleError, match=r"has no safetensors or pytorch_model\*\.bin"):
        resolve_model(NAME)
    shutil.rmtree(constants.HF_HUB_CACHE)
    with pytest.raises(NybbleError, match=r"someone/else.*no such model"):
        resolve_model("someone/else")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(NybbleError, match="the cache lacks it"):
        resolve_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.gated = True
    with pytest.raises(NybbleError, match=r"gated.*HF_TOKEN"):
        resolve_model(NAME)


def test_a_folder_is_taken_as_it_is(hub):
    write_checkpoint(Path(NAME))
    assert resolve_model(NAME) == resolve_model(f"{NAME}/config.json") == Path(NAME)
    with pytest.raises(NybbleError, match="is a file"):
        resolve_model(f"{NAME}/model.safetensors")


@pytest.mark.parametrize(
    "name", [NAME, f"./{NAME}", f"/{NAME}", f"{NAME}/", "~/tiny", "~nobody-here/x", "tiny", "", "x" * 300]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    write_checkpoint(hub.folder)
    Path("someone").mkdir()
    with pytest.raises(NybbleError, match="there is no folder"):
        resolve_model(name)
    assert not hub.sent


@pytest.mark.parametrize("command", ["convert", "quantize", "calibrate"])
def test_weights_with_an_adapter_beside_them_are_refused(hub, command):
    (write_checkpoint(hub.folder) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    flags = {"quantize": "--work-dir out", "calibrate": "--work-dir out"}
    for name in (NAME, str(hub.folder)):
        result = CliRunner().invoke(nybble, [command, name, *flags.get(command, "").split()])
        assert result.exit_code == 1 and "holds an adapter" in result.output, result.output
    assert "model.safetensors" not in hub.sent


def test_an_adapter_on_the_hub_is_served_over_the_base_that_it_names(hub, tmp_path):
    base = write_checkpoint(tmp_path / "base", num_hidden_layers=1)
    write_adapter(hub.folder, base, base_model_name_or_path=str(base))
    shutil.copy(base / "config.json", hub.folder)  # as some trainers do
    found = resolve_served(EngineOptions(folder=NAME, adapters={"again": f"{NAME}@v1.0"}))
    assert found.folder == str(base) and list(found.adapters) == [OWN_ADAPTER, "again"]
    assert all(Path(each, "adapter_model.safetensors").exists() for each in found.adapters.values())


def test_a_node_that_fetches_no_weights_finds_that_base_too_and_the_adapters_template(hub, tmp_path):
    base = write_checkpoint(tmp_path / "base", num_hidden_layers=1)
    write_adapter(hub.folder, base, base_model_name_or_path=str(base))
    shutil.copy(base / "config.json", hub.folder)
    (hub.folder / "chat_template.jinja").write_text("its own")
    replica = resolve_served(EngineOptions(folder=str(base), adapters={OWN_ADAPTER: NAME}))
    assert Path(replica.adapters[OWN_ADAPTER], "chat_template.jinja").exists()
    assert resolve_served(EngineOptions(folder=NAME), weights=False).folder == str(base)


def test_an_adapter_is_checked_against_a_hub_base_at_its_revision_before_the_weights_come(hub, tmp_path):
    write_checkpoint(hub.folder, num_hidden_layers=1, intermediate_size=512)
    base = write_checkpoint(tmp_path / "base", num_hidden_layers=1)
    for revision, words in (("v9", "no branch, tag or commit 'v9'"), ("v1.0", "for another base")):
        adapter = write_adapter(tmp_path / "a", base, base_model_name_or_path=NAME, revision=revision)
        with pytest.raises(NybbleError, match=words):
            resolve_served(EngineOptions(folder=str(adapter)))
    assert "config.json" in hub.sent and "model.safetensors" not in hub.sent


def test_a_hub_model_with_an_adapter_beside_it_is_both_and_is_found_again_on_a_node(hub):
    write_adapter(hub.folder, write_checkpoint(hub.folder, num_hidden_layers=1))
    found = resolve_served(EngineOptions(folder=NAME))
    assert found.adapters == {OWN_ADAPTER: found.folder}
    for adapter, file in ((False, "model.safetensors"), (True, "adapter_model.safetensors")):
        fingerprint = ModelFingerprint.of(Path(found.folder), weights=not adapter, adapter=adapter)
        shutil.rmtree(constants.HF_HUB_CACHE)
        assert (fingerprint.locate() / file).exists()


@pytest.mark.parametrize("whole", [True, False])
def test_vocab_and_merges_are_fetched_only_in_place_of_a_whole_tokenizer(hub, whole):
    (write_checkpoint(hub.folder) / "additional_chat_templates").mkdir()
    for name in ("vocab.json", "merges.txt", "additional_chat_templates/tool_use.jinja"):
        (hub.folder / name).write_text(name)
    if not whole:
        (hub.folder / "tokenizer.json").unlink()
    resolve_model(NAME, weights=False)
    assert "additional_chat_templates/tool_use.jinja" in hub.sent
    assert hub.sent & {"vocab.json", "merges.txt"} == (set() if whole else {"vocab.json", "merges.txt"})


@pytest.mark.parametrize("shards", [1, 2])
def test_the_weights_that_the_config_names_win(hub, shards):
    tuned = write_checkpoint(Path("tuned"), seed=1, shards=shards)
    wanted = open_weights(tuned, read_config(tuned)).final_norm()
    usual = "model.safetensors" + ".index.json" * (shards > 1)
    chosen = (tuned / usual).rename(tuned / usual.replace("model", "tuned")).name
    write_checkpoint(hub.folder, transformers_weights=chosen)
    for path in tuned.glob("*.safetensors*"):
        shutil.copy(path, hub.folder)
    assert CliRunner().invoke(nybble, ["convert", NAME]).exit_code == 0
    for folder in (hub.folder, resolve_model(NAME), Path("workspace")):
        assert (open_weights(folder, read_config(folder)).final_norm() == wanted).all()
    assert "model.safetensors" not in hub.sent
