"""The tuner: of a problem's candidates, it takes the fastest that agrees with the default.

The default is the reference because the self-check has compared it with NumPy.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ..driver import DeviceError
from . import tuned
from .compare import compare_source
from .compiler import Source
from .contest import Contest, Workload
from .device import KernelDevice
from .stopwatch import Stopwatch
from .tuned import Findings, refusal
from .tuning import is_wgmma

log = logging.getLogger(__name__)

T = TypeVar("T")

MARGIN = 0.97  # the most of the default's time that a winner may take
SPARE_BYTES = 1 << 20  # for batches, and the sums of a comparison


@dataclass(frozen=True, slots=True)
class TunedProblem:
    problem: str
    winner: str
    tried: int
    default_seconds: float
    winner_seconds: float


class Tuner:
    def __init__(self, device: KernelDevice, wgmma_sources: Sequence[Source]) -> None:
        self.device, self._wgmma_sources = device, wgmma_sources
        self.name = tuned.name_of(device.driver.card, device.dtype)
        self.found, self.outcomes = Findings(), list[TunedProblem]()
        self._known = Findings()
        self._checked: set[Hashable] = set()

    def start(self, known: Findings) -> None:
        """Load every candidate's kernel. A problem that has a known winner will not be timed again."""
        self.device.kernels.load([compare_source(self.device.dtype)])
        self._known = known
        self._use(known, wgmma=self._wgmma_loads)

    def finish(self, findings: Findings) -> None:
        """Serve with these winners. The device's fingerprint is then the same whether or not it was tuned."""
        wgmma = any(map(is_wgmma, findings.winners.values())) and self._wgmma_loads
        self._use(findings, wgmma)
        unused = () if wgmma else self._wgmma_sources
        self.device.kernels.unload([compare_source(self.device.dtype), *unused])
        self.device.memory.clear_counters()

    def consider(
        self, problem: Hashable, candidates: Sequence[object], workloads: Sequence[Workload], watch: Stopwatch
    ) -> None:
        """Find the problem's winner. If it has one, compare that with the default on each new kind of call.

        If this raises, its memory is left to an enclosing `scratch`, and the winners to `finish`.
        """
        device, (default, *others) = self.device, candidates
        others = [each for each in others if not self._is_refused(problem, each)]
        standing = device.tuning.winners.get(str(problem), "")
        if not others or standing == str(default):
            return
        works = [workload() for workload in workloads]
        kind, nbytes = (problem, *(work.kind for work in works)), max(work.out.nbytes for work in works)
        if kind in self._checked or 2 * nbytes + SPARE_BYTES > device.memory.allocator.free_bytes():
            return
        self._checked.add(kind)
        with device.scratch():
            contest = Contest(device, watch, problem, default, workloads, nbytes)
            if standing in map(str, others):
                if self._agrees(contest, standing) is False:
                    self.found.winners[str(problem)] = str(default)
            elif contest.is_asked():
                self._find_winner(contest, others)
        self._use(self._known | self.found, self._wgmma_loads)

    def card_works(self) -> bool:
        """After a fault or a hang, every wait fails until the process ends."""
        try:
            self.device.driver.record().wait()
        except DeviceError:
            return False
        return True

    def _find_winner(self, contest: Contest, others: Sequence[object]) -> None:
        """Only a candidate that would win is compared. It must win twice, since a card's clock drifts."""
        winner = contest.default
        usual = best = contest.seconds(contest.default)
        times = [(self._try(contest, contest.seconds, each), str(each)) for each in others]
        for _, each in sorted(timed for timed in times if timed[0] <= MARGIN * usual):
            if (agrees := self._agrees(contest, each)) is None:
                return
            if agrees:
                usual = best = contest.seconds(contest.default)
                if (again := self._try(contest, contest.seconds, each)) <= MARGIN * usual:
                    winner, best = each, again
                    break
        self.found.winners[str(contest.problem)] = str(winner)
        self.outcomes.append(TunedProblem(str(contest.problem), str(winner), 1 + len(others), usual, best))

    def _agrees(self, contest: Contest, candidate: object) -> bool | None:
        """None if the default's result can prove nothing."""
        if (ratio := self._try(contest, contest.error_ratio, candidate)) is None:
            return None
        if ratio > 1:
            finding = f"differs from {contest.default} by {ratio:.3g} times what is allowed"
            self._drop(contest.problem, candidate, finding)
        return ratio <= 1

    def _try(self, contest: Contest, measure: Callable[[object], T], candidate: object) -> T | float:
        """NaN if it fails. A refused launch leaves the card usable, but a fault or a hang does not."""
        if self._is_refused(contest.problem, candidate):
            return math.nan
        try:
            return measure(candidate)
        except DeviceError as error:
            self._drop(contest.problem, candidate, f"failed ({error})")
            if not self.card_works():
                self.found.winners[str(contest.problem)] = str(contest.default)
                raise DeviceError(f"{candidate} failed for {contest.problem}: {error}") from error
            return math.nan

    def _drop(self, problem: Hashable, candidate: object, finding: str) -> None:
        message = "WARNING: on %s, %s is not used: for %s, it %s. Please report this."
        log.warning(message, self.device.description, candidate, problem, finding)
        self.found.refused.add(refusal(problem, candidate))

    def _is_refused(self, problem: Hashable, candidate: object) -> bool:
        refused = refusal(problem, candidate) in self._known.refused | self.found.refused
        return refused or (is_wgmma(candidate) and not self._wgmma_loads)

    def _use(self, findings: Findings, wgmma: bool) -> None:
        winners = findings.winners.items()
        self.device.tuning.use({key: name for key, name in winners if wgmma or not is_wgmma(name)})

    @cached_property
    def _wgmma_loads(self) -> bool:
        try:
            self.device.kernels.load(self._wgmma_sources)
        except DeviceError as error:
            log.warning("WARNING: no wgmma kernel is used, which is slower. Please report this: %s", error)
            return False
        return True
