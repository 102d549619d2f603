"""The oracle judges everything else, so it is itself held to the answers of transformers and AutoAWQ."""

import json

import numpy as np
import pytest

from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from support import oracle
from support.golden import CASES


@pytest.mark.parametrize("case", CASES)
def test_the_oracle_agrees_with_other_implementations(fixtures, case):
    folder = fixtures / "golden" / case
    expected = json.loads((folder / "expected.json").read_text())
    for prompt in expected.get("prompts_weight_only", expected["prompts"]):
        ids = prompt["prompt_ids"]
        sequence = ids + prompt["greedy_ids"][:-1]
        rows = oracle.logprobs(folder, sequence, contexts=len(sequence), weights_only=True)
        np.testing.assert_allclose(
            rows[range(len(ids) - 1), ids[1:]], prompt["prompt_logprobs"][1:], atol=1e-4
        )
        top = np.take_along_axis(rows[len(ids) - 1 :], np.array(prompt["top_ids"]), axis=1)
        np.testing.assert_allclose(top, prompt["top_logprobs"], atol=1e-4)


def test_the_oracle_rounds_activations_as_compressed_tensors_does(fixtures):
    """The two agree exactly until one rounding falls the other way, which every later token then feels."""
    folder = fixtures / "golden/llama_ct_w8a8"
    prompt = json.loads((folder / "expected.json").read_text())["prompts"][0]
    ids, wanted = prompt["prompt_ids"], prompt["prompt_logprobs"][1:3]
    rounded, unrounded = (
        oracle.logprobs(folder, ids, weights_only=w)[[0, 1], ids[1:3]] for w in (False, True)
    )
    assert np.abs(rounded - wanted).max() < 1e-4 < 1e-2 < np.abs(unrounded - wanted).min()


@pytest.mark.parametrize("case", [*(f"golden/{case}" for case in CASES), "models/SmolLM2-135M-Instruct-AWQ"])
def test_what_those_implementations_wrote_loads(fixtures, case, caplog):
    config = read_config(fixtures / case)
    weights = open_weights(fixtures / case, config)
    assert (weights.head() is None) == config.tied_embeddings
    last = weights.layer(len(config.layers) - 1)[1]  # the MLP, which a per-layer input may follow
    mlp, matrices = (
        (last.config.experts[0], last.experts[0]) if last.experts else (last.config, last.matrices)
    )
    assert matrices["down"].inputs == len(mlp.channels)
    assert not caplog.text
