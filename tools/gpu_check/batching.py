"""Batching must not change an answer: staggered requests on a small KV pool, each against a solo run.

The solo run scores the batched run's tokens (teacher forcing), so a near tie cannot make the two diverge.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ... import NybbleError
from ...gpu.sampling import Sampling
from ...gpu.spans import PAGE_TOKENS, Limits, Span, pages_for
from ...server.engine.ipc.messages import Generate, Output
from ...server.engine.loop import StepLoop, StepRunner

# The scenario uses this much of the runner, however large that is, and so takes the same steps everywhere.
LIMITS = Limits(slots=6, session_len=3 * PAGE_TOKENS, pages=7, step_tokens=96, step_samples=6)
REQUESTS, SNAPSHOTS = 20, 4  # only a recurrent model has snapshots
_CANCEL_AT = {2: 0, 7: 1, 12: 3, 17: 0}  # these requests are cancelled once they have this many tokens


@dataclass(frozen=True)
class BatchingResult:
    worst_error: float  # between log-probabilities; NaN if any was
    tokens: int  # that were compared
    distinct: int  # values among their log-probabilities
    prefix_hits: int  # requests that began from the prefix cache
    preemptions: int
    cancellations: int  # requests that ended unfinished
    leaked_pages: int


def check_batching(runner: StepRunner, vocab_size: int, solo: StepRunner | None = None) -> BatchingResult:
    """Run the scenario on an idle runner that is at least as large as `LIMITS`.

    The solo runs are on the same runner, unless another is given.
    """
    requests = _make_requests(vocab_size)
    loop = StepLoop(runner, replace(LIMITS, snapshots=min(runner.limits.snapshots, SNAPSHOTS)))
    outputs = _run_batched(loop, requests)
    answers = {id: [token for output in got for token in output.tokens] for id, got in outputs.items()}
    errors: list[float] = []
    for request in requests:
        if answer := answers[request.id]:
            alone = _score_alone(solo or runner, request.prompt, [token.id for token in answer])
            errors += [abs(token.logprob - logprob) for token, logprob in zip(answer, alone, strict=True)]
    return BatchingResult(
        worst_error=float(np.max(errors)),
        tokens=len(errors),
        distinct=len({token.logprob for answer in answers.values() for token in answer}),
        prefix_hits=sum(any(output.cached_tokens for output in got) for got in outputs.values()),
        preemptions=loop.preemptions,
        cancellations=sum(not any(output.finish for output in got) for got in outputs.values()),
        leaked_pages=LIMITS.pages - loop.free_pages,
    )


def _make_requests(vocab_size: int) -> list[Generate]:
    """Prompts end just short of a page, so each answer soon needs another. Half share their first page."""
    lengths, ids = random.Random(0), random.Random(1)
    common = ids.choices(range(vocab_size), k=PAGE_TOKENS)
    requests = []
    for id in range(REQUESTS):
        own = ids.choices(range(vocab_size), k=PAGE_TOKENS - lengths.randint(1, 5))
        sampling = Sampling(temperature=0.8 if id % 3 else 0.0, seed=id)
        requests.append(Generate(id, own if id % 2 else common + own, lengths.randint(5, 9), sampling))
    return requests


def _run_batched(loop: StepLoop, requests: Sequence[Generate]) -> dict[int, list[Output]]:
    """One request arrives before each step. Returns the outputs of each."""
    outputs: dict[int, list[Output]] = {}
    while loop.busy or len(outputs) < len(requests):
        if len(outputs) < len(requests):
            arrival = requests[len(outputs)]
            outputs[arrival.id] = []
            loop.add(arrival)
        for output in loop.step():
            if output.error:
                raise NybbleError(f"request {output.id} of the batching check failed: {output.error}")
            outputs[output.id].append(output)
        for id, tokens in _CANCEL_AT.items():
            if id in outputs and len(outputs[id]) == tokens:
                loop.cancel(id)
    return outputs


def _score_alone(runner: StepRunner, prompt: list[int], answer: list[int]) -> list[float]:
    """The answer's log-probabilities from one slot with its pages in order, and no scheduler."""
    tokens = prompt + answer
    runner.admit(0, tokens, len(tokens), (), Sampling())
    limits = runner.limits
    logprobs: list[float] = []
    start = 0
    while start < len(tokens) - 1:
        first_sample = max(start, len(prompt) - 1)
        stop = min(len(tokens) - 1, start + limits.step_tokens, first_sample + limits.step_samples)
        new_pages = tuple(range(pages_for(start), pages_for(stop)))
        span = Span(0, start, stop, max(stop - first_sample, 0), new_pages)
        logprobs += runner.submit([span]).result()["logprob"].tolist()
        start = stop
    return logprobs
