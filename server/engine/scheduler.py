"""Decides what each step computes. Integers in, integers out: no device, clock or I/O.

There is no prefill or decode phase. Each choice has positions that the device could compute next, and a
step spends its budget on them. Four rules carry the rest:

- fair_queue.py says which waiting choice is next, and which running one gives way. Nobody passes a choice
  that waits for a slot or for pages.
- Decodes come first, so a huge prompt never stalls a stream. At most one choice is left in mid-prompt.
- Short prompts may pass that one, if they fit whole in half of what the decodes leave. It holds all its
  pages from its admission, so they cannot take those from it.
- The device runs steps and admissions in order. Whatever an earlier step was told to write counts as
  written, and a slot or page can be given away while an earlier step is still using it.
"""

from __future__ import annotations

import heapq
from itertools import islice

import msgspec

from ...gpu.spans import PAGE_TOKENS, VERIFY_ROWS, Limits, Span, pages_for
from .fair_queue import FairQueue
from .ipc.messages import Generate, ImageTile, Output, Stats, Token, tiles_in
from .pages import PagePool
from .request import NOT_FINITE_ERROR, Choice, EngineRequest, ScheduledStep, SlotAdmission, refusal
from .speculation import Drafter

MAX_DRAFTING_SPANS = 8  # in a fuller step, drafts would take more from the others than they give
TILE_TOKENS = 256  # a step encodes one tile for this much of its budget, so images cannot make it long
PASSING_REQUESTS = 8  # of each of as many callers are looked at, for short prompts


class Scheduler:
    """Every step that has spans must be run, and committed in order.

    `plan` may be one step ahead of `commit`, unless that step is `drafted`.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.pages)
        self.preemptions = self._cache_queries = self._cache_hits = self._drafted = self._accepted = 0
        self._limits = limits
        self._free_slots = list(reversed(range(limits.slots)))
        self._queue = FairQueue()
        self._requests: dict[int, EngineRequest] = {}  # that have an open choice
        self._open = 0  # choices that wait, run, or have nothing left but a step in flight

    def __contains__(self, id: int) -> bool:
        return id in self._requests

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> Stats:
        waiting, usage = self._queue.waiting, 1 - self.pool.free / self._limits.pages
        totals = (self._cache_queries, self._cache_hits, self.preemptions, self._drafted, self._accepted)
        return Stats(self._open - waiting, waiting, usage, *totals)

    def add(self, message: Generate) -> list[Output]:
        """Queue a request. A choice that needs no step, or cannot have one, gets its only output at once."""
        if error := refusal(message, self._limits.session_len):
            return [Output(message.id, finish="error", error=error)]
        request = EngineRequest.of(message, self._limits)
        done = [index for index, choice in request.open.items() if choice.next_sample >= choice.positions]
        for index in done:
            del request.open[index]
        if request.open:
            self._requests[request.id] = request
            self._open += len(request.open)
            self._queue.add(request)
        return [Output(request.id, finish="length", choice=index) for index in done]

    def cancel(self, id: int, index: int | None = None) -> None:
        """Forget one choice of a request, or all, in any state. They get no more outputs."""
        if request := self._requests.get(id):
            for each in list(request.open) if index is None else [index]:
                if choice := request.open.pop(each, None):
                    self._release(choice)
                    self._open -= 1
                    if choice.prompt.scorer is choice:
                        choice.prompt.scorer = None
            if not request.open:
                del self._requests[id]

    def plan(self, max_masks: int | None = None) -> ScheduledStep:
        """The next step. It has no spans if all that is left is to commit.

        At most `max_masks` of its decodes have a grammar.
        """
        running, limits = self._queue.running, self._limits
        for choice in list(running):
            if choice.planned == choice.positions:
                self._release(choice)
            elif choice.planned >= (choice.published + 1) * PAGE_TOKENS:
                self._publish(choice)
        for choice in [each for each in running if each.planned == len(each.pages) * PAGE_TOKENS]:
            self._grow(choice)
        self._make_room()

        step = ScheduledStep(
            limits.step_tokens, limits.step_samples, max(limits.step_tokens // TILE_TOKENS, 1)
        )
        in_prompt, decodes = None, []
        for choice in running:
            if not choice.decoding:
                in_prompt = choice
            elif choice.planned < len(choice.pages) * PAGE_TOKENS:
                decodes.append(choice)
        for choice in decodes if max_masks is None else _take_turns_at_masks(decodes, max_masks):
            self._add_span(choice, step, choice.planned + 1, 1)  # there is always budget for a decode
        if in_prompt:
            if _reach(in_prompt, step) < in_prompt.horizon:
                self._let_short_ones_pass(step)
            self._read_prompt(in_prompt, step)
        self._admit_in_turn(step)
        if limits.drafts:
            self._draft(step)
        return step

    def commit(self, step: ScheduledStep, samples: tuple[Token, ...]) -> list[Output]:
        """Take in a step's samples, which are in span order, and return the news for each choice."""
        outputs = []
        taken = 0
        for span, choice in zip(step.spans, step.choices, strict=True):
            first, taken = taken, taken + span.samples
            # A choice that stopped or was cancelled after this step was planned has no use for its samples.
            if first == taken or choice.index not in choice.request.open:
                continue
            if span.drafts:
                output = self._verify(choice, span.drafts, samples[first:taken])
            else:
                output = choice.accept(span.stop, samples[first:taken])
            outputs.append(output)
            if output.error == NOT_FINITE_ERROR:
                self.cancel(output.id)
                self.pool.withdraw([*choice.prompt.keys, *choice.answer_keys])
            elif output.finish:
                self.cancel(output.id, choice.index)
        return outputs

    def _grow(self, choice: Choice) -> None:
        """Find a page for its next decode. If it is itself the one to give way, it waits with what it has."""
        if choice not in self._queue.running:  # preempted just now
            return
        while not self.pool.free:
            if (victim := self._queue.victim()) is choice or victim is None:
                return
            self._preempt(victim)
        choice.pages += self.pool.allocate(1)

    def _make_room(self) -> None:
        """Preempt for the next choice, if it lacks a slot or pages, and others have more than their share."""
        queue = self._queue
        if not queue.crowded and (choice := self._next()):
            queue.crowded = not self._has_room(choice, self._hits(choice))
        choice = self._next() if queue.crowded else None
        while choice and not self._has_room(choice, hits := self._hits(choice)):
            pages = pages_for(choice.horizon) - len(hits) if self._free_slots else 0
            if not (victim := queue.victim_for(choice, pages)):
                break
            self._preempt(victim)

    def _admit_in_turn(self, step: ScheduledStep) -> None:
        """As far as the budget goes. The queue stays crowded until the budget runs out before the room."""
        while step.has_room and (choice := self._next()):
            if not self._admit(choice, step):
                self._queue.crowded = True
                return
        if step.admissions or not self._queue.waiting:
            self._queue.crowded = False

    def _let_short_ones_pass(self, step: ScheduledStep) -> None:
        """Admit whole prompts ahead of the long one, which keeps half of the tokens and of the samples."""
        kept_tokens, kept_samples = -(-step.tokens_left // 2), -(-step.samples_left // 2)
        most = 1 if self._queue.crowded else PASSING_REQUESTS
        while step.samples_left > kept_samples and self._free_slots:
            candidates = islice(self._queue.candidates(most), most * most)
            if not any(self._admit(choice, step, step.tokens_left - kept_tokens) for choice in candidates):
                return

    def _read_prompt(self, choice: Choice, step: ScheduledStep) -> None:
        """As far as the budget goes. After a preemption, the answer so far counts as prompt."""
        stop = _reach(choice, step)
        step.tiles_left -= len(_views_begun(choice, stop))
        self._add_span(choice, step, stop, max(stop - choice.next_sample, 0))

    def _add_span(self, choice: Choice, step: ScheduledStep, stop: int, samples: int) -> None:
        new_pages = self._enter(choice, stop) if stop > choice.entered * PAGE_TOKENS else ()
        step.spans.append(Span(choice.slot, choice.planned, stop, samples, new_pages))
        step.choices.append(choice)
        step.tokens_left -= stop - choice.planned
        step.samples_left -= samples
        choice.planned = stop
        choice.next_sample += samples

    def _enter(self, choice: Choice, stop: int) -> tuple[int, ...]:
        """The pages up to `stop` that the device has not been told of."""
        first, choice.entered = choice.entered, max(choice.entered, pages_for(stop))
        return tuple(choice.pages[first : choice.entered])

    def _draft(self, step: ScheduledStep) -> None:
        """Lengthen a small step's decodes with drafts. They take only budget and pages that are to spare."""
        count = len(step.spans)
        if not 0 < count <= MAX_DRAFTING_SPANS or any(span.stop - span.start > 1 for span in step.spans):
            return
        share = min(
            self._limits.drafts, min(step.tokens_left, step.samples_left, VERIFY_ROWS - count) // count
        )
        for index, (span, choice) in enumerate(zip(step.spans, step.choices, strict=True)):
            if not span.samples or span.stop < choice.prompt_len:
                continue
            room = min(choice.positions, (len(choice.pages) + self.pool.free) * PAGE_TOKENS) - span.stop
            unseen = span.stop - choice.length
            if drafts := choice.drafter.propose(choice.tokens(), unseen, min(share, room)):
                stop = span.stop + len(drafts)
                choice.pages += self.pool.allocate(max(pages_for(stop) - len(choice.pages), 0))
                new_pages = span.new_pages + self._enter(choice, stop)
                step.spans[index] = Span(span.slot, span.start, stop, stop - span.start, new_pages, drafts)
                step.drafted = True

    def _verify(self, choice: Choice, drafts: tuple[int, ...], samples: tuple[Token, ...]) -> Output:
        count = choice.verify(drafts, samples)
        self._drafted += len(drafts)
        self._accepted += count
        last = choice.accept(choice.planned, samples[count : count + 1])
        return msgspec.structs.replace(last, tokens=samples[:count] + last.tokens)

    def _next(self) -> Choice | None:
        return next(self._queue.candidates(1), None) if self._queue.waiting else None

    def _hits(self, choice: Choice) -> list[int]:
        """The cache holds no logits, so a hit ends before the next sample.

        Hits are whole pages: the choice writes from the start of a page of its own.
        """
        if not self._free_slots:  # they would make no difference
            return []
        return self.pool.lookup(choice.keys(0, min(choice.next_sample, choice.length) // PAGE_TOKENS))

    def _has_room(self, choice: Choice, hits: list[int]) -> bool:
        """A slot, and pages for all its tokens."""
        needed = pages_for(choice.horizon) - len(hits)
        return bool(self._free_slots) and self.pool.free_besides(hits) >= needed

    def _admit(self, choice: Choice, step: ScheduledStep, within: int | None = None) -> bool:
        """Start a waiting choice and give it its first span, if there is room.

        With `within`, it must also reach its answer in that many positions, one sample and no image.
        """
        prompt, hits = choice.prompt, self._hits(choice)
        start, stop = len(hits) * PAGE_TOKENS, choice.horizon
        tiles = tiles_in(prompt.tiles, start, stop)
        if within is not None and (stop - start > within or stop - choice.next_sample > 1 or tiles):
            return False
        if stop > choice.length or not self._has_room(choice, hits):  # the first: it has a token in flight
            return False

        self._queue.start(choice)
        self.pool.share(hits)
        choice.slot = self._free_slots.pop()
        choice.pages = [*hits, *self.pool.allocate(pages_for(stop) - len(hits))]
        choice.planned = start
        choice.entered = choice.published = len(hits)
        if len(hits) < prompt.shared_pages:
            prompt.writer = choice
        if first := choice.cached_tokens is None:
            choice.cached_tokens = start
            self._cache_queries += choice.prompt_len
            self._cache_hits += start
        if tiles and tiles[0].start < start:  # the hit ends inside a tile, which is encoded all the same
            step.tiles_left -= 1
        step.admissions.append(SlotAdmission(choice, choice.tokens(), tuple(hits), tiles, first))
        self._read_prompt(choice, step)
        return True

    def _preempt(self, choice: Choice) -> None:
        """Send a choice back to wait. It will recompute whatever the cache has lost by then."""
        self._release(choice)
        self._queue.wait(choice)
        choice.drafter = Drafter()  # without its copy of the prompt
        self.preemptions += 1

    def _release(self, choice: Choice) -> None:
        """Take a choice out of the queue, and take back its slot and pages if it has them."""
        if choice in self._queue.running:
            self._publish(choice)
            self.pool.release(choice.pages)
            self._free_slots.append(choice.slot)
            choice.pages = []
            if choice.prompt.writer is choice:
                choice.prompt.writer = None
        self._queue.remove(choice)

    def _publish(self, choice: Choice) -> None:
        """Offer the cache each page that earlier steps fill, once the host knows all its tokens."""
        first, full = choice.published, min(choice.planned, choice.length) // PAGE_TOKENS
        for key, page in zip(choice.keys(first, full), choice.pages[first:full], strict=True):
            self.pool.publish(key, page)
        choice.published = full


def _take_turns_at_masks(decodes: list[Choice], most: int) -> list[Choice]:
    """Without those that sit this step out. A request's choices share its turns."""
    if len(guided := [choice for choice in decodes if choice.request.guided]) <= most:
        return decodes
    for choice in guided:
        choice.rests += 1
    for choice in heapq.nlargest(most, guided, key=lambda each: each.rests / each.request.running):
        choice.rests = 0
    return [choice for choice in decodes if not choice.rests]


def _reach(choice: Choice, step: ScheduledStep) -> int:
    """The position at which a prompt ends, or the step's tokens, samples or tiles run out."""
    stop = min(choice.horizon, choice.planned + step.tokens_left, choice.next_sample + step.samples_left)
    begun = _views_begun(choice, stop)
    return begun[step.tiles_left].start if len(begun) > step.tiles_left else stop


def _views_begun(choice: Choice, stop: int) -> list[ImageTile]:
    """By a span up to `stop`. A tile that the last step cut in two is already encoded."""
    return [
        tile for tile in tiles_in(choice.prompt.tiles, choice.planned, stop) if tile.start >= choice.planned
    ]
