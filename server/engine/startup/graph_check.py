"""Captures a runner's graphs, and makes sure that replays give the bits of eager steps."""

from __future__ import annotations

import logging
from contextlib import nullcontext

from ....gpu.driver import DeviceError
from ....gpu.sampling import Sampling
from ....gpu.spans import PAGE_TOKENS, Span
from ..distributed.process_group import ProcessGroup
from ..runner import Runner, buckets

log = logging.getLogger(__name__)


def capture_graphs(runner: Runner, process_group: ProcessGroup) -> bool:
    """False if the runner has to do without them. A graph pads its step, so all ranks have them or none."""
    fault = None
    try:
        runner.capture_graphs()
    except DeviceError as error:
        fault = str(error)
    if fault := next(filter(None, process_group.share(fault)), None):
        _drop_graphs(
            runner, f"graphs cannot be captured ({fault}); a lower --kv-tokens leaves them more memory"
        )
    return not fault


def capture_checked_graphs(runner: Runner, process_group: ProcessGroup, *, smallest_only: bool) -> bool:
    def trial() -> list[bytes]:
        # On a GPU, this is the first time that collectives run in a graph, so it gets their deadline.
        with nullcontext() if smallest_only else process_group.link_trial():
            return _trial_steps(runner, smallest_only)

    eager = trial()
    if not capture_graphs(runner, process_group):
        return False
    agree = process_group.all(trial() == eager)
    if not agree:
        _drop_graphs(runner, "a graph replay disagrees with the eager step; please report this")
    return agree


def _drop_graphs(runner: Runner, reason: str) -> None:
    runner.drop_graphs()
    log.warning(
        "WARNING: on %s, %s. Serving without graphs, which is slower.",
        runner.decoder.device.description,
        reason,
    )


def _trial_steps(runner: Runner, smallest_only: bool) -> list[bytes]:
    """Every kind of graph. Each step overwrites the last one's buffers, so stale results cannot pass.

    The sizes are those of buckets, since padding could change the kernels and so the last bits.
    """
    limits = runner.limits
    trials = [(2, 1, Sampling(temperature=0)), (1, 1, Sampling(top_k=5, top_p=0.9))]
    if not smallest_only:
        rows = max(
            size for size in buckets(limits.step_tokens) if size <= min(limits.session_len, PAGE_TOKENS)
        )
        trials.append(
            (rows, max(size for size in buckets(limits.step_samples) if size <= min(rows, 16)), Sampling())
        )

    results = []
    for index, (rows, samples, sampling) in enumerate(trials):
        prompt = [(index + 7 * row) % runner.decoder.config.vocab_size for row in range(rows)]
        runner.admit(0, prompt, rows, (), sampling)
        got = runner.submit([Span(0, 0, rows, samples, new_pages=(0,))]).result()
        results.append(got["token"].tobytes() + got["logprob"].tobytes())
    if limits.drafts and min(limits.session_len, limits.step_samples) > 2:
        runner.admit(0, [1], 1, (), Sampling())
        got = runner.submit([Span(0, 0, 2, 2, new_pages=(0,), drafts=(2,))]).result()
        results.append(got["token"].tobytes() + got["logprob"].tobytes())
    return results
