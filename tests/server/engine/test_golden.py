"""Log-probabilities and greedy tokens against those that transformers and the formats' own libraries gave."""

import json
from itertools import product

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.models.config import read_config
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support import golden
from support.ranks import on_ranks

REAL = "models/SmolLM2-135M-Instruct-AWQ"
CASES = [
    (REAL, "cpu"),
    pytest.param(REAL, "emulator", marks=pytest.mark.exhaustive),
    *product((f"golden/{case}" for case in golden.CASES), ("cpu", "emulator")),
]


@pytest.mark.parametrize(("case", "device"), CASES)
def test_golden(fixtures, case, device):
    check(fixtures, case, device, tp=1)


def split_cases():
    """CI runs the one whose groups divide by nothing."""
    for case, (device, tp) in product(golden.CASES, [("cpu", 2), ("cpu", 3), ("cpu", 4), ("emulator", 2)]):
        marks = () if "odd_groups" in case else pytest.mark.exhaustive
        yield pytest.param(case, device, tp, None, marks=marks)
    for case, arch, tp in product([case for case in golden.CASES if "awq" in case], (70, 75), (1, 2)):
        yield pytest.param(case, "emulator", tp, arch, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("case", "device", "tp", "arch"), list(split_cases()))
def test_golden_on_several_ranks_and_older_cards(fixtures, case, device, tp, arch):
    if tp > read_config(fixtures / "golden" / case).heads:
        pytest.skip("it has fewer query heads")
    check(fixtures, f"golden/{case}", device, tp, arch=arch)


def check(fixtures, case, device, tp, **options):
    with on_ranks(fixtures / case, tp, device=device, **options) as (runner, ready):
        compare(fixtures, case, device, runner, ready)


def compare(fixtures, case, device, runner, ready):
    prompts = json.loads((fixtures / case / "expected.json").read_text("utf-8"))["prompts"]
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
