"""Times steps and draft passes at start-up, for draft_policy.py. All ranks make the same launches."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np

from ...gpu.sampling import Sampling
from ...gpu.spans import IN_SLOT, PAGE_TOKENS, VERIFY_ROWS, DrafterCosts, Span
from .runner import Runner

SIZES = (1, 2, 4, 6, 8, 16, 32, VERIFY_ROWS)
ROUNDS = 3  # over all the sizes, so that a busy moment spoils only one time of each. The fastest counts.
BOUND_BY_ARITHMETIC = 2  # once a step costs so many of one row, a larger one costs in proportion


def measure_costs(runner: Runner, on_all_ranks: Callable[[bool], bool]) -> DrafterCosts:
    """It overwrites slots and pages, so it must come before any request."""
    limits, device, verifier = runner.limits, runner.decoder.device, runner.verifier
    assert limits.drafter
    assert verifier
    length = min(PAGE_TOKENS, limits.session_len - 1, limits.step_tokens)
    each = min(1 + limits.drafts, length)  # rows in a span
    most = min(limits.slots * each, limits.step_tokens, limits.step_samples)
    rng = np.random.default_rng(0)  # tokens that differ, to reach a mixture's many experts
    for slot in range(min(limits.slots, VERIFY_ROWS)):
        tokens = rng.integers(runner.decoder.config.vocab_size, size=length + 1).tolist()
        runner.admit(slot, tokens, len(tokens), (), Sampling(temperature=0))

    def step(spans: list[Span]) -> None:
        runner.submit(spans).result()

    def draft(spans: list[Span]) -> None:
        runner.run_drafter([spans], ())
        device.read(verifier.rejected)  # to wait

    steps, passes, catch_up = dict[int, float](), dict[int, float](), math.inf
    for _ in range(ROUNDS):
        for size in sorted({min(size, most) for size in SIZES}):
            lengths = [min(each, size - first) for first in range(0, size, each)]
            spans = [
                Span(slot, 0, n, n, (slot % limits.pages,), (IN_SLOT,) * (n - 1))
                for slot, n in enumerate(lengths)
            ]
            steps[size] = min(steps.get(size, math.inf), _micros(step, spans))
            spans = [Span(slot, 0, n, n) for slot, n in enumerate(lengths)]
            passes[size] = min(passes.get(size, math.inf), _micros(draft, spans))
            if on_all_ranks(steps[size] > BOUND_BY_ARITHMETIC * min(steps.values())):
                break
        catch_up = min(catch_up, _micros(draft, [Span(0, 0, length, 0)]))
    return DrafterCosts(limits.drafter.is_layer, _table(steps), _table(passes), math.ceil(catch_up / length))


def _micros(run: Callable[[list[Span]], None], spans: list[Span]) -> float:
    start = time.perf_counter()
    run(spans)
    return 1e6 * (time.perf_counter() - start)


def _table(micros: dict[int, float]) -> tuple[int, ...]:
    """For 0 to VERIFY_ROWS rows. Noise only adds time, so no size costs more than a larger one did."""
    sizes, rows = sorted(micros), np.arange(VERIFY_ROWS + 1)
    least = [min(micros[size] for size in sizes[index:]) for index in range(len(sizes))]
    table = np.interp(rows, sizes, least) * np.maximum(rows / sizes[-1], 1)
    return tuple(np.ceil(table).astype(int).tolist())
