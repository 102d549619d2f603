"""Log-probabilities and greedy tokens against those that transformers and the formats' own libraries gave."""

import json
from itertools import product

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support import golden
from support.ranks import BACKENDS, on_ranks

REAL = "models/SmolLM2-135M-Instruct-AWQ"
CASES = [
    (REAL, "numpy"),
    (REAL, "cpu"),
    pytest.param(REAL, "emulator", marks=pytest.mark.exhaustive),
    *product((f"golden/{case}" for case in golden.CASES), BACKENDS),
]
# In nats. The worst errors are 0.00003 on NumPy, and on the CPU's kernels 0.0034, or 0.14 with 4-bit weights.
BOUNDS = {"numpy": 1e-4, "cpu": 0.007, "emulator": 0.05}
BFLOAT16_BOUND, INT8_INPUT_BOUND, W8A8_BOUND = 0.15, 0.3, 0.5


@pytest.mark.parametrize(("case", "backend"), CASES)
def test_golden(fixtures, case, backend):
    check(fixtures, case, backend, tp=1)


def split_cases():
    """`make test` runs the one whose groups do not divide evenly among the ranks."""
    splits = [("numpy", 2), ("numpy", 3), ("numpy", 4), ("cpu", 3), ("emulator", 2)]
    for case, (backend, tp) in product(golden.CASES, splits):
        marks = () if "odd_groups" in case else pytest.mark.exhaustive
        yield pytest.param(case, backend, tp, marks=marks)


@pytest.mark.parametrize(("case", "backend", "tp"), list(split_cases()))
def test_golden_on_several_ranks(fixtures, case, backend, tp):
    if tp > json.loads((fixtures / "golden" / case / "config.json").read_text())["num_attention_heads"]:
        pytest.skip("it has fewer query heads")
    check(fixtures, f"golden/{case}", backend, tp)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [case for case in golden.CASES if "awq" in case])
@pytest.mark.parametrize(("arch", "tp"), list(product((70, 75), (1, 2))))
def test_golden_on_older_cards(fixtures, case, arch, tp):
    check(fixtures, f"golden/{case}", "emulator", tp, arch=arch)


def check(fixtures, case, backend, tp, **options):
    with on_ranks(fixtures / case, tp, **BACKENDS[backend], **options) as (runner, ready):
        compare(fixtures, case, backend, runner, ready)


def bound(case, backend, summary):
    if "w8a8" in case:  # a tiny difference can change an activation's code, and every later token sees that
        return W8A8_BOUND
    if backend == "cpu" and "4-bit" in summary:
        return INT8_INPUT_BOUND
    return BFLOAT16_BOUND if "bfloat16" in summary else BOUNDS[backend]


def compare(fixtures, case, backend, runner, ready):
    prompts = json.loads((fixtures / case / "expected.json").read_text("utf-8"))["prompts"]
    allowed = bound(case, backend, ready.summary)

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

    if "w8a8" in case and backend == "numpy":
        # No code has changed yet at the first positions, and unquantized activations are 0.01 or more off.
        # For the other back ends, see test_mixtures.py::test_w8a8_quantizes_the_input_of_every_projection.
        for prompt, tokens in zip(prompts, scored, strict=True):
            first = [token.logprob for token in tokens[:2]]
            np.testing.assert_allclose(first, prompt["prompt_logprobs"][1:3], atol=1e-4, rtol=0)
