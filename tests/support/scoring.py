"""Runs prompts through a runner together, and compares every log-probability with the oracle's."""

import numpy as np

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support import oracle


def worst_error(runner, folder, *, prompt_lengths, new_tokens=3, vocab=300):
    rng, loop = np.random.default_rng(0), StepLoop(runner)
    prompts = [rng.integers(0, vocab, length).tolist() for length in prompt_lengths]
    for id, prompt in enumerate(prompts):
        loop.add(Generate(id, prompt, new_tokens, Sampling(seed=id), score_prompt=True))
    tokens = [[] for _ in prompts]
    while loop.busy:
        for output in loop.step():
            assert output.error is None
            tokens[output.id] += [*output.prompt_tokens, *output.tokens]

    errors = []
    for prompt, scored in zip(prompts, tokens, strict=True):
        ids = [prompt[0], *(token.id for token in scored)]
        assert (ids[: len(prompt)], len(ids)) == (prompt, len(prompt) + new_tokens)
        wanted = oracle.logprobs(folder, ids)
        errors += [token.logprob - wanted[position, token.id] for position, token in enumerate(scored)]
    return np.abs(errors).max()
