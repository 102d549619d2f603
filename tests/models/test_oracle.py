"""The oracle judges everything else, so it is itself held to the answers of transformers and AutoAWQ."""

import json

import numpy as np
import pytest

from nybble.models.config import read_config
from nybble.models.weights import open_weights
from support import oracle

CASES = [
    "llama_mha",
    "llama_gqa_odd_vocab_sharded",
    "llama3_rope_tied_bf16",
    "llama_awq_g64",
    "qwen2",
    "qwen2_yarn",
    "qwen2_awq_g128_odd_groups",
]


@pytest.mark.parametrize("case", CASES)
def test_the_oracle_agrees_with_other_implementations(fixtures, case):
    folder = fixtures / "golden" / case
    for prompt in json.loads((folder / "expected.json").read_text())["prompts"]:
        ids = prompt["prompt_ids"]
        rows = oracle.logprobs(folder, ids + prompt["greedy_ids"][:-1])
        np.testing.assert_allclose(
            rows[range(len(ids) - 1), ids[1:]], prompt["prompt_logprobs"][1:], atol=1e-4
        )
        top = np.take_along_axis(rows[len(ids) - 1 :], np.array(prompt["top_ids"]), axis=1)
        np.testing.assert_allclose(top, prompt["top_logprobs"], atol=1e-4)


@pytest.mark.parametrize("case", [*(f"golden/{case}" for case in CASES), "models/SmolLM2-135M-Instruct-AWQ"])
def test_what_those_implementations_wrote_loads(fixtures, case, caplog):
    config = read_config(fixtures / case)
    weights = open_weights(fixtures / case, config)
    assert (weights.head() is None) == config.tied_embeddings
    assert weights.layer(config.layers - 1).down.inputs == config.intermediate
    assert not caplog.text
