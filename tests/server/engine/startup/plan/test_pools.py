"""How the plan divides the KV cache between sliding-window layers and the others."""

import json

import pytest
from click.testing import CliRunner

from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.published import GEMMA_4_31B

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
MISTRAL_7B = AWQ | {
    **{"model_type": "mistral", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000},
    **{"max_position_embeddings": 32768, "sliding_window": 4096},
}
# 4 layers keep every page, and 28 a window.
MIXED = MISTRAL_7B | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 4}
MIXED |= {"max_position_embeddings": 131072, "sliding_window": 1024}
LAYER_BYTES = 8 * 128 * 2 * 2  # of a token


@pytest.fixture
def plan(tmp_path):
    def run(config, flags="", as_json=True):
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ["plan", str(tmp_path), *flags.split(), *["--json"] * as_json]
        shown = CliRunner().invoke(nybble, arguments, catch_exceptions=False).stdout
        return json.loads(shown) if as_json else shown

    return run


@pytest.mark.parametrize("flags", ["", "--kv-tokens 131072", "--max-batch-size 1"])
def test_at_128k_gemma_4_31b_takes_under_a_quarter_of_the_kv_that_every_page_would(plan, flags):
    planned = plan(GEMMA_4_31B | AWQ, f"--gpu-memory-gib 79 --session-len 131072 {flags}")
    full, windowed = 10 * 4 * 512 * 2 * 2, 50 * 16 * 256 * 2 * 2  # bytes of a token
    held, tokens = planned["ranks"][0]["kv_bytes"], planned["kv_tokens"]
    assert planned["fits"] and tokens >= planned["session_len"] == 131072
    assert held == tokens * full + planned["window_tokens"] * windowed < tokens * (full + windowed) / 4


def test_short_requests_and_whole_sessions_can_each_use_half_of_the_memory(plan):
    planned = plan(MIXED, "--gpu-memory-gib 24")
    (rank,), tokens, windows = planned["ranks"], planned["kv_tokens"], planned["window_tokens"]
    assert rank["window_pool_bytes"] == 28 * windows * LAYER_BYTES
    assert rank["kv_bytes"] == (4 * tokens + 28 * windows) * LAYER_BYTES
    assert sum(rank[f"{part}_bytes"] for part in ("weights", "workspace", "overhead", "kv")) > 23.98 * 2**30
    assert min(32 * windows, 4 * tokens + 28 * 1024 * tokens / 131072) * LAYER_BYTES > rank["kv_bytes"] / 2
    shown = plan(MIXED, "--gpu-memory-gib 24", as_json=False)
    assert f"{windows} tokens, enough for {windows // 1088} long requests" in shown


def test_the_window_pool_gives_way_to_a_session_that_is_asked_for_and_takes_what_is_left(plan):
    roomy, tight = (plan(MIXED, f"--gpu-memory-gib {gib} --session-len 131072") for gib in (12, 8.2))
    assert tight["fits"] and tight["kv_tokens"] == 131072
    assert 1024 + tight["step_tokens"] < tight["window_tokens"] < roomy["window_tokens"] / 2
    (rank,) = tight["ranks"]
    used = sum(rank[f"{part}_bytes"] for part in ("weights", "workspace", "overhead", "kv"))
    assert 0 <= rank["memory_bytes"] - used < 28 * 64 * LAYER_BYTES


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (MIXED | {"num_hidden_layers": 3, "max_window_layers": 1}, "1.7 --session-len 131072"),
        (MISTRAL_7B | {"num_hidden_layers": 2, "sliding_window": 16384}, "1.35 --session-len 32768"),
    ],
)
def test_each_suggestion_makes_it_fit_and_the_session_is_the_longest_that_does(plan, config, flags):
    planned = plan(config, flags := f"--gpu-memory-gib {flags}")
    offered = [line.split(",")[0] for line in planned["remedies"]]
    assert not planned["fits"] and f"--session-len {planned['kv_tokens']}" in offered
    assert all(plan(config, f"{flags} {line}")["fits"] for line in offered)
    assert not plan(config, f"{flags} --session-len {planned['kv_tokens'] + 64}")["fits"]


def test_where_every_layer_has_a_window_a_session_may_outgrow_the_pool(plan):
    planned = plan(MISTRAL_7B, "--gpu-memory-gib 6.2")
    assert planned["session_len"] == 32768 > 2 * planned["kv_tokens"] == 2 * planned["window_tokens"]
    assert planned["ranks"][0]["kv_bytes"] == 32 * planned["kv_tokens"] * LAYER_BYTES
    assert plan(MISTRAL_7B, "--gpu-memory-gib 24 --kv-tokens 16384")["window_tokens"] == 16384


def test_steps_get_shorter_where_that_lets_a_session_outgrow_the_pool(plan):
    planned = plan(MISTRAL_7B | {"num_key_value_heads": 32}, "--gpu-memory-gib 7.5")
    assert (planned["session_len"], planned["step_tokens"]) == (32768, 512)


def test_a_longer_prefill_is_not_paid_for_by_the_window_pool(plan):
    tight, roomy = (plan(MIXED, f"--gpu-memory-gib {gib} --session-len 131072") for gib in (9, 24))
    assert (tight["prefill_step_tokens"], roomy["prefill_step_tokens"]) == (2048, 8192)


@pytest.mark.parametrize("flags", ["--session-len 1024", "--kv-tokens 1024"])
def test_a_window_that_no_session_outgrows_has_no_pool(plan, flags):
    planned = plan(MIXED, f"--gpu-memory-gib 24 {flags}")
    assert planned["window_tokens"] == 0
    assert planned["ranks"][0]["kv_bytes"] == 32 * planned["kv_tokens"] * LAYER_BYTES


def test_the_pools_that_are_allocated_are_those_of_the_plan(plan, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    write_checkpoint(tmp_path, model_type="qwen2", max_position_embeddings=32768, **windows)
    planned = plan(None, "--device emulator --max-batch-size 2")
    driver = EmulatedDriver(memory_bytes=1 << 30)
    options = EngineOptions(folder=str(tmp_path), device="emulator", max_batch_size=2)
    runner, ready = start_runner(options, EmulatorBackend(driver))
    tokens, windows = (64 * len(state.cache.pool) for state in runner._states if state)
    assert (tokens, windows) == (planned["kv_tokens"], planned["window_tokens"]) and windows < tokens / 8
    assert f"KV pool of {tokens} tokens, and {windows} for sliding windows of 64" in ready.summary
    total = sum(planned["ranks"][0][f"{part}_bytes"] for part in ("weights", "workspace", "kv"))
    assert 0.95 * total <= (1 << 30) - driver.min_free_bytes <= total
