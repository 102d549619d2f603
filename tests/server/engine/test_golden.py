"""Log-probabilities and greedy tokens against those that transformers and AutoAWQ gave."""

import json

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.messages import EngineOptions, Generate
from nybble.server.engine.startup import start_runner

CASES = [
    "models/SmolLM2-135M-Instruct-AWQ",
    "golden/llama_mha",
    "golden/llama_gqa_odd_vocab_sharded",
    "golden/llama3_rope_tied_bf16",
    "golden/llama_awq_g64",
    "golden/qwen2",
    "golden/qwen2_yarn",
    "golden/qwen2_awq_g128_odd_groups",
]


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("case", CASES)
def test_golden(fixtures, case, device):
    prompts = json.loads((fixtures / case / "expected.json").read_text("utf-8"))["prompts"]
    runner, ready = start_runner(EngineOptions(folder=str(fixtures / case), device=device, max_batch_size=4))
    allowed = 1e-3 if device == "cpu" else 0.15 if "bfloat16" in ready.summary else 0.05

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
