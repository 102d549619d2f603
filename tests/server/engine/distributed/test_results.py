"""Split models against the float64 oracle, which knows nothing of ranks."""

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Span
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.key_bias import add_key_bias
from support.ranks import BACKENDS, NUMPY, on_ranks
from support.scoring import worst_error


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": 64}


BIASES = {"attention_bias": True, "mlp_bias": True}
BOUNDS = {"numpy": 1e-4, "cpu": 0.15, "emulator": 0.03}
CASES = {
    "32001-tokens-on-8": (8, "numpy", {"vocab_size": 32001, **heads(8, 2)}),
    "7-heads-on-3": (3, "numpy", {**heads(7, 7), **BIASES, "intermediate_size": 200, "vocab_size": 321}),
    "10-heads-and-2-kv-on-3": (3, "numpy", {**heads(10, 2), "group_size": 128, "tie_word_embeddings": True}),
    "cut-groups-on-the-cpu": (3, "cpu", {**heads(10, 2), **BIASES, "group_size": 128}),
    # Rank 0 has more heads than decode attention takes, and rank 1 fewer. Both cut groups of o and down.
    "uneven-kernels": (2, "emulator", {**heads(33, 1), **BIASES, "group_size": 64, "intermediate_size": 64}),
}


@pytest.mark.parametrize("case", CASES)
def test_any_shape_matches_the_oracle(tmp_path, capfd, case):
    tp, backend, sizes = CASES[case]
    folder = write_checkpoint(tmp_path, **sizes)
    with on_ranks(folder, tp, **BACKENDS[backend], step_tokens=32, max_batch_size=3) as (runner, ready):
        error = worst_error(runner, folder, prompt_lengths=(40, 3, 1), vocab=ready.vocab_size)
    assert error < BOUNDS[backend]
    assert "WARNING" not in capfd.readouterr().err


def logprobs(runner, tokens, chunk):
    runner.admit(0, tokens, len(tokens), range(-(-len(tokens) // 64)), Sampling())
    rows = []
    for start in range(0, len(tokens), chunk):
        stop = min(start + chunk, len(tokens))
        samples = min(stop - start, runner.limits.step_samples)
        runner.submit([Span(0, start, stop, samples)]).result()
        rows.append(runner.read_logits(samples))
    logits = np.concatenate(rows).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.mark.parametrize("kv_cache", ["int8", "int4"])
def test_a_packed_cache_loses_no_more_on_several_ranks(tmp_path, monkeypatch, kv_cache):
    folder = write_checkpoint(tmp_path / "model", model_type="qwen2", rope_theta=1e6, **heads(6, 2))
    add_key_bias(folder, 50)
    tokens = np.random.default_rng(0).integers(300, size=192).tolist()
    exact, losses = oracle.logprobs(folder, tokens), []
    for tp in (1, 3):  # each gathers its own statistics
        monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / f"cache-{tp}"))
        with on_ranks(folder, tp, kv_cache=kv_cache, **NUMPY) as (runner, _):
            losses.append((np.exp(exact) * (exact - logprobs(runner, tokens, 64))).sum(axis=1).mean())
    assert losses[0] > 0
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


def test_bfloat16_sums_are_for_long_steps_only(tmp_path):
    folder = write_checkpoint(tmp_path)
    tokens = np.random.default_rng(0).integers(300, size=256).tolist()
    exact = oracle.logprobs(folder, tokens)[-64:]
    with on_ranks(folder, 2, all_reduce_dtype="bfloat16", **NUMPY) as (runner, _):
        long, short = (np.abs(logprobs(runner, tokens, chunk)[-64:] - exact).max() for chunk in (256, 128))
    assert short < 1e-4 < long < 0.1
