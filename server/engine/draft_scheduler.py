"""The scheduler's part of speculative decoding: it adds drafts to a step's decodes, and records their fate.

They come from the host (speculation.py), or from passes on the device (draft_planner.py).
"""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from ...gpu.spans import IN_SLOT, VERIFY_ROWS, Limits, Span
from .draft_planner import DraftPlanner
from .ipc.messages import Output, Token
from .kv_manager import KvManager
from .request import Choice, ScheduledStep

MAX_NGRAM_SPANS = 8  # in a larger batch, verifying n-gram drafts costs more than it saves


class DraftScheduler:
    def __init__(self, limits: Limits, kv: KvManager) -> None:
        self.drafted = self.accepted = 0
        self._limits, self._kv = limits, kv
        self._drafter = DraftPlanner(limits, limits.drafter) if limits.drafter else None

    def add(self, step: ScheduledStep) -> None:
        """Extend a small step's decodes with draft tokens. They take only spare budget and free pages."""
        count, limits, drafter = len(step.spans), self._limits, self._drafter
        if drafter:
            drafter.forget(step.spans)
        rows, most = count + step.recomputed, VERIFY_ROWS // 2 if drafter else MAX_NGRAM_SPANS
        if not 0 < count <= most or sum(span.stop - span.start for span in step.spans) > rows:
            return
        spare = min(min(limits.tokens_beside_decodes, VERIFY_ROWS) - rows, step.samples_left)
        per_span = min(limits.drafts, max(spare, 0) // count)
        wanted = drafter.choose(step, per_span) if drafter else {}
        for index, (span, choice) in enumerate(zip(step.spans, step.choices, strict=True)):
            if not span.samples or span.stop < choice.prompt_len:
                continue
            room = min(choice.table_stop, self._kv.reach(choice)) - span.stop
            if drafter:  # a position is left for the next span, which is planned before these are verified
                drafts = (IN_SLOT,) * min(wanted.get(choice, 0), room, choice.table_stop - span.stop - 1)
            else:
                in_flight = span.stop - choice.length
                drafts = choice.proposer.propose(choice.tokens(), in_flight, min(per_span, room))
            if drafts:
                longer = replace(span, stop=span.stop + len(drafts), samples=1 + len(drafts), drafts=drafts)
                self._kv.grow(choice, longer.stop)
                step.spans[index] = choice.unverified = self._kv.map_pages(choice, longer)
                choice.num_computed = choice.next_sample = longer.stop
                choice.num_to_recompute = len(drafts) if self._kv.snapshots else 0
                step.has_drafts = True
        if drafter and step.has_drafts:
            drafter.add_passes(step)

    def verify(self, choice: Choice, span: Span, samples: tuple[Token, ...]) -> Output:
        accepted, output = choice.verify(span, samples)
        self.drafted += len(span.drafts)
        self.accepted += accepted
        if not self._drafter:
            choice.proposer.observe(accepted)
        elif span.drafts:
            self._drafter.observe(choice, len(span.drafts), accepted)
            if self._kv.snapshots:
                self._kv.snapshots.rewind(choice)
        return output


def with_drafts(step: ScheduledStep, read: list[int]) -> ScheduledStep:
    """The step with its drafts, given its rows' tokens. The step before it must have been committed."""
    spans, row = [], 0
    for span, choice in zip(step.spans, step.choices, strict=True):
        recomputes = span.stop - span.start > span.samples  # then it starts where it was planned to
        first = row + (choice.length - span.start if recomputes else 1)
        spans.append(replace(span, drafts=tuple(read[first : first + len(span.drafts)])))
        row += span.stop - span.start
    return dataclasses.replace(step, spans=spans)
