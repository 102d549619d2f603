"""The plan of LoRA adapters' slots, and of their copies on the host."""

import json

import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import adapters as module
from nybble.server.engine.startup.start import backend_for, start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.adapters import projections, write_adapter

COUNT, RANK = 12, 64


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    base = write_checkpoint((root := tmp_path_factory.mktemp("lora")) / "base", group_size=None)
    return str(base), dict.fromkeys(map(str, range(COUNT)), str(write_adapter(root / "one", base, r=RANK)))


def plan(folders, *flags, as_json=True):
    named = [f"{name}={path}" for name, path in folders[1].items()]
    words = ["plan", folders[0], "--adapters", *named, "--session-len", "128", *flags, *["--json"] * as_json]
    output = CliRunner().invoke(nybble, words, catch_exceptions=False).stdout
    return json.loads(output) if as_json else output


def test_slots_follow_the_adapters_the_batch_and_the_memory(folders, tmp_path):
    one = 2 * RANK * sum(map(sum, projections(tmp_path / folders[0]).values()))
    rank = (roomy := plan(folders))["ranks"][0]
    assert roomy["adapter_slots"] == COUNT and rank["adapters_on_host_bytes"] == COUNT * one
    assert COUNT * one <= rank["adapters_bytes"] < 1.01 * COUNT * one
    assert "Adapters: 3 of 12 on the device" in plan(folders, "--max-batch-size", "3", as_json=False)

    least = plan(folders, "--device", "emulator", "--adapter-slots", "1", "--kv-tokens", "128")["ranks"][0]
    used = sum(least[f"{part}_bytes"] for part in ("weights", "adapters", "workspace", "overhead", "kv"))
    tight = plan(folders, "--device", "emulator", "--gpu-memory-gib", str((used + 17 * one) / 2**30))
    assert tight["fits"] and tight["adapter_slots"] == 5


@pytest.mark.exhaustive
def test_slots_that_were_asked_for_are_met_or_refused(folders):
    small = ["--device", "emulator", "--max-batch-size", "1", "--max-loras", "12"]
    rank = plan(folders, *small)["ranks"][0]
    tight = plan(folders, *small, "--gpu-memory-gib", str(rank["adapters_bytes"] / 2**30))
    assert not tight["fits"] and {"--adapter-slots 6", "--adapter-slots 3"} & set(tight["remedies"])


def test_a_card_takes_no_more_than_was_planned(folders):
    options = EngineOptions(folder=folders[0], adapters=folders[1], device="emulator", session_len=128)
    rank, backend = plan(folders, "--device", "emulator")["ranks"][0], backend_for(options)
    free = backend.driver.free_bytes()
    start_runner(options, backend)
    total = sum(rank[f"{part}_bytes"] for part in ("weights", "adapters", "workspace", "kv"))
    assert total - rank["adapters_bytes"] / 2 < free - backend.driver.min_free_bytes <= total


def test_adapters_that_the_host_cannot_keep_are_refused_before_they_load(folders, monkeypatch):
    monkeypatch.setattr(module, "host_bytes", lambda: 1 << 20)
    monkeypatch.setattr(module, "AdapterPool", None)
    with pytest.raises(NybbleError, match="of the host's memory"):
        start_runner(EngineOptions(folder=folders[0], adapters=folders[1], device="cpu"))
