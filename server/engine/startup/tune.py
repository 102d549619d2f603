"""Tuning at a model's first start on a card: which steps are tried, for how long, and what is kept.

Nothing here lists the operations. A step is traced and run, and whatever problems its calls ask are tuned.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import geometric_mean

from ....gpu.backend import Backend
from ....gpu.cuda import tuned
from ....gpu.cuda.contest import Repeatable
from ....gpu.cuda.stopwatch import OutOfTimeError, Stopwatch
from ....gpu.cuda.tuned import Findings
from ....gpu.cuda.tuner import MARGIN, Tuner
from ....gpu.cuda.tuning import is_wgmma, kernel_of
from ....gpu.device import KernelNeeds
from ....gpu.driver import DeviceError
from ....gpu.spans import Span
from ....models.adapters.pool import AdapterPool
from ....models.decoder import Decoder
from ..distributed.process_group import ProcessGroup
from ..graphs import buckets
from ..ipc.messages import EngineOptions
from .milestones import finished
from .overlap_check import launches_of, overlap_is_safe
from .trial_steps import StepCall, TrialSteps

log = logging.getLogger(__name__)

BUDGET_SECONDS, OVERLAP_SECONDS = 3.0, 0.5  # in all; and of that, for the trial and timing of overlap
SPLITS = 0  # among the sizes, stands for the problems that are asked as a batch is written
# Tokens in a step, the most valuable first. A winner carries over to the sizes near it.
# 24 leaves a tile ragged, and 640 is about the first that cuBLAS may take.
SIZES = (1, 64, 16, 2048, 256, 8, SPLITS, 32, 128, 512, 1024, 4, 2, 24, 640, 4096, 8192)
SPLIT_STEPS = ((1, 1, 2), (16, 1, 8), (48, 1, 8), (1, 64, 1))  # requests, new tokens, the context's divisor


def sizes_up_to(rows: int) -> list[int]:
    return [*dict.fromkeys(min(size, rows) for size in (*SIZES, *buckets(rows)))]


def tune_size(tuner: Tuner, steps: TrialSteps, rows: int, watch: Stopwatch) -> None:
    """Each call runs in its turn, so the next finds the inputs that it would in a real step."""
    device = tuner.device
    if rows == SPLITS:
        _tune_splits(tuner, steps, watch)
    elif spans := steps.spans(1, rows, steps.context // 4):
        for call in steps.calls(spans):
            watch.check_budget()
            steps.randomize_qkv(call)
            with device.tuning.listening() as asked:
                call.enqueue()
            device.driver.record().wait()
            if "out" in call.arguments:  # or there is no result to compare
                for problem, candidates in asked.items():
                    tuner.consider(problem, candidates, [partial(steps.work, call, spans)], watch)


def _tune_splits(tuner: Tuner, steps: TrialSteps, watch: Stopwatch) -> None:
    """One choice serves every step, so it is timed on decodes and on a short turn after a long prefix."""

    def attention(spans: Sequence[Span], shape: int) -> Repeatable:
        calls = (call for call in steps.calls(spans) if call.operation.startswith("attend"))
        call = next(call for call in calls if call.arguments["options"].shape == shape)
        steps.randomize_qkv(call)
        return steps.work(call, spans)

    tried = (steps.spans(count, tokens, steps.context // divisor) for count, tokens, divisor in SPLIT_STEPS)
    shapes = range(len(tuner.device.capacity.attention))
    workloads = [partial(attention, spans, shape) for spans in tried if spans for shape in shapes]
    with tuner.device.tuning.listening() as asked:
        _ = tuner.device.attention_work
    for problem, candidates in asked.items():
        tuner.consider(problem, candidates, workloads, watch)


def choose_kernels(
    backend: Backend,
    options: EngineOptions,
    decoder: Decoder,
    needs: KernelNeeds,
    group: ProcessGroup,
    pool: AdapterPool | None = None,
) -> None:
    """Set the device's winners, and then its overlap, whose trial must run the kernels that will serve."""
    tuner = backend.tuner(needs) if options.tune else None
    start = tuner and _Start(tuner, decoder, min(needs.kv_bits), group, backend.tunes_at_start)
    if start:
        start.choose_winners(options.pdl)
    finished("tuning")
    more_rows = start.rows_with_wgmma if start else list
    overlap = group.all(options.pdl and overlap_is_safe(decoder, needs.kv_bits, more_rows, pool))
    if start:
        overlap = overlap and group.all(start.overlap_pays())
        start.report()
    decoder.device.set_overlap(overlap)
    finished("overlap")


class _Start:
    """One rank's tuning at one start. What is stored is used, and only the rest is timed."""

    def __init__(
        self, tuner: Tuner, decoder: Decoder, kv_bits: int, group: ProcessGroup, timed: bool
    ) -> None:
        self._tuner, self._device, self._group, self._timed = tuner, tuner.device, group, timed
        self._steps, self._stored = partial(TrialSteps, decoder, kv_bits), tuned.read(tuner.name)
        subject = launches_of(decoder.abridged()), len(decoder.blocks), decoder.capacity, kv_bits, group.size
        self._subject = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]
        self._spent, self._notes = 0.0, list[str]()
        self._failed = False  # then the next start tries again, and warns again

    def choose_winners(self, overlap: bool) -> None:
        """Ranks on like cards take the same winners, so that a router gives all of them the same bits."""
        tuner, winners = self._tuner, Findings()
        if due := self._timed and self._subject not in self._stored.finished:
            tuner.start(self._stored)
            self._device.set_overlap(overlap)
            with self._attempt(BUDGET_SECONDS - OVERLAP_SECONDS) as watch:
                steps = self._steps()
                steps.fill_pool()
                for rows in sizes_up_to(self._device.capacity.rows):
                    tune_size(tuner, steps, rows, watch)
            self._device.set_overlap(False)
        shared = self._group.share((tuner.name, self._stored | tuner.found))
        for name, theirs in reversed(shared):  # so that the first rank's prevail
            winners |= theirs if name == tuner.name else Findings()
        if due:
            own = {key: name for key, name in winners.winners.items() if key in tuner.found.winners}
            tuned.add(tuner.name, Findings(own, winners.refused, set() if self._failed else {self._subject}))
        tuner.finish(winners)

    def rows_with_wgmma(self) -> list[int]:
        """For each wgmma kernel that will serve in a layer, the smallest step that has it."""
        tuning, least = self._device.tuning, dict[str, int]()
        if any(map(is_wgmma, tuning.winners.values())):
            with self._device.scratch():
                steps = self._steps()
                for rows in sorted({*sizes_up_to(self._device.capacity.rows)} - {SPLITS}):
                    calls = steps.calls([Span(0, 0, rows, 0)]) if steps.spans(1, rows, 0) else []
                    with tuning.listening() as asked:
                        _enqueue(calls)
                    for winner in (tuning.winners.get(str(problem)) for problem in asked):
                        if is_wgmma(winner):
                            least.setdefault(kernel_of(winner), rows)
        return sorted({*least.values()})

    def overlap_pays(self) -> bool:
        """On a whole step of one token, where it matters most."""
        pays = self._stored.overlaps.get(self._subject, True)
        if self._timed and self._subject not in self._stored.overlaps:
            with self._attempt(BUDGET_SECONDS - self._spent) as watch:
                steps, seconds = self._steps(), {}
                calls = steps.calls(steps.spans(1, 1, steps.context // 8), whole=True)
                for wanted in (True, False):
                    self._device.set_overlap(wanted)
                    seconds[wanted] = watch.seconds(partial(_enqueue, calls))
                pays = seconds[False] > MARGIN * seconds[True]
                share, state = seconds[True] / seconds[False], "on" if pays else "off"
                self._notes.append(f"with overlap a step takes {share:.0%} as long, so it is {state}")
            if not self._failed:
                tuned.add(self._tuner.name, Findings(overlaps={self._subject: pays}))
        return pays

    def report(self) -> None:
        outcomes = self._tuner.outcomes
        ratios = (each.winner_seconds / each.default_seconds for each in outcomes)
        if shares := [ratio for ratio in ratios if ratio < 1]:
            gain = f"{1 - geometric_mean(shares):.0%} less time on average"
            self._notes.insert(0, f"{len(shares)} have a faster kernel or plan, which takes {gain}")
        if self._spent:
            notes = "".join(f"; {note}" for note in dict.fromkeys(self._notes))
            log.info("Tuned %d operations for this card in %.1f s, once%s", len(outcomes), self._spent, notes)

    @contextmanager
    def _attempt(self, seconds: float) -> Iterator[Stopwatch]:
        """Whatever ends the block early, what it has found stands. Only a dead card ends the start."""
        watch = Stopwatch(self._device.driver, seconds)
        with self._device.scratch():
            try:
                yield watch
            except OutOfTimeError:
                self._notes.append("time ran out, and `nybble bench tune` does the rest")
            except Exception as error:  # of any kind, since the defaults serve without the tuner
                if not self._tuner.card_works():
                    tuned.add(self._tuner.name, self._tuner.found)  # so that the next start avoids it
                    raise DeviceError(f"while tuning, {error}. Start again, or add --no-tune") from error
                self._failed = True
                message = "WARNING: tuning ended early (%s). Please report this, or add --no-tune."
                log.warning(message, error, exc_info=not isinstance(error, DeviceError))
        self._spent += watch.spent


def _enqueue(calls: Sequence[StepCall]) -> None:
    for call in calls:
        call.enqueue()
