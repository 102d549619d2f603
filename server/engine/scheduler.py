"""Decides what each step computes. Integers in, integers out: no device, clock or I/O.

This is continuous batching (Orca: Yu et al., 2022) with chunked prefill (Sarathi: Agrawal et al., 2023,
arXiv:2308.16369). There is no prefill or decode phase. A step has a token budget, and spends it on spans:
runs of positions of one choice (a sequence). A decode is a span of length one. The rules:

- Decodes come first, so a long prompt never stalls a stream. At most one choice is partly prefilled.
- A step with no decodes keeps no stream waiting, so it may have a larger budget.
- Short prompts may go ahead of that one, if they fit whole in half of what the decodes leave. It gets all its
  prompt's pages at admission, so they cannot take those from it.
- When pages run out, a choice is preempted by recomputation: its pages are freed, and it prefills again.
  So is one whose answer outgrows LongRoPE's short factors.
- fair_queue.py picks the next choice to admit, and the one to preempt. A choice that waits for a slot or for
  pages is never skipped. kv_manager.py keeps each choice's pages.
- The device runs steps and admissions in order. So a position counts as computed once it is scheduled, and a
  slot or page can be reassigned while an earlier step is still using it.
- A recurrent state cannot be rewound. So a hit ends at one of its snapshots (snapshots.py), and it takes no
  drafts: the next span recomputes those that were accepted.
- A choice with drafts in flight is planned as if all were accepted. `commit` takes back those that were not,
  as the device has by then (`Span.slack`).
- Sliding-window layers free their pages as they go (windows.py). A prompt gets those a chunk at a time, and
  when they run out it is like any choice that grows.
"""

from __future__ import annotations

from itertools import islice

from msgspec.structs import replace

from ...gpu.spans import PAGE_TOKENS, Limits, Span, pages_for
from .chunks import chunk_stop, encode_ahead, new_tiles, tile_budget, tile_cost
from .draft_scheduler import DraftScheduler
from .fair_queue import FairQueue, ration_masks
from .ipc.messages import Generate, Output, Stats, Token, tiles_in
from .kv_manager import KvManager
from .request import NOT_FINITE_ERROR, Choice, EngineRequest, ScheduledStep, SlotAdmission, validation_error
from .speculation import NgramProposer

LOOKAHEAD = 8  # the search for short prompts covers so many callers, and requests of each


class Scheduler:
    """Every step that has spans must be run, and committed in order.

    `plan` may run one step ahead of `commit`, unless that step `has_host_drafts`.
    """

    def __init__(self, limits: Limits, prefix_cache: bool = True) -> None:
        self.kv = KvManager(limits, prefix_cache)
        self.preemptions = self._cache_queries = self._cache_hits = 0
        self._limits = limits
        self._drafts = DraftScheduler(limits, self.kv)
        self._free_slots = list(reversed(range(limits.slots)))
        self._queue = FairQueue(limits.adapter_slots, limits.slots)
        self._requests: dict[int, EngineRequest] = {}  # unfinished ones, by id
        self._num_unfinished = 0  # choices that wait, run, or have only a step in flight left

    def __contains__(self, id: int) -> bool:
        return id in self._requests

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> Stats:
        waiting = self._queue.waiting
        totals = (
            self._cache_queries,
            self._cache_hits,
            self.preemptions,
            self._drafts.drafted,
            self._drafts.accepted,
        )
        return Stats(
            self._num_unfinished - waiting, waiting, self.kv.usage, *totals, self._queue.adapters.swaps
        )

    def add(self, message: Generate) -> list[Output]:
        """Queue a request. A choice that needs no step, or cannot have one, gets its only output at once."""
        if error := validation_error(message, self._limits):
            return [Output(message.id, finish="error", error=error)]
        request = EngineRequest.of(message, self._limits)
        done = [each.index for each in request.unfinished.values() if each.next_sample >= each.max_positions]
        for index in done:
            del request.unfinished[index]
        if request.unfinished:
            self._requests[request.id] = request
            self._num_unfinished += len(request.unfinished)
            self._queue.add(request)
        return [Output(request.id, finish="length", choice=index) for index in done]

    def cancel(self, id: int, index: int | None = None) -> None:
        """Abort one choice of a request, or all, in any state. They get no more outputs."""
        if request := self._requests.get(id):
            for each in list(request.unfinished) if index is None else [index]:
                if choice := request.unfinished.pop(each, None):
                    self._release(choice)
                    self._num_unfinished -= 1
                    if choice.prompt.scorer is choice:
                        choice.prompt.scorer = None
            if not request.unfinished:
                del self._requests[id]

    def plan(self, max_masks: int | None = None) -> ScheduledStep:
        """The next step. It has no spans if all that is left is to commit.

        At most `max_masks` of its decodes have a grammar.
        """
        running, limits = self._queue.running, self._limits
        if self.kv.snapshots:
            self.kv.snapshots.begin_step()
        # Free the choices that have nothing left to schedule, and cache the pages that have filled.
        for choice in list(running):
            if choice.num_computed == choice.max_positions:
                self._release(choice)
            elif choice.num_computed == choice.table_stop:
                self._preempt(choice)
                choice.take_long_factors()
            elif choice.num_computed >= (choice.num_cached_pages + 1) * PAGE_TOKENS:
                self.kv.cache_full_pages(choice)
        for choice in [each for each in running if each.num_computed == each.num_paged]:
            self._append_page(choice)
        self._preempt_for_next()

        # Spend the budget on decodes, the unfinished prefill, new choices, and then draft tokens.
        prefilling, decodes = None, []
        for choice in running:
            if not choice.decoding:
                prefilling = choice
            elif choice.num_computed < choice.num_paged:
                decodes.append(choice)
        tokens = limits.tokens_beside_decodes if decodes else limits.step_tokens
        step = ScheduledStep(tokens, limits.step_samples, tile_budget(tokens))
        for choice in decodes if max_masks is None else ration_masks(decodes, max_masks):
            if choice.num_to_recompute < step.tokens_left:  # only recomputed drafts can use the budget up
                self._add_span(choice, step, choice.num_computed + 1, 1)
        if prefilling and step.tokens_left:
            waits = bool(step.spans) and encode_ahead(prefilling, step)
            if waits or chunk_stop(prefilling, step) < prefilling.prefill_stop:
                self._admit_short_prompts(step)
            if not waits:
                self._add_prefill_chunk(prefilling, step)
        self._admit_waiting(step)
        if limits.drafts:
            self._drafts.add(step)
        return step

    def commit(self, step: ScheduledStep, samples: tuple[Token, ...]) -> list[Output]:
        """Record a step's samples, which are in span order, and return an output for each choice."""
        outputs = []
        taken = 0
        for span, choice in zip(step.spans, step.choices, strict=True):
            first, taken = taken, taken + span.samples
            # A choice that stopped or was cancelled after this step was planned has no use for its samples.
            if first == taken or choice.index not in choice.request.unfinished:
                continue
            if span.drafts or span.slack:
                output = self._drafts.verify(choice, span, samples[first:taken])
            else:
                output = choice.accept(span.stop, samples[first:taken])
            outputs.append(output)
            if output.error == NOT_FINITE_ERROR:
                self.cancel(output.id)
                self.kv.evict(choice)
            elif output.finish:
                self.cancel(output.id, choice.index)
        return outputs

    def _append_page(self, choice: Choice) -> None:
        """Allocate pages for its next position. If it is itself the victim, it stalls and keeps its own."""
        if choice not in self._queue.running:  # preempted just now
            return
        while self.kv.reach(choice) == choice.num_computed:
            victim = None if choice.unverified else self._queue.victim(self._limits.window)
            if victim is choice or victim is None:  # or it needs the page only if no draft is wrong
                return
            self._preempt(victim)
        self.kv.grow(choice, choice.num_computed + 1)

    def _preempt_for_next(self) -> None:
        """Make room for the next choice, if it lacks a slot or pages and others exceed their fair share."""
        queue, kv = self._queue, self.kv
        for each in queue.victims_for_adapter():
            self._preempt(each)
        if not queue.contended and (choice := self._next_waiting()):
            queue.contended = not (self._free_slots and kv.has_room(choice, kv.prefix_hits(choice)))
        choice = self._next_waiting() if queue.contended else None
        while choice:
            pages = 0
            if self._free_slots:
                if kv.has_room(choice, hits := kv.prefix_hits(choice)):
                    return
                pages = pages_for(choice.prefill_stop) - len(hits)
            if not (victim := queue.victim_for(choice, pages)):
                return
            self._preempt(victim)

    def _admit_waiting(self, step: ScheduledStep) -> None:
        """As far as the budget goes. Contention ends once the budget runs out before slots and pages do."""
        while step.has_room and (choice := self._next_waiting()):
            if not self._admit(choice, step):
                self._queue.contended = True
                return
        if step.admissions or not self._queue.waiting:
            self._queue.contended = False

    def _admit_short_prompts(self, step: ScheduledStep) -> None:
        """Admit whole prompts ahead of the long one, which keeps half of the tokens and of the samples."""
        reserved_tokens, reserved_samples = -(-step.tokens_left // 2), -(-step.samples_left // 2)
        width = 1 if self._queue.contended else LOOKAHEAD
        while step.samples_left > reserved_samples and self._free_slots:
            candidates = islice(self._queue.candidates(width), width * width)
            if not any(self._admit(each, step, step.tokens_left - reserved_tokens) for each in candidates):
                return

    def _add_prefill_chunk(self, choice: Choice, step: ScheduledStep) -> None:
        """As far as the budget goes. After a preemption, the answer so far counts as prompt."""
        stop, end = min(chunk_stop(choice, step), self.kv.reach(choice)), choice.prefill_stop
        if stop == choice.num_computed:  # it stalls, and no other may start
            step.tokens_left = 0
            return
        if self.kv.snapshots:
            stop = self.kv.snapshots.chunk_stop(choice, stop)
        step.tiles_left = max(step.tiles_left - sum(map(tile_cost, new_tiles(choice, stop))), 0)
        choice.encoded_ahead = 0
        self.kv.grow(choice, stop)
        self._add_span(choice, step, stop, max(stop - choice.next_sample, 0))
        if stop < end:  # some of the budget may be left, but only one may be partly prefilled
            step.tokens_left = 0

    def _add_span(self, choice: Choice, step: ScheduledStep, stop: int, samples: int) -> None:
        start = choice.num_computed - choice.num_to_recompute
        span = Span(choice.slot, start, stop, samples)
        if choice.unverified:
            span, choice.unverified = replace(span, slack=len(choice.unverified.drafts)), None
        if stop > choice.num_mapped_pages * PAGE_TOKENS:
            span = self.kv.map_pages(choice, span)
        if self.kv.snapshots:
            span = self.kv.snapshots.complete(choice, span)
            step.recomputed += choice.num_to_recompute
            choice.num_to_recompute = 0
        step.spans.append(span)
        step.choices.append(choice)
        step.tokens_left -= stop - start
        step.samples_left -= samples
        choice.num_computed = stop
        choice.next_sample += samples

    def _next_waiting(self) -> Choice | None:
        return next(self._queue.candidates(1), None) if self._queue.waiting else None

    def _admit(self, choice: Choice, step: ScheduledStep, within: int | None = None) -> bool:
        """Start a waiting choice and give it its first span, if there is room.

        With `within`, its whole prefill must also fit in that many tokens, with one sample and no image.
        """
        if not self._free_slots:
            return False
        prompt, hits, whole = choice.prompt, self.kv.prefix_hits(choice), within is not None
        start, stop = len(hits) * PAGE_TOKENS, choice.prefill_stop
        tiles = tiles_in(prompt.tiles, start, stop)
        if within is not None and (stop - start > within or stop - choice.next_sample > 1 or tiles):
            return False
        token_in_flight = stop > choice.length  # it was preempted, and its last step is not yet committed
        if token_in_flight or not self.kv.has_room(choice, hits, whole=whole):
            return False

        self._queue.start(choice)
        choice.slot, choice.num_drafted, choice.num_drafted_pages = self._free_slots.pop(), 0, 0
        window = self.kv.admit(choice, hits, whole=whole)
        if first := choice.cached_tokens is None:
            choice.cached_tokens = start
            self._cache_queries += choice.prompt_len
            self._cache_hits += start
        if tiles and tiles[0].start < start:  # the hit ends inside a tile, which is encoded all the same
            step.tiles_left = max(step.tiles_left - tile_cost(tiles[0]), 0)
        passed = (replace(tile, pixels=b"") for tile in prompt.tiles if tile.stop <= start)
        adapter = self._queue.adapters.placed(choice.request)
        new = SlotAdmission(choice, choice.tokens(), tuple(hits), window, (*passed, *tiles), first, adapter)
        step.admissions.append(new)
        self._add_prefill_chunk(choice, step)
        return True

    def _preempt(self, choice: Choice) -> None:
        """Requeue a choice. It will recompute whatever the prefix cache has evicted by then."""
        self._release(choice)
        self._queue.wait(choice)
        choice.proposer = NgramProposer()  # frees its copy of the prompt
        self.preemptions += 1

    def _release(self, choice: Choice) -> None:
        """Take a choice out of the queue, and free its slot and pages if it has them."""
        if choice in self._queue.running:
            self.kv.release(choice)
            self._free_slots.append(choice.slot)
        self._queue.remove(choice)
