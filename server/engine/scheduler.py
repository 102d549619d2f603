"""Decides what each step computes. Integers in, integers out: no device, clock or I/O.

There is no prefill or decode phase. Each request has positions that the device could compute next, and a
step spends its budget on them, oldest request first. Three rules carry the rest:

- Requests keep their order of arrival: the running ones, then the waiting ones. Only the newest running
  request is ever preempted, and the pool holds a whole session, so the oldest always advances.
- A request is admitted only into a step that has given every running request all it could use. So none but
  the newest is ever in mid-prompt: decodes come first, and a huge prompt gets what they leave.
- The device runs steps and admissions in order. Whatever an earlier step was told to write counts as
  written, and a slot or page can be given away while an earlier step is still using it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...gpu.sampling import NOT_FINITE, Sampling
from ...gpu.spans import PAGE_TOKENS, Limits, Span, pages_for
from .messages import Finish, Generate, Output, Stats, Token
from .pages import PagePool, extend_keys

NOT_FINITE_ERROR = "the model's logits were not finite; if it overflows float16, try --dtype bfloat16"


@dataclass(slots=True, eq=False)
class Request:
    """A request's progress. Position p reads token p, and its pick yields token p + 1."""

    id: int
    sampling: Sampling
    stop_ids: frozenset[int]
    tokens: list[int]  # the prompt, and the answer as far as it is committed
    prompt_len: int
    positions: int  # how many to compute at most: the very last token is never read
    next_pick: int  # the first position still to be picked; preemption keeps it, so no pick is repeated
    keys: list[bytes] = field(default_factory=list)  # of its full pages, hashed as they are needed
    cached_tokens: int | None = None  # the prefix hit of its first admission

    # While it runs:
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    planned: int = 0  # positions that are in its pages, or will be before the next step
    published: int = 0  # pages that the prefix cache has been offered

    @property
    def horizon(self) -> int:
        """How many positions the device has tokens for. The host may not have seen the last one yet."""
        return min(max(self.prompt_len, self.next_pick + 1), self.positions)


@dataclass(frozen=True, slots=True)
class Admission:
    """What the device must put in a slot before the slot's first span."""

    slot: int
    tokens: tuple[int, ...]
    prompt_len: int
    pages: tuple[int, ...]  # hit in the prefix cache
    sampling: Sampling


@dataclass(slots=True)
class Step:
    tokens_left: int
    picks_left: int
    admissions: list[Admission] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)  # one for each span


class Scheduler:
    """Every step that has spans must be run, and committed in order. `plan` may be one step ahead."""

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.preemptions = self._cache_queries = self._cache_hits = 0
        self._limits = limits
        self._free_slots = list(reversed(range(limits.slots)))
        self._open: dict[int, Request] = {}  # waiting, running, or with nothing left but a step in flight
        self._running: dict[int, Request] = {}  # oldest first
        self._waiting: OrderedDict[int, Request] = OrderedDict()  # oldest first

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def stats(self) -> Stats:
        waiting, usage = len(self._waiting), 1 - self.pool.free / self._limits.pages
        return Stats(
            len(self._open) - waiting, waiting, usage, self._cache_queries, self._cache_hits, self.preemptions
        )

    def add(self, message: Generate) -> Output | None:
        """Queue a request. One that needs no step, or cannot have one, gets its only output at once."""
        prompt_len, session_len = len(message.prompt), self._limits.session_len
        if not 0 < prompt_len <= session_len:
            error = f"a prompt must have 1 to {session_len} tokens, not {prompt_len}"
            return Output(message.id, finish="error", error=error)
        request = Request(
            message.id,
            message.sampling,
            message.stop_ids,
            tokens=list(message.prompt),
            prompt_len=prompt_len,
            positions=min(prompt_len + message.max_tokens, session_len) - 1,
            next_pick=0 if message.score_prompt else prompt_len - 1,
        )
        if request.next_pick >= request.positions:
            return Output(request.id, finish="length")
        self._open[request.id] = self._waiting[request.id] = request
        return None

    def cancel(self, id: int) -> None:
        """Forget a request in any state. It gets no more outputs."""
        if request := self._open.pop(id, None):
            self._waiting.pop(id, None)
            self._release(request)

    def plan(self) -> Step:
        """The next step. It has no spans if all that is left is to commit."""
        for request in list(self._running.values()):
            if request.planned == request.positions:
                self._release(request)
            elif request.planned >= (request.published + 1) * PAGE_TOKENS:
                self._publish(request)

        step = Step(self._limits.step_tokens, self._limits.step_picks)
        for request in list(self._running.values()):
            if request.id not in self._running or not self._advance(request, step):
                # Admit nobody: pages are short, and one preempted just now may have a token in flight.
                return step
        while step.tokens_left and step.picks_left and (admitted := self._admit(step)):
            self._advance(admitted, step)
        return step

    def commit(self, step: Step, picks: Sequence[Token]) -> list[Output]:
        """Take in a step's picks, which are in span order, and return the news for each request."""
        outputs = []
        taken = 0
        for span, request in zip(step.spans, step.requests, strict=True):
            taken += span.picks
            # A request that stopped or was cancelled after this step was planned has no use for its picks.
            if span.picks and self._open.get(request.id) is request:
                output = self._accept(request, span, tuple(picks[taken - span.picks : taken]))
                outputs.append(output)
                if output.finish:
                    self.cancel(request.id)
                if output.error:
                    self.pool.withdraw(request.keys)
        return outputs

    def _advance(self, request: Request, step: Step) -> bool:
        """Give a running request its span. False if there are no pages for it until an older one ends."""
        start = request.planned
        stop = min(request.horizon, start + step.tokens_left, request.next_pick + step.picks_left)
        new_pages: tuple[int, ...] = ()
        if missing := pages_for(stop) - len(request.pages):
            while self.pool.free < missing:
                newest = next(reversed(self._running.values()))
                if newest is request:
                    return False
                self._preempt(newest)
            new_pages = self.pool.allocate(missing)
            request.pages += new_pages

        picks = max(stop - request.next_pick, 0)
        request.planned = stop
        request.next_pick += picks
        step.tokens_left -= stop - start
        step.picks_left -= picks
        step.spans.append(Span(request.slot, start, stop, picks, new_pages))
        step.requests.append(request)
        return True

    def _admit(self, step: Step) -> Request | None:
        """Start the oldest waiting request, if there is a slot and the pool has room for all its tokens."""
        if not self._waiting or not self._free_slots:
            return None
        request = next(iter(self._waiting.values()))
        # The cache holds no logits, so a hit ends before the next pick. Hits are whole pages: the request
        # writes from the start of a page of its own.
        extend_keys(request.keys, request.tokens, request.next_pick // PAGE_TOKENS)
        hits = self.pool.lookup(request.keys[: request.next_pick // PAGE_TOKENS])
        if self.pool.free_besides(hits) < pages_for(request.horizon) - len(hits):
            return None

        self.pool.share(hits)
        self._running[request.id] = self._waiting.pop(request.id)
        request.slot = self._free_slots.pop()
        request.pages = hits
        request.planned = len(hits) * PAGE_TOKENS
        request.published = len(hits)
        if request.cached_tokens is None:
            request.cached_tokens = request.planned
            self._cache_queries += request.prompt_len
            self._cache_hits += request.planned
        step.admissions.append(
            Admission(request.slot, tuple(request.tokens), request.prompt_len, tuple(hits), request.sampling)
        )
        return request

    def _preempt(self, request: Request) -> None:
        """Send a request back to wait. It will recompute whatever the cache has lost by then."""
        self._release(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        """Take back a request's slot and pages, if it has them."""
        if self._running.pop(request.id, None):
            self._publish(request)
            self.pool.release(request.pages)
            self._free_slots.append(request.slot)

    def _publish(self, request: Request) -> None:
        """Offer the cache each page that earlier steps fill, once the host knows all its tokens."""
        full = min(request.planned, len(request.tokens)) // PAGE_TOKENS
        extend_keys(request.keys, request.tokens, full)
        for index in range(request.published, full):
            self.pool.publish(request.keys[index], request.pages[index])
        request.published = full

    @staticmethod
    def _accept(request: Request, span: Span, picks: tuple[Token, ...]) -> Output:
        """Report a span's picks. All but the last score the prompt; the last may be a token of the answer."""
        cached = request.cached_tokens or 0
        for pick in picks:
            if pick.id == NOT_FINITE:
                return Output(request.id, cached_tokens=cached, finish="error", error=NOT_FINITE_ERROR)
        finish: Finish | None = "length" if span.stop == request.positions else None
        if span.stop < request.prompt_len:
            return Output(request.id, (), picks, cached, finish)
        request.tokens.append(picks[-1].id)
        if picks[-1].id in request.stop_ids:
            finish = "stop"
        return Output(request.id, picks[-1:], picks[:-1], cached, finish)
