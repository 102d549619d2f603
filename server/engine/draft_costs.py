"""Times steps and draft passes at start-up, for draft_policy.py. All ranks make the same launches.

The costs hold for the server's life, so a busy moment must not set them. A round times every size, the
fastest time of each counts, and rounds go on until a second time has confirmed each of those.
"""

from __future__ import annotations

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ...gpu.sampling import Sampling
from ...gpu.spans import IN_SLOT, PAGE_TOKENS, VERIFY_ROWS, DrafterCosts, Span
from .runner import Runner

log = logging.getLogger(__name__)

SIZES = (1, 2, 4, 6, 8, 16, 32, VERIFY_ROWS)
MIN_ROUNDS, MAX_ROUNDS, MAX_MICROS = 3, 12, 10e6  # the time limits only the further rounds
CONFIRMS = 1.1  # a time within this factor of the fastest
BOUND_BY_ARITHMETIC = 2  # once a step costs so many of one row, a larger one costs in proportion


def measure_costs(runner: Runner, on_all_ranks: Callable[[bool], bool]) -> DrafterCosts:
    """It overwrites slots and pages, so it must come before any request."""
    limits, device, verifier = runner.limits, runner.decoder.device, runner.verifier
    assert limits.drafter
    assert verifier
    assert runner.draft
    length = min(PAGE_TOKENS, limits.session_len - 1, limits.step_tokens)
    each = min(1 + limits.drafts, length)  # rows in a span
    most = min(limits.slots * each, limits.step_tokens, limits.step_samples)
    rng = np.random.default_rng(0)  # tokens that differ, to reach a mixture's many experts
    vocab = min(runner.decoder.config.vocab_size, runner.draft.decoder.config.vocab_size)
    for slot in range(min(limits.slots, VERIFY_ROWS)):
        tokens = rng.integers(vocab, size=length + 1).tolist()
        runner.admit(slot, tokens, len(tokens), (), Sampling(temperature=0))

    def step(spans: list[Span]) -> None:
        runner.submit(spans).result()

    def draft(spans: list[Span]) -> None:
        runner.run_drafter([spans], ())
        device.read(verifier.rejected)  # to wait

    steps, passes, catch_ups = defaultdict[int, list[float]](list), defaultdict[int, list[float]](list), []
    for rounds in range(1, MAX_ROUNDS + 1):
        sizes = []  # the round may end before sizes that an earlier, busier one reached
        for size in sorted({min(size, most) for size in SIZES}):
            sizes.append(size)
            lengths = list(enumerate(min(each, size - first) for first in range(0, size, each)))
            spans = [Span(slot, 0, n, n, (slot % limits.pages,), (IN_SLOT,) * (n - 1)) for slot, n in lengths]
            steps[size].append(_micros(step, spans))
            passes[size].append(_micros(draft, [Span(slot, 0, n, n) for slot, n in lengths]))
            if on_all_ranks(min(steps[size]) > BOUND_BY_ARITHMETIC * min(map(min, steps.values()))):
                break
        catch_ups.append(_micros(draft, [Span(0, 0, length, 0)]))
        confirmed = on_all_ranks(all(_confirmed(steps[size]) and _confirmed(passes[size]) for size in sizes))
        spent = sum(map(sum, (*steps.values(), *passes.values(), catch_ups)))
        if rounds >= MIN_ROUNDS and (confirmed or on_all_ranks(spent > MAX_MICROS)):
            break
    if not confirmed:
        log.info("The machine was busy while drafts were timed, so steps may have too many or too few.")
    step_micros, pass_micros = (_table({size: min(it[size]) for size in sizes}) for it in (steps, passes))
    return DrafterCosts(limits.drafter.is_layer, step_micros, pass_micros, math.ceil(min(catch_ups) / length))


def _confirmed(times: list[float]) -> bool:
    return sum(each <= CONFIRMS * min(times) for each in times) > 1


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
