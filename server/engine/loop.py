"""The engine's main loop: plan a step, submit it to the runner, and commit the step before it.

The host plans step n + 1 while the device runs step n, which vLLM calls async scheduling and SGLang the
overlap scheduler. Sampled tokens stay on the device, so a decode is planned before its token is known.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...gpu.sampling import NO_BIAS, Bias, Masks, Sampling
from ...gpu.spans import Limits, Span
from .draft_scheduler import with_drafts
from .embeddings import commit_embeddings
from .ipc.messages import Generate, ImageTile, Output, Stats, Token, TokenBytes
from .matchers import GrammarMatchers
from .request import ScheduledStep, SlottedAdapter
from .runner import Pending
from .scheduler import Scheduler

COMPILE_WAIT_SECONDS = 0.002  # with only grammars to wait for, `step` returns this often for new commands


class StepRunner(Protocol):
    """What the loop needs of a model on a device. Admissions and steps take effect in the order given."""

    @property
    def limits(self) -> Limits: ...

    def admit(
        self,
        slot: int,
        tokens: Sequence[int],
        prompt_len: int,
        pages: Sequence[int],
        sampling: Sampling,
        bias: Bias = NO_BIAS,
        tiles: Sequence[ImageTile] = (),
        window_pages: Sequence[int] = (),
        adapter: SlottedAdapter | None = None,
        /,
    ) -> None: ...

    def encode_ahead(self, slot: int, share: float, /) -> None: ...

    def run_drafter(self, passes: Sequence[Sequence[Span]], spans: Sequence[Span], /) -> None:
        """The passes of a draft model or layer, for the step that follows."""

    def submit(self, spans: Sequence[Span]) -> Pending:
        """`forward`, and then `sample` with no masks."""

    def embed(self, spans: Sequence[Span]) -> Pending:
        """`forward`, and then pooling."""

    def forward(self, spans: Sequence[Span]) -> None: ...

    def forward_and_read(self, spans: Sequence[Span]) -> Pending:
        """`forward`. The result is the token of each row, and does not wait for the pass."""

    def sample(self, masks: Masks | None) -> Pending: ...


class StepLoop:
    """Add requests at any time, and call `step` while it is `busy`. It starts with an empty prefix cache."""

    def __init__(
        self,
        runner: StepRunner,
        limits: Limits | None = None,
        pieces: TokenBytes | None = None,
        *,
        prefix_cache: bool = True,
    ) -> None:
        """`limits` confines the loop to part of the runner, so that a check can force preemption."""
        whole = runner.limits
        limits = replace(limits or whole, recurrent=whole.recurrent, window=whole.window)
        limits = replace(limits, window_pages=limits.window_pages or min(limits.pages, whole.window_pages))
        drafter = whole.drafter and (limits.drafter or whole.drafter)
        limits = replace(limits, drafter=drafter, recurrent_drafter=whole.recurrent_drafter)
        sizes = astuple(replace(limits, graph_rows=0, drafter=None))  # these do not limit a step
        if any(size and size > most for size, most in zip(sizes, astuple(whole), strict=True)):
            raise ValueError(f"{limits} do not fit in the runner's {whole}")
        self.steps = 0  # committed so far; the watchdog's measure of progress
        self._runner = runner
        self._scheduler = Scheduler(limits, prefix_cache)
        self._in_flight: tuple[ScheduledStep, Pending] | None = None
        self._outputs: list[Output] = []  # for the next `step` to return
        self._matchers = GrammarMatchers(pieces, limits.slots)
        self._arrivals: dict[int, float] = {}  # by request
        self._queue_seconds: dict[int, dict[int, float]] = {}  # by request and choice, until its first output
        self._cancelled_early: dict[int, list[int]] = {}  # choices cancelled while their grammar compiled

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or bool(self._in_flight or self._outputs or self._matchers.compiling)

    @property
    def preemptions(self) -> int:
        return self._scheduler.preemptions

    @property
    def free_pages(self) -> int:
        """Pages that no request holds, including those in the prefix cache."""
        return self._scheduler.kv.pool.free

    @property
    def stats(self) -> Stats:
        stats = self._scheduler.stats
        if compiling := sum(request.choices for request, _ in self._matchers.compiling.values()):
            return msgspec.structs.replace(stats, waiting=stats.waiting + compiling)
        return stats

    def add(self, request: Generate) -> None:
        self._arrivals[request.id] = time.monotonic()
        if request.rules:
            self._matchers.add_rules(request.id, request.rules)
        if request.grammar is None:
            self._queue(request)
        else:
            self._matchers.add(request, request.grammar)

    def cancel(self, id: int, choice: int | None = None) -> None:
        """One choice of a request, or all."""
        if choice is not None and id in self._matchers.compiling:
            self._cancelled_early.setdefault(id, []).append(choice)
            return
        self._remove(id, choice)
        self._outputs = [each for each in self._outputs if each.id != id or choice not in (None, each.choice)]

    def step(self) -> list[Output]:
        """Submit a step, then wait for the one before it, and return that one's outputs."""
        if self._matchers.compiling:
            idle = not (self._scheduler.busy or self._in_flight or self._outputs)
            for compiled in self._matchers.compiled(COMPILE_WAIT_SECONDS if idle else 0):
                self._queue(compiled)
        if self._in_flight and self._in_flight[0].has_host_drafts:  # its next drafts depend on its result
            self._commit()

        step, pending = self._plan(), None
        if self._matchers.constrains(step):
            # Masks need the last step's tokens on the host. The forward pass does not, and runs meanwhile.
            forward = self._runner.forward_and_read if step.draft_passes else self._runner.forward
            read = forward(step.spans)
            self._commit()
            known = with_drafts(step, read.result().tolist()) if read else step
            pending = self._runner.sample(self._matchers.masks(known))
        else:
            if step.spans:
                pending = (self._runner.embed if step.embeds else self._runner.submit)(step.spans)
            self._commit()
        self._in_flight = (step, pending) if pending else None
        outputs, self._outputs = self._outputs, []
        return outputs

    def _queue(self, request: Generate | Output) -> None:
        """An `Output` is the end of a request whose grammar has failed."""
        self._outputs += self._scheduler.add(request) if isinstance(request, Generate) else [request]
        cancelled = self._cancelled_early.pop(request.id, ())
        if request.id not in self._scheduler:
            self._remove(request.id)
        for choice in cancelled:
            self.cancel(request.id, choice)

    def _remove(self, id: int, choice: int | None = None) -> None:
        self._scheduler.cancel(id, choice)
        if choice is not None and id in self._scheduler:
            self._matchers.drop(id, choice)
            return
        self._matchers.drop(id)
        for table in (self._arrivals, self._queue_seconds, self._cancelled_early):
            table.pop(id, None)

    def _plan(self) -> ScheduledStep:
        step = self._scheduler.plan(self._matchers.max_masks if self._matchers.active else None)
        for new in step.admissions:
            choice, id, bias = new.choice, new.choice.request.id, new.choice.request.bias
            prompt = new.tokens, choice.prompt_len, new.pages
            more = new.tiles, new.window_pages, new.adapter
            self._runner.admit(choice.slot, *prompt, choice.sampling, bias, *more)
            if new.first:
                self._queue_seconds.setdefault(id, {})[choice.index] = time.monotonic() - self._arrivals[id]
        if step.encode_ahead:
            self._runner.encode_ahead(*step.encode_ahead)
        if step.draft_passes:
            self._runner.run_drafter(step.draft_passes, step.spans)
        return step

    def _commit(self) -> None:
        """Wait for the step in flight, if there is one, and keep its outputs."""
        if not self._in_flight:
            return
        (step, pending), self._in_flight = self._in_flight, None
        if step.embeds:
            outputs = commit_embeddings(self._scheduler, step, pending.result())
        else:
            outputs = self._scheduler.commit(step, _read_samples(step, pending.result()))
        self.steps += 1
        if self._matchers.active or self._queue_seconds:
            outputs = list(map(self._annotate, outputs))
        failed: dict[int, Output] = {}  # an error replaces its request's other outputs
        for output in [output for output in outputs if output.finish]:
            self._remove(output.id, None if output.error else output.choice)
            if output.error:
                failed.setdefault(output.id, output)
        self._outputs += (
            [each for each in outputs if failed.get(each.id, each) is each] if failed else outputs
        )

    def _annotate(self, output: Output) -> Output:
        """Add what the scheduler does not know: the time in the queue, and where the grammar ends."""
        if output.choice in (waits := self._queue_seconds.get(output.id, {})):
            output = msgspec.structs.replace(output, queue_seconds=waits.pop(output.choice))
            if not waits:
                del self._queue_seconds[output.id]
        return self._matchers.advance(output)


def _read_samples(step: ScheduledStep, rows: NDArray[np.void]) -> tuple[Token, ...]:
    """Convert whole columns at once, and the top log-probabilities only for choices that asked."""
    samples = list(map(Token, rows["token"].tolist(), rows["logprob"].tolist()))
    taken = 0
    for span, choice in zip(step.spans, step.choices, strict=True):
        taken += span.samples
        if count := choice.sampling.top_logprobs:
            for index in range(taken - span.samples, taken):
                ids = rows["top_tokens"][index, :count].tolist()
                logprobs = rows["top_logprobs"][index, :count].tolist()
                samples[index] = Token(
                    samples[index].id, samples[index].logprob, tuple(zip(ids, logprobs, strict=True))
                )
    return tuple(samples)
