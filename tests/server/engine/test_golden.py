"""Log-probabilities and greedy tokens against those that transformers and the formats' own libraries gave."""

import json

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.messages import EngineOptions, Generate
from nybble.server.engine.startup import start_runner
from support import golden

CASES = ["models/SmolLM2-135M-Instruct-AWQ", *(f"golden/{case}" for case in golden.CASES)]


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("case", CASES)
def test_golden(fixtures, case, device):
    prompts = json.loads((fixtures / case / "expected.json").read_text("utf-8"))["prompts"]
    runner, ready = start_runner(EngineOptions(folder=str(fixtures / case), device=device, max_batch_size=4))
    allowed = 1e-3 if device == "cpu" else 0.15 if "bfloat16" in ready.summary else 0.05
    if "w8a8" in case:  # transformers in float16 is 0.31 from itself in float32, as roundings fall otherwise
        allowed = 0.6

    loop, scored = StepLoop(runner), [[] for _ in prompts]
    for id, prompt in enumerate(prompts):
        ids = prompt["prompt_ids"] + prompt["greedy_ids"]
        loop.add(Generate(id, ids, 0, Sampling(top_logprobs=1), score_prompt=True))
    while loop.busy:
        for output in loop.step():
            scored[output.id] += output.prompt_tokens

    for prompt, tokens in zip(prompts, scored, strict=True):
        wanted = prompt["prompt_logprobs"][1:] + [top[0] for top in prompt["top_logprobs"]]
        np.testing.assert_allclose([token.logprob for token in tokens], wanted, atol=allowed, rtol=0)
        for token in tokens[len(prompt["prompt_ids"]) - 1 :]:  # the greedy token is the best, or ties with it
            assert token.top[0][1] - token.logprob <= allowed
