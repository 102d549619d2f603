"""Times steps and draft passes at start-up, for draft_policy.py. All ranks make the same launches."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ...gpu.sampling import Sampling
from ...gpu.spans import IN_SLOT, PAGE_TOKENS, VERIFY_ROWS, DrafterCosts, Span
from .runner import Runner

SIZES = (1, 2, 4, 6, 8, 16, 32, VERIFY_ROWS)
REPEATS = 3  # the fastest counts
BOUND_BY_ARITHMETIC = 2  # once a step costs so many of one row, a larger one costs in proportion


def measure_costs(runner: Runner, on_all_ranks: Callable[[bool], bool]) -> DrafterCosts:
    """It overwrites slots and pages, so it must come before any request."""
    limits, device = runner.limits, runner.decoder.device
    assert limits.drafter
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
        device.read(runner.rejected)

    sizes, steps, passes = list[int](), list[float](), list[float]()
    for size in sorted({min(size, most) for size in SIZES}):
        spans = [
            Span(slot, 0, rows, rows, (slot % limits.pages,), (IN_SLOT,) * (rows - 1))
            for slot, rows in enumerate(min(each, size - first) for first in range(0, size, each))
        ]
        sizes.append(size)
        steps.append(_micros(partial(step, spans)))
        passes.append(_micros(partial(draft, [Span(it.slot, 0, it.stop, it.samples) for it in spans])))
        if on_all_ranks(steps[-1] > BOUND_BY_ARITHMETIC * min(steps)):
            break
    row = _micros(partial(draft, [Span(0, 0, length, 0)])) / length
    return DrafterCosts(limits.drafter.is_layer, _table(sizes, steps), _table(sizes, passes), round(row))


def _micros(run: Callable[[], None]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return 1e6 * (time.perf_counter() - start)

    return min(once() for _ in range(REPEATS))


def _table(sizes: list[int], micros: list[float]) -> tuple[int, ...]:
    """For 0 to VERIFY_ROWS rows. Noise only adds time, so no size costs more than a larger one did."""
    least = [min(micros[index:]) for index in range(len(micros))]
    rows = np.arange(VERIFY_ROWS + 1)
    table = np.interp(rows, sizes, least) * np.maximum(rows / sizes[-1], 1)
    return tuple(np.ceil(table).astype(int).tolist())
