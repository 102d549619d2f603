"""Whole models against the float64 oracle, and the sizes that start-up chooses or refuses."""

import logging

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.spans import Span
from nybble.server.engine.graphs import buckets
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.devices import GPU_BYTES, AsGpu
from support.scoring import worst_error

MODELS = {
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 200, "vocab_size": 321},
    "llama-awq-32": {"group_size": 32, "intermediate_size": 160, "num_key_value_heads": 2},
    "qwen2-awq-128": {"model_type": "qwen2", "group_size": 128, "head_dim": 128, "num_attention_heads": 3},
    "qwen2-tied-bf16": {"model_type": "qwen2", "dtype": "bfloat16", "tie_word_embeddings": True},
    "llama-fp32": {"dtype": "float32"},
}


def start(folder, backend=None, **options):
    return start_runner(EngineOptions(folder=str(folder), **{"device": "cpu", **options}), backend)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("model", MODELS)
def test_log_probabilities_match_the_oracle(tmp_path, caplog, device, model):
    folder = write_checkpoint(tmp_path, **MODELS[model])
    dtype = "float32" if device == "cpu" else "auto"
    runner, ready = start(folder, device=device, dtype=dtype, max_batch_size=4, step_tokens=48)
    assert ("bfloat16" in ready.summary) == ("bf16" in model and device == "emulator")
    allowed = 1e-4 if device == "cpu" else 0.2 if "bf16" in model else 0.03
    assert worst_error(runner, folder, prompt_lengths=(70, 3, 1)) < allowed
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_a_residual_far_past_float16s_range(tmp_path, dtype):
    folder = write_checkpoint(tmp_path, dtype="bfloat16")
    tensors = load_file(folder / "model.safetensors")
    down = tensors["model.layers.0.mlp.down_proj.weight"]
    down[5] = (down[5].astype(np.float32) * 2e5).astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    runner, _ = start(folder, device="emulator", dtype=dtype, max_batch_size=1)
    assert worst_error(runner, folder, prompt_lengths=(12,)) < 0.2


def test_a_decode_step_is_two_graphs_and_two_copies(tmp_path, monkeypatch):
    driver = EmulatedDriver()
    runner, _ = start(write_checkpoint(tmp_path), EmulatorBackend(driver), max_batch_size=4)
    worst_error(runner, tmp_path, prompt_lengths=(3,))
    calls = []
    for name in ("allocate", "copy_to_device", "copy_to_host"):
        monkeypatch.setattr(driver, name, lambda *_, name=name: calls.append(name))
    monkeypatch.setattr("nybble.gpu.cuda.kernel.Kernel.launch", lambda *_, **__: calls.append("launch"))
    monkeypatch.setattr(type(driver.capture(lambda: None)), "replay", lambda _: calls.append("replay"))
    runner.submit([Span(slot, 3, 4, samples=1) for slot in range(3)])
    assert calls == ["copy_to_device", "replay", "replay", "copy_to_host"]


def test_buckets_end_at_the_limit_and_waste_little():
    assert buckets(1) == [1]
    assert buckets(20) == [1, 2, 4, 8, 16, 20]
    sizes = buckets(2048)
    assert sizes[-1] == 512
    assert all(min(size for size in sizes if size >= rows) <= max(1.5 * rows, 16) for rows in range(1, 513))


def test_on_a_gpu_the_pool_takes_all_but_the_reserve(tmp_path, caplog):
    backend, folder = AsGpu(memory_bytes=GPU_BYTES), write_checkpoint(tmp_path, group_size=128)
    runner, _ = start(folder, backend)
    assert (runner.limits.slots, runner.limits.tokens_beside_decodes) == (256, 2048)
    assert 256 << 20 < backend.driver.free_bytes() < 257 << 20
    assert worst_error(runner, folder, prompt_lengths=(150, 90, 9)) < 0.03
    assert not caplog.records


def test_the_default_pool_off_a_gpu_is_at_most_a_gibibyte(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = write_checkpoint(tmp_path, max_position_embeddings=2**21)
    runner, ready = start(folder, dtype="float32", max_batch_size=1)
    token_bytes = 2 * 2 * 64 * 4  # layers, key and value, head size, float32
    assert runner.limits.pages * 64 == ready.session_len == 2**30 // token_bytes
    assert "limited to the KV pool's 1048576 tokens" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"session_len": 2000}, "--session-len is 2000, and this model takes 2 to 1024"),
        ({"session_len": 1}, "--session-len is 1,"),
        ({"session_len": 500, "kv_tokens": 200}, "--session-len is 500, and the KV pool holds 256 tokens"),
        ({"kv_tokens": 2**31 - 1}, r"2048\.00 GiB for 2147483648 tokens of KV.* --kv-tokens \d+"),
        ({"max_batch_size": 2**31 - 1}, "--max-batch-size is 2147483647, and at most 4096"),
    ],
)
def test_sizes_that_cannot_be_met_are_refused_with_both_figures(tmp_path, options, message):
    with pytest.raises(NybbleError, match=message):
        start(write_checkpoint(tmp_path), dtype="float32", **options)


def test_weights_that_cannot_fit_are_refused_before_loading(tmp_path):
    folder = write_checkpoint(tmp_path)
    config = (
        (folder / "config.json").read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1000')
    )
    (folder / "config.json").write_text(config)
    with pytest.raises(NybbleError, match=r"needs \d\.\d+ GiB and has 0\.25 GiB: 0\.28 GiB of weights"):
        start(folder, EmulatorBackend(EmulatedDriver(memory_bytes=2**28)), random_weights=True)
