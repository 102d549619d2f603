"""The plan of a model with recurrent states."""

import json
import logging
from dataclasses import replace

import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.selfcheck import result_cache
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import overlap_check
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint

# The published sizes of Qwen3.6-27B's language model.
QWEN_27B = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
}
STATE_BYTES = 48 * 48 * (128 * 128 * 4 + 3 * 3 * 128 * 2)
A_4090 = ["--quantize", "awq", "--gpu-memory-gib", "23.65"]
PARTS = ("weights", "workspace", "states", "snapshots", "kv")


def shown(folder, *flags):
    return CliRunner().invoke(nybble, ["plan", str(folder), *flags], catch_exceptions=False).stdout


def plan(folder, *flags):
    return json.loads(shown(folder, "--json", *flags))


def allocated(rank):
    return sum(rank[f"{part}_bytes"] for part in PARTS)


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))
    return tmp_path


def test_the_27b_fits_a_24_gb_card_in_4_bits_with_half_of_the_rest_for_kv(qwen):
    planned = plan(qwen, *A_4090)
    (rank,), slots, snapshots = planned["ranks"], planned["max_batch_size"], planned["snapshots"]
    assert planned["fits"] and planned["step_tokens"] >= 1024 and planned["session_len"] >= 32768
    assert 10 <= slots <= snapshots <= slots + 1
    assert (rank["states_bytes"], rank["snapshots_bytes"]) == (slots * STATE_BYTES, snapshots * STATE_BYTES)
    assert rank["kv_bytes"] == planned["kv_tokens"] * 16 * 4 * 256 * 2 * 2
    assert 1 <= rank["kv_bytes"] / ((slots + snapshots) * STATE_BYTES) < 1.15
    assert 23.6 * 2**30 < allocated(rank) + rank["overhead_bytes"] <= 23.65 * 2**30


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flag", "named"), [("--max-batch-size", "states of a batch of 200"), ("--snapshots", "200 snapshots")]
)
def test_too_many_states_are_refused_with_about_the_most_that_fit(tmp_path, flag, named):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B | {"num_hidden_layers": 4, "vocab_size": 512}))
    card = ["--gpu-memory-gib", "5"]
    text = shown(tmp_path, *card, flag, "200")
    assert "fits: no" in text and named in text
    most = int(text.split(f"  {flag} ")[1].split()[0])
    assert [plan(tmp_path, *card, flag, str(most + more))["fits"] for more in (0, 10)] == [True, False]


@pytest.mark.exhaustive
def test_states_give_way_to_a_session_that_was_asked_for(qwen):
    planned = plan(qwen, *A_4090, "--session-len", "100000")
    assert (planned["fits"], planned["session_len"]) == (True, 100000)
    assert 2 <= planned["max_batch_size"] <= planned["snapshots"] < 10


def test_a_model_is_planned_as_it_will_be_once_quantized(tmp_path):
    wide, packed = (write_checkpoint(tmp_path / str(size), group_size=size) for size in (None, 128))
    assert plan(wide, *A_4090) == plan(packed, *A_4090[2:]) != plan(wide, *A_4090[2:])


def test_a_model_that_fits_only_in_4_bits_is_told_so(tmp_path):
    wide, packed = (write_checkpoint(tmp_path / str(size), group_size=size) for size in (None, 128))
    for folder in (wide, packed):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 1 << 18}))
        (folder / "model.safetensors").unlink()
    roomy, tiny = (["--device", "cpu", "--gpu-memory-gib", size] for size in ("0.35", "0.01"))
    assert plan(wide, *roomy)["remedies"][0].startswith("--quantize awq, ")
    assert plan(wide, *roomy, "--quantize", "awq")["fits"]
    assert "quantize" not in shown(wide, *tiny).split("\n", 1)[1] + shown(packed, *tiny).split("\n", 1)[1]
    with pytest.raises(NybbleError, match="It would fit with a 4-bit checkpoint, which `nybble quantize`"):
        start_runner(EngineOptions(folder=str(wide), device="cpu", gpu_memory_gib=0.35, random_weights=True))


@pytest.mark.exhaustive
def test_a_batch_that_is_refused_is_also_offered_a_size_that_leaves_a_cache(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B | {"num_hidden_layers": 4, "vocab_size": 512}))
    card = ["--gpu-memory-gib", "5"]
    remedies = plan(tmp_path, *card, "--max-batch-size", "200")["remedies"]
    (offered,) = (line.split(",")[0].split() for line in remedies if "prefix cache" in line)
    planned = plan(tmp_path, *card, *offered)
    assert min(planned["snapshots"], planned["max_batch_size"]) >= 16 and planned["session_len"] >= 32768


def test_a_batch_that_crowds_the_snapshots_out_gets_a_notice(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder, flags = (
        write_checkpoint(tmp_path, model_type="qwen3_5_text"),
        ["--device=cpu", "--max-batch-size=8"],
    )
    (rank,) = plan(folder, *flags, "--kv-tokens=1024", "--snapshots=0")["ranks"]
    sizes = {"max_batch_size": 8, "kv_tokens": 1024, "gpu_memory_gib": (allocated(rank) + 1024) / 2**30}
    for change, notices in (({"snapshots": 0}, 0), ({"gpu_memory_gib": 1}, 0), ({}, 1)):
        start_runner(EngineOptions(folder=str(folder), device="cpu", **sizes | change))
        assert caplog.text.count("too few snapshots") == notices


def test_a_model_with_no_states_takes_no_snapshots(tmp_path):
    with pytest.raises(NybbleError, match="--snapshots is for a model with recurrent states"):
        start_runner(EngineOptions(folder=str(write_checkpoint(tmp_path)), device="cpu", snapshots=2))


@pytest.mark.parametrize(
    "sizes",
    [{"gpu_memory_gib": 0.06}, {"max_batch_size": 1, "snapshots": 0, "kv_tokens": 64}],
    ids=["full", "pools too small to hide what the trials borrow"],
)
def test_the_peak_is_the_plan(tmp_path, monkeypatch, sizes):
    """No kernel runs, since only the allocations matter."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 16, "max_position_embeddings": 4096}
    folder = write_checkpoint(tmp_path / "model", model_type="qwen3_5_text", **heads)
    driver = EmulatedDriver()
    driver.card, free = replace(driver.card, overlaps=True), driver.free_bytes()
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(driver, "load", lambda *_: None)
    monkeypatch.setattr(Kernel, "launch", lambda *_, **__: None)
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: True)
    monkeypatch.setattr(overlap_check._Trial, "finding", lambda _: None)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    planned = plan(folder, "--device", "emulator", *flags)

    options = EngineOptions(folder=str(folder), device="emulator", **sizes)
    limits = start_runner(options, EmulatorBackend(driver))[0].limits
    assert (limits.slots, limits.snapshots) == (planned["max_batch_size"], planned["snapshots"])
    total = allocated(planned["ranks"][0])
    assert 0.98 * total * bool(limits.snapshots) <= free - driver.min_free_bytes <= total
