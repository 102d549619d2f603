"""Phi-3's two sets of factors: for short prompts, long ones, and answers that cross the trained length."""

import numpy as np
import pytest

from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.sampling import Sampling
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.quant.weights.arrays import Arrays
from nybble.quant.weights.stepper import Stepper, capacity_for
from nybble.quant.weights.streams import embed
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.draining import drain
from support.ranks import NUMPY, on_ranks

TRAINED, NEW = 72, 12
TOKENS = np.random.default_rng(0).integers(300, size=100).tolist()
FACTORS = {"short_factor": np.linspace(1, 2, 24).tolist(), "long_factor": np.linspace(1, 30, 24).tolist()}
PHI = {"model_type": "phi3", "num_hidden_layers": 1, "partial_rotary_factor": 0.75}
PHI |= {"original_max_position_embeddings": TRAINED, "rope_scaling": {"type": "su", **FACTORS}}


def worst_error(loop, folder, *requests):
    """Each token is as if all before it had been the prompt."""
    errors, outputs = [], drain(loop, *requests)
    for request in requests:
        for choice in range(request.n):
            tokens = [token for each in outputs[request.id] if each.choice == choice for token in each.tokens]
            ids = [*request.prompt, *(token.id for token in tokens)]
            assert len(tokens) == NEW
            short, long = (oracle.logprobs(folder, ids, length) for length in (TRAINED, TRAINED + 1))
            wanted = np.concatenate([short[:TRAINED], long[TRAINED:]])[len(request.prompt) - 1 : -1]
            errors += [token.logprob - row[token.id] for token, row in zip(tokens, wanted, strict=True)]
    return np.abs(errors).max()


def request(length, **options):
    return Generate(length, TOKENS[:length], NEW, Sampling(seed=length), **options)


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_each_token_has_the_factors_of_the_length_so_far(tmp_path, tp):
    folder = write_checkpoint(tmp_path, **PHI)
    with on_ranks(folder, tp, **NUMPY) as (runner, _):
        loop = StepLoop(runner)
        # The last position that it reads is the last of the trained length.
        assert worst_error(loop, folder, request(TRAINED - NEW + 1)) < 1e-4
        assert loop.stats.preemptions == 0
        assert worst_error(loop, folder, request(66, n=2), request(TRAINED)) < 1e-4
        assert loop.stats.preemptions == 3
        # The cache now has their first page with each set of factors.
        assert worst_error(loop, folder, request(TRAINED + 1), request(65)) < 1e-4


@pytest.mark.parametrize("length", [TRAINED, TRAINED + 1])
def test_calibration_takes_the_factors_that_serving_would(tmp_path, length):
    config = read_config(folder := write_checkpoint(tmp_path, **PHI))
    weights, device = open_weights(folder, config), CpuDevice(capacity_for(config, length, 1))
    stepper, residuals = (
        Stepper(device, Arrays(device), weights, length, 1),
        embed(weights, np.array([TOKENS[:length]])),
    )
    for block in weights.layer(0):
        stepper.advance(block, residuals)
    logits = stepper.normed(residuals, weights.final_norm()) @ weights.head().values.T
    wanted = oracle.logprobs(folder, TOKENS[:length], length)
    np.testing.assert_allclose(oracle.log_softmax(logits), wanted, atol=2e-4)


def test_draft_tokens_stop_at_the_trained_length(tmp_path):
    folder = write_checkpoint(tmp_path, **PHI)
    with on_ranks(folder, 1, speculate="ngram", **NUMPY) as (runner, _):
        loop = StepLoop(runner)
        repeats = Generate(0, TOKENS[:40] + [7] * 25, NEW, Sampling(temperature=0), logit_bias={7: 100.0})
        assert worst_error(loop, folder, repeats) < 1e-4
        assert loop.stats.accepted > 0 and loop.stats.preemptions == 1
