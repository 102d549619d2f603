"""Sessions that outgrow the trained length, with prompts on both sides of it in the same steps."""

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.ranks import on_ranks

TRAINED, SESSION, NEW = 72, 256, 6
TOKENS = np.random.default_rng(0).integers(300, size=SESSION).tolist()
LLAMA = {"rope_scaling": {"type": "dynamic", "factor": 4}}


def worst_error(loop, folder, lengths):
    """transformers takes the base from the prompt's length, and then from each new token's position."""
    for length in lengths:
        loop.add(Generate(length, TOKENS[:length], NEW, Sampling(seed=length)))
    answers, errors = {length: [] for length in lengths}, []
    while loop.busy:
        for output in loop.step():
            answers[output.id] += output.tokens
    for length, tokens in answers.items():
        ids = TOKENS[:length] + [token.id for token in tokens]
        contexts = SESSION if length > TRAINED else np.maximum(np.arange(len(ids)) + 1, length)
        wanted = oracle.logprobs(folder, ids, contexts)[length - 1 : -1]
        errors += [token.logprob - row[token.id] for token, row in zip(tokens, wanted, strict=True)]
    assert len(errors) == NEW * len(lengths)
    return np.abs(errors).max()


@pytest.mark.parametrize(
    ("config", "tp", "options", "allowed"),
    [
        ({"model_type": "internlm"}, 1, {"dtype": "float32"}, 1e-4),
        (LLAMA, 2, {"dtype": "float32", "batch_invariant": True}, 1e-4),
        (LLAMA, 1, {}, 0.03),
        (LLAMA, 1, {"kv_cache": "int8"}, 0.15),  # with plain RoPE, 0.11; with the other table, over 4
        (LLAMA, 1, {"device": "emulator"}, 0.03),
    ],
    ids=["internlm", "ranks", "cpu", "int8", "emulator"],
)
def test_each_prompt_has_the_base_of_its_kind(config, tp, options, allowed, tmp_path):
    folder = write_checkpoint(tmp_path, max_position_embeddings=TRAINED, num_hidden_layers=1, **config)
    with on_ranks(folder, tp, session_len=SESSION, **options) as (runner, _):
        loop = StepLoop(runner)
        assert worst_error(loop, folder, [20, TRAINED + 1]) < allowed
        # Each now finds a first page of its own tokens in the cache, which only the long one may use.
        assert worst_error(loop, folder, [TRAINED, 100]) < allowed
