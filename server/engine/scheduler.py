"""Decides what each step computes. Integers in, integers out: no device, clock or I/O.

There is no prefill or decode phase. Each request has positions that the device could compute next, and a
step spends its budget on them. Four rules carry the rest:

- Requests keep their order of arrival: the running ones, then the waiting ones. Only the newest running
  request is ever preempted, and the pool holds a whole session, so the oldest always advances.
- Decodes come first, so a huge prompt never stalls a stream. At most one request is left in mid-prompt.
- Short prompts may pass that one, if they fit whole in half of what the decodes leave. It holds all its
  pages from its admission, so they cannot take those from it.
- The device runs steps and admissions in order. Whatever an earlier step was told to write counts as
  written, and a slot or page can be given away while an earlier step is still using it.
"""

from __future__ import annotations

from collections import OrderedDict

import msgspec

from ...gpu.spans import PAGE_TOKENS, VERIFY_ROWS, Limits, Span, pages_for
from .messages import Generate, Output, Stats, Token, View, views_in
from .pages import PagePool, extend_keys
from .request import NOT_FINITE_ERROR, Admission, Request, Step, refusal

MOST_DRAFTING_SPANS = 8  # in a fuller step, drafts would take more from the others than they give
VIEW_TOKENS = 256  # a step encodes one view for this much of its budget, so pictures cannot make it long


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

        limits, preemptions = self._limits, self.preemptions
        step = Step(limits.step_tokens, limits.step_picks, max(limits.step_tokens // VIEW_TOKENS, 1))
        in_prompt, roomy = None, True  # the request in mid-prompt; whether every decode has found its page
        for request in list(self._running.values()):
            if request.id not in self._running:  # preempted just now, and so were all after it
                break
            if request.decoding:
                roomy = self._decode(request, step)
            else:
                in_prompt = request
        # When pages are short nobody is admitted: one preempted just now may have a token in flight.
        roomy = roomy and self.preemptions == preemptions
        if in_prompt:
            if roomy and _reach(in_prompt, step) < in_prompt.horizon:
                self._let_short_ones_pass(step)
            self._read_prompt(in_prompt, step)
        while roomy and step.has_room and (admitted := self._admit(step)):
            self._read_prompt(admitted, step)
        if roomy and limits.drafts:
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

    def _decode(self, request: Request, step: Step) -> bool:
        """There is always budget for it. False if there is no page for it until an older request ends."""
        start = request.planned
        if start == len(request.pages) * PAGE_TOKENS:
            while not self.pool.free:
                newest = next(reversed(self._running.values()))
                if newest is request:
                    return False
                self._preempt(newest)
            request.pages += self.pool.allocate(1)
        self._add_span(request, step, start + 1, 1)
        return True

    def _read_prompt(self, request: Request, step: Step) -> None:
        """As far as the budget goes. After a preemption, the answer so far counts as prompt."""
        stop = _reach(request, step)
        step.views_left -= len(_views_begun(request, stop))
        self._add_span(request, step, stop, max(stop - request.next_pick, 0))

    def _let_short_ones_pass(self, step: Step) -> None:
        """Admit whole prompts ahead of the long one, which keeps half of the tokens and of the picks."""
        kept_tokens, kept_picks = -(-step.tokens_left // 2), -(-step.picks_left // 2)
        while step.picks_left > kept_picks and (
            admitted := self._admit(step, step.tokens_left - kept_tokens)
        ):
            self._read_prompt(admitted, step)

    def _add_span(self, request: Request, step: Step, stop: int, picks: int) -> None:
        new_pages = self._enter(request, stop) if stop > request.entered * PAGE_TOKENS else ()
        step.spans.append(Span(request.slot, request.planned, stop, picks, new_pages))
        step.requests.append(request)
        step.tokens_left -= stop - request.planned
        step.picks_left -= picks
        request.planned = stop
        request.next_pick += picks

    def _enter(self, request: Request, stop: int) -> tuple[int, ...]:
        """The pages up to `stop` that the device has not been told of."""
        first, request.entered = request.entered, max(request.entered, pages_for(stop))
        return tuple(request.pages[first : request.entered])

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
                request.pages += self.pool.allocate(max(pages_for(stop) - len(request.pages), 0))
                new_pages = span.new_pages + self._enter(request, stop)
                step.spans[index] = Span(span.slot, span.start, stop, stop - span.start, new_pages, drafts)
                step.drafted = True

    def _verify(self, request: Request, drafts: tuple[int, ...], picks: tuple[Token, ...]) -> Output:
        count = request.verify(drafts, picks)
        self._drafted += len(drafts)
        self._accepted += count
        last = request.accept(request.planned, picks[count : count + 1])
        return msgspec.structs.replace(last, tokens=picks[:count] + last.tokens)

    def _admit(self, step: Step, within: int | None = None) -> Request | None:
        """Start the oldest waiting request, if there is a slot and the pool has room for all its tokens.

        With `within`, it must also reach its answer in that many positions, one pick and no picture.
        """
        if not self._waiting or not self._free_slots:
            return None
        request = next(iter(self._waiting.values()))
        # The cache holds no logits, so a hit ends before the next pick. Hits are whole pages: the request
        # writes from the start of a page of its own.
        extend_keys(request.keys, request.tokens, request.views, request.next_pick // PAGE_TOKENS)
        hits = self.pool.lookup(request.keys[: request.next_pick // PAGE_TOKENS])
        start, stop = len(hits) * PAGE_TOKENS, request.horizon
        if self.pool.free_besides(hits) < pages_for(stop) - len(hits):
            return None
        views = views_in(request.views, start, stop)
        if within is not None and (stop - start > within or stop - request.next_pick > 1 or views):
            return None

        self.pool.share(hits)
        self._running[request.id] = self._waiting.pop(request.id)
        request.slot = self._free_slots.pop()
        request.pages = [*hits, *self.pool.allocate(pages_for(stop) - len(hits))]
        request.planned = start
        request.entered = request.published = len(hits)
        if request.cached_tokens is None:
            request.cached_tokens = request.planned
            self._cache_queries += request.prompt_len
            self._cache_hits += request.planned
        if views and views[0].start < start:  # the hit ends inside a view, which is encoded all the same
            step.views_left -= 1
        step.admissions.append(Admission(request, tuple(request.tokens), tuple(hits), views))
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
        extend_keys(request.keys, request.tokens, request.views, full)
        for index in range(request.published, full):
            self.pool.publish(request.keys[index], request.pages[index])
        request.published = full


def _reach(request: Request, step: Step) -> int:
    """The position at which a prompt ends, or the step's tokens, picks or views run out."""
    stop = min(request.horizon, request.planned + step.tokens_left, request.next_pick + step.picks_left)
    begun = _views_begun(request, stop)
    return begun[step.views_left].start if len(begun) > step.views_left else stop


def _views_begun(request: Request, stop: int) -> list[View]:
    """By a span up to `stop`. A view that the last step cut in two is already encoded."""
    return [view for view in views_in(request.views, request.planned, stop) if view.start >= request.planned]
