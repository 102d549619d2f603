"""Joins the scheduler to the device, and keeps the device one step ahead of the host."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...gpu.sampling import Sampling
from ...gpu.spans import Limits, Span
from .messages import Generate, Output, Stats, Token
from .scheduler import Scheduler, Step


class PendingStep(Protocol):
    def result(self) -> NDArray[np.void]:
        """Wait for the step. One `PICK` for each pick, in span order."""


class StepRunner(Protocol):
    """What the loop needs of a model on a device. Admissions and steps take effect in the order given."""

    @property
    def limits(self) -> Limits: ...

    def admit(
        self, slot: int, tokens: Sequence[int], prompt_len: int, pages: Sequence[int], sampling: Sampling
    ) -> None: ...

    def submit(self, spans: Sequence[Span]) -> PendingStep: ...


class StepLoop:
    """Add requests at any time, and call `step` while it is `busy`. It starts with an empty prefix cache."""

    def __init__(self, runner: StepRunner, limits: Limits | None = None) -> None:
        """`limits` confines the loop to part of the runner, so that a check can bring on preemption."""
        limits = limits or runner.limits
        if any(map(operator.gt, astuple(replace(limits, graph_rows=0)), astuple(runner.limits))):
            raise ValueError(f"{limits} do not fit in the runner's {runner.limits}")
        self._runner = runner
        self._scheduler = Scheduler(limits)
        self._in_flight: tuple[Step, PendingStep] | None = None
        self._outputs: list[Output] = []  # for the next `step` to return

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None or bool(self._outputs)

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def free_pages(self) -> int:
        """Pages that no request holds, those in the prefix cache among them."""
        return self._scheduler.pool.free

    @property
    def stats(self) -> Stats:
        return self._scheduler.stats

    def add(self, request: Generate) -> None:
        if output := self._scheduler.add(request):
            self._outputs.append(output)

    def cancel(self, id: int) -> None:
        self._scheduler.cancel(id)
        self._outputs = [output for output in self._outputs if output.id != id]

    def step(self) -> list[Output]:
        """Submit a step, then wait for the one before it and return that one's outputs."""
        earlier, self._in_flight = self._in_flight, self._submit()
        outputs, self._outputs = self._outputs, []
        if earlier:
            step, pending = earlier
            outputs += self._scheduler.commit(step, _read_picks(step, pending.result()))
        return outputs

    def _submit(self) -> tuple[Step, PendingStep] | None:
        step = self._scheduler.plan()
        for new in step.admissions:
            self._runner.admit(new.slot, new.tokens, new.prompt_len, new.pages, new.sampling)
        return (step, self._runner.submit(step.spans)) if step.spans else None


def _read_picks(step: Step, rows: NDArray[np.void]) -> list[Token]:
    """Convert whole columns at once, and the lists of likeliest tokens only for those who asked."""
    picks = list(map(Token, rows["token"].tolist(), rows["logprob"].tolist()))
    taken = 0
    for span, request in zip(step.spans, step.requests, strict=True):
        taken += span.picks
        if count := request.sampling.top_logprobs:
            for index in range(taken - span.picks, taken):
                ids = rows["top_tokens"][index, :count].tolist()
                logprobs = rows["top_logprobs"][index, :count].tolist()
                picks[index] = Token(
                    picks[index].id, picks[index].logprob, tuple(zip(ids, logprobs, strict=True))
                )
    return picks
