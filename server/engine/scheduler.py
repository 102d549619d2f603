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

import msgspec

from ...gpu.spans import PAGE_TOKENS, VERIFY_ROWS, Limits, Span, pages_for
from .messages import Generate, Output, Stats, Token
from .pages import PagePool, extend_keys
from .request import NOT_FINITE_ERROR, Admission, Request, Step, refusal

MOST_DRAFTING_SPANS = 8  # in a fuller step, drafts would take more from the others than they give


class Scheduler:
    """Every step that has spans must be run, and committed in order.

    `plan` may be one step ahead of `commit`, unless that step is `drafted`.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.preemptions = self._cache_queries = self._cache_hits = self._drafted = self._accepted = 0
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
        totals = (self._cache_queries, self._cache_hits, self.preemptions, self._drafted, self._accepted)
        return Stats(len(self._open) - waiting, waiting, usage, *totals)

    def add(self, message: Generate) -> Output | None:
        """Queue a request. One that needs no step, or cannot have one, gets its only output at once."""
        if error := refusal(message, self._limits.session_len):
            return Output(message.id, finish="error", error=error)
        request = Request.of(message, self._limits.session_len)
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
        if self._limits.drafts:
            self._draft(step)
        return step

    def commit(self, step: Step, picks: tuple[Token, ...]) -> list[Output]:
        """Take in a step's picks, which are in span order, and return the news for each request."""
        outputs = []
        taken = 0
        for span, request in zip(step.spans, step.requests, strict=True):
            first, taken = taken, taken + span.picks
            # A request that stopped or was cancelled after this step was planned has no use for its picks.
            if first == taken or self._open.get(request.id) is not request:
                continue
            if span.drafts:
                output = self._verify(request, span.drafts, picks[first:taken])
            else:
                output = request.accept(span.stop, picks[first:taken])
            outputs.append(output)
            if output.finish:
                self.cancel(request.id)
                if output.error == NOT_FINITE_ERROR:
                    self.pool.withdraw(request.keys)
        return outputs

    def _advance(self, request: Request, step: Step) -> bool:
        """Give a running request its span. False if there are no pages for it until an older one ends."""
        start = request.planned
        if start == request.next_pick >= request.prompt_len:  # a decode, for which there is always budget
            stop, picks = start + 1, 1
        else:
            stop = min(request.horizon, start + step.tokens_left, request.next_pick + step.picks_left)
            picks = max(stop - request.next_pick, 0)
        new_pages: tuple[int, ...] = ()
        if stop > len(request.pages) * PAGE_TOKENS:
            while self.pool.free < pages_for(stop) - len(request.pages):
                newest = next(reversed(self._running.values()))
                if newest is request:
                    return False
                self._preempt(newest)
            new_pages = self._grow(request, stop)

        request.planned = stop
        request.next_pick += picks
        step.tokens_left -= stop - start
        step.picks_left -= picks
        step.spans.append(Span(request.slot, start, stop, picks, new_pages))
        step.requests.append(request)
        return True

    def _grow(self, request: Request, stop: int) -> tuple[int, ...]:
        new_pages = self.pool.allocate(max(pages_for(stop) - len(request.pages), 0))
        request.pages += new_pages
        return new_pages

    def _draft(self, step: Step) -> None:
        """Lengthen a small step's decodes with drafts. They take only budget and pages that are to spare."""
        count = len(step.spans)
        if not 0 < count <= MOST_DRAFTING_SPANS or any(span.stop - span.start > 1 for span in step.spans):
            return
        share = min(self._limits.drafts, min(step.tokens_left, step.picks_left, VERIFY_ROWS - count) // count)
        for index, (span, request) in enumerate(zip(step.spans, step.requests, strict=True)):
            if not span.picks or span.stop < request.prompt_len:
                continue
            room = min(request.positions, (len(request.pages) + self.pool.free) * PAGE_TOKENS) - span.stop
            unseen = span.stop - len(request.tokens)
            if drafts := request.drafter.propose(request.tokens, unseen, min(share, room)):
                stop = span.stop + len(drafts)
                new_pages = span.new_pages + self._grow(request, stop)
                step.spans[index] = Span(span.slot, span.start, stop, stop - span.start, new_pages, drafts)
                step.drafted = True

    def _verify(self, request: Request, drafts: tuple[int, ...], picks: tuple[Token, ...]) -> Output:
        count = request.verify(drafts, picks)
        self._drafted += len(drafts)
        self._accepted += count
        last = request.accept(request.planned, picks[count : count + 1])
        return msgspec.structs.replace(last, tokens=picks[:count] + last.tokens)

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
        step.admissions.append(Admission(request, tuple(request.tokens), tuple(hits)))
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
