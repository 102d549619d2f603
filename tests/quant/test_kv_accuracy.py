"""What the key transform buys, on whole models and through the serving path."""

import json
import logging

import numpy as np
import pytest
from click.testing import CliRunner

from nybble.gpu.cpu import packed_kv
from nybble.gpu.kv_cache import KvFormat
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import kv_choice
from nybble.server.engine.startup.kv_choice import PASSAGE
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.key_bias import add_key_bias

QWEN = {"model_type": "qwen2", "num_hidden_layers": 4, "rope_theta": 1e6, "max_position_embeddings": 4096}
KEY_SIZE = 1.3  # the RMS of the synthetic model's keys


def evaluate(folder, kv_cache, *flags):
    """On text that the statistics have not seen, and in windows longer than theirs."""
    text = folder.parent / "text.txt"
    text.write_text(PASSAGE.read_text("utf-8")[::-1] * 2, "utf-8")
    command = ["eval", str(folder), "--reference", str(folder), "--text", str(text), "--kv-cache", kv_cache]
    flags = flags or ("--device", "cpu", "--dtype", "float32", "--window-tokens", "1500")
    return json.loads(CliRunner().invoke(nybble, [*command, "--json", *flags], catch_exceptions=False).stdout)


def use_plain_min_max(monkeypatch):
    """Each token's own least and greatest value, in the model's own basis, in every layer."""

    def formats(statistics, config, bits, session_len):
        kv_heads = len(config.attention_blocks[0].kv_heads)
        shape = (kv_heads, 1 + -(-session_len // 64), 64)
        return [KvFormat(4, np.ones((kv_heads, 4, 64), np.float32), np.zeros(shape, np.float16))] * len(bits)

    def quantize(x, bits):
        low, step = x.min(axis=-1, keepdims=True), np.ptp(x, axis=-1, keepdims=True) / 15
        return np.rint((x - low) / step).astype(np.uint16), np.concatenate([step, low], axis=-1)

    monkeypatch.setattr(kv_choice, "make_formats", formats)
    monkeypatch.setattr(packed_kv, "hadamard", lambda size: np.eye(size, dtype=np.float32))
    monkeypatch.setattr(packed_kv, "quantize", quantize)


def test_int4_survives_a_qwen2_key_bias_that_ruins_min_max(tmp_path, monkeypatch):
    usual = evaluate(write_checkpoint(tmp_path / "usual", **QWEN), "int4")["kl"]
    biased = add_key_bias(write_checkpoint(tmp_path / "biased", **QWEN), 40 * KEY_SIZE)
    result = evaluate(biased, "int4")
    assert "in int4;" in result["engine"]  # with no layer in more bits
    assert 0 < result["kl"] < 2 * usual
    use_plain_min_max(monkeypatch)
    assert evaluate(tmp_path / "usual", "int4")["kl"] < 3 * usual
    assert evaluate(biased, "int4")["kl"] > 10 * usual


def test_the_kernels_survive_it_too(tmp_path):
    """They round a key with its centre to float16, which NumPy does not."""
    flags = ("--device", "emulator", "--windows", "1", "--window-tokens", "200", "--max-batch-size", "1")
    usual = evaluate(write_checkpoint(tmp_path / "usual", **QWEN), "int4", *flags)["kl"]
    result = evaluate(
        add_key_bias(write_checkpoint(tmp_path / "biased", **QWEN), 40 * KEY_SIZE), "int4", *flags
    )
    assert "in int4;" in result["engine"]
    assert 0 < result["kl"] < 2 * usual


def test_a_bias_that_turns_within_a_page_costs_its_layers_more_bits(tmp_path):
    usual = evaluate(write_checkpoint(tmp_path / "usual", **QWEN), "int4")["kl"]
    biased = add_key_bias(write_checkpoint(tmp_path / "biased", **QWEN), 40 * KEY_SIZE, slow_only=False)
    result = evaluate(biased, "int4")
    assert "in int4 but for layers 0, 3 in int8, which int4 would ruin;" in result["engine"]
    assert "3 in float32, which int8 would ruin;" in evaluate(biased, "int8")["engine"]
    assert result["kl"] < 2 * usual


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.exhaustive)])
def test_the_kernels_lose_what_numpy_loses(tmp_path, dtype):
    folder = write_checkpoint(tmp_path / "model", dtype=dtype, group_size=128)
    flags = ("--windows", "2", "--window-tokens", "130", "--max-batch-size", "1", "--device")
    for kv_cache, most in (("int8", 1e-3), ("int4", 0.2)):
        kernels = evaluate(folder, kv_cache, *flags, "emulator")["kl"]
        numpy = evaluate(folder, kv_cache, *flags, "cpu", "--dtype", "float32")["kl"]
        assert 0 < numpy < most
        assert abs(kernels - numpy) < 0.25 * numpy + (3e-4 if dtype == "bfloat16" else 1e-5)


def test_the_pool_holds_as_many_more_tokens_as_the_format_allows(tmp_path):
    folder = write_checkpoint(tmp_path, max_position_embeddings=2**19, head_dim=128)
    for name, head_bytes in (("auto", 256), ("int8", 132), ("int4", 68)):
        _, ready = start_runner(EngineOptions(folder=str(folder), device="cpu", kv_cache=name))
        assert f"KV pool of {2**30 // (2 * 2 * head_bytes) // 64 * 64} tokens (1.00 GiB)" in ready.summary


def test_statistics_are_cached_until_the_checkpoint_changes_and_are_the_same_each_time(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)
    folder = write_checkpoint(tmp_path / "model")

    def measures():
        caplog.clear()
        start_runner(EngineOptions(folder=str(folder), device="cpu", kv_cache="int4"))
        return "Measuring" in caplog.text

    assert [measures(), measures()] == [True, False]
    (entry,) = (tmp_path / "cache" / "kv").iterdir()
    first = entry.read_bytes()
    entry.write_bytes(first[:-1] + bytes([first[-1] ^ 1]))
    assert measures()
    assert entry.read_bytes() == first
    write_checkpoint(folder, seed=1)
    assert measures()


@pytest.mark.parametrize(
    ("kv_cache", "most"), [pytest.param("int8", 0.0005, marks=pytest.mark.exhaustive), ("int4", 0.022)]
)
def test_a_real_model(fixtures, kv_cache, most):
    model, text = fixtures / "models/SmolLM2-135M-Instruct-AWQ", fixtures / "text/evaluation.txt"
    command = ["eval", model, "--reference", model, "--text", text, "--kv-cache", kv_cache, "--windows", 1]
    result = json.loads(CliRunner().invoke(nybble, [*map(str, command), "--device", "cpu", "--json"]).stdout)
    assert f"in {kv_cache};" in result["engine"]
    assert 0 < result["kl"] < most
