"""Each family and format, served on the CPU, against the float64 oracle."""

import numpy as np
import pytest
from click.testing import CliRunner

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Span
from nybble.models.families.table import FAMILIES
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from support import oracle
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
OVERRIDES = {
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3_moe": {"moe_intermediate_size": 64, "mlp_only_layers": [1]},
    "glm4_moe": {"moe_intermediate_size": 64, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {"intermediate_size": 96},
    **{name: {"moe_intermediate_size": 32} for name in ("deepseek_v3", "kimi_k2", "glm4_moe_lite")},
    "mixtral": {"intermediate_size": 64},
    "gemma3": {"rope_scaling": {"rope_type": "linear", "factor": 8}},
    "gemma4": GEMMA4_WHOLE,
    "internlm": {"num_key_value_heads": 4},
    "phi3": {"sliding_window": 24, "partial_rotary_factor": 0.75},
    "smollm3": {"no_rope_layers": [1, 0]},
}
TWINS = (
    "gemma3_text",
    "gemma4_text",
    "qwen3_5_text",
    "qwen3_5_moe",
    "kimi_k2",
    "glm4_moe_lite",
    "ministral3",
)  # each differs from another family only in names
PROMPTS = np.random.default_rng(0).integers(300, size=(3, 48)).tolist()


def write(folder, family, **options):
    return write_checkpoint(folder, model_type=family, **HEADS | OVERRIDES.get(family, {}) | options)


def served_logprobs(runner):
    def of(prompt):
        runner.admit(0, prompt, len(prompt), range(1), Sampling())
        runner.submit([Span(0, 0, len(prompt), len(prompt))]).result()
        return oracle.log_softmax(runner.read_logits(len(prompt)).astype(np.float64))

    return np.concatenate(list(map(of, PROMPTS)))


def exact_logprobs(folder):
    return np.concatenate([oracle.logprobs(folder, prompt) for prompt in PROMPTS])


def divergence(exact, other):
    """The median, of several prompts: a router's near tie is an outlier, and so are the tokens after it."""
    return np.median((np.exp(exact) * (exact - other)).sum(axis=1))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=pytest.mark.exhaustive if name in TWINS else ()) for name in FAMILIES]
)
def test_a_family_serves_quantizes_and_splits_with_a_packed_cache(tmp_path, family):
    dense, awq = write(tmp_path / "dense", family), tmp_path / "awq"
    with on_ranks(dense, 1, step_tokens=32, **NUMPY) as (runner, _):
        assert worst_error(runner, dense, prompt_lengths=(70, 3)) < 1e-4
    with on_ranks(dense, 1, step_tokens=32) as (runner, _):
        assert worst_error(runner, dense, prompt_lengths=(70, 3)) < 0.015

    flags = ["--device", "cpu", "--calib-samples", "2", "--calib-seqlen", "32", "--eval-samples", "1"]
    flags += ["--group-size", "32"]
    result = CliRunner().invoke(nybble, ["quantize", str(dense), "--work-dir", str(awq), *flags])
    assert result.exit_code == 0, result.output
    exact, rounded = map(exact_logprobs, (dense, awq))
    with on_ranks(awq, 2, kv_cache="int8", **NUMPY) as (runner, ready):
        served = served_logprobs(runner)
    assert 0 < divergence(exact, rounded) < 0.5
    assert "int8" in ready.summary.lower() and divergence(rounded, served) < 0.002


@pytest.mark.parametrize(("family", "bound"), [("gpt_oss", 0.15), ("glm4_moe", 0.04)])
def test_sinks_and_half_turned_heads_with_a_cache_of_4_bits(tmp_path, family, bound):
    folder = write(tmp_path, family)
    with on_ranks(folder, 1, kv_cache="int4") as (runner, _):
        served = served_logprobs(runner)
    assert bound / 4 < divergence(exact_logprobs(folder), served) < bound
