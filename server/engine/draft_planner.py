"""Plans the passes that a draft model or layer makes before a step. It has no device, clock or I/O.

The drafter is lazy: it computes nothing until a choice is to draft, not even the prompt. Then it *catches
up*, a chunk each step. Its keys and values lie in the target's pages, so the planner notes which pages have
them, and a choice skips those that it hits in the prefix cache.

A recurrent drafter's state takes only verified tokens, in a step's first pass. Each later pass starts from
that state, and recomputes the drafts so far. It has no snapshots, so it skips no pages.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...gpu.spans import IN_SLOT, MAX_DRAFTS, PAGE_TOKENS, DrafterCosts, Limits, Span
from .draft_policy import DraftPolicy
from .request import Choice, ScheduledStep


class DraftPlanner:
    def __init__(self, limits: Limits, costs: DrafterCosts) -> None:
        self._policy = DraftPolicy(costs, limits.recurrent)
        self._budget = limits.tokens_beside_decodes
        self._most_lag = min(MAX_DRAFTS + 1, self._budget)  # more rows than this need a pass of their own
        self._ahead = int(costs.is_layer)  # the drafter's row i reads token i + this
        self._recurrent = limits.recurrent_drafter
        self._last_read: dict[int, int] = {}  # by each page that it has filled: the token of its last row

    def forget(self, spans: Iterable[Span]) -> None:
        """Their new pages hold another's keys."""
        for span in spans:
            for page in span.new_pages:
                self._last_read.pop(page, None)

    def choose(self, step: ScheduledStep, most: int) -> dict[Choice, int]:
        """How many drafts the choices of a step of decodes should have. It may add a pass to catch up."""
        stops = {  # of the rows that lead to each one's first draft
            choice: span.stop - self._ahead
            for span, choice in zip(step.spans, step.choices, strict=True)
            if choice.prompt_len < span.stop < choice.table_stop - 1  # or it has no room for a draft
        }
        if not (stops and most):
            return {}
        for choice, stop in () if self._recurrent else stops.items():
            self._skip_filled_pages(choice, stop - 1)
        lags = {choice: stop - choice.num_drafted for choice, stop in stops.items()}
        choices = sorted(lags, key=lags.__getitem__)
        count = self._policy.drafts(len(step.spans), [choice.acceptance for choice in choices], most)
        if not count and self._policy.probes(len(step.spans), most, min(lags[choices[0]], self._budget)):
            choices, count = choices[:1], 1
        wanted, rows_left = dict[Choice, int](), self._budget
        for choice in choices if count else ():
            if lags[choice] > self._most_lag and not step.draft_passes:
                start = choice.num_drafted
                choice.num_drafted = min(stops[choice] - 1, start + self._budget)
                step.draft_passes.append([Span(choice.slot, start, choice.num_drafted, 0)])
                self._note_filled_pages(choice)
            if (lag := stops[choice] - choice.num_drafted) <= min(self._most_lag, rows_left):
                wanted[choice], rows_left = count, rows_left - lag
        return wanted

    def add_passes(self, step: ScheduledStep) -> None:
        """Once its spans have their drafts: pass j makes the j-th of each."""
        passes: list[list[Span]] = [[] for _ in range(max(len(span.drafts) for span in step.spans))]
        for span, choice in zip(step.spans, step.choices, strict=True):
            if not span.drafts:
                continue
            first = stop = span.stop - len(span.drafts) - self._ahead
            passes[0].append(Span(span.slot, choice.num_drafted, first, 1, slack=span.slack))
            for stop, later in enumerate(passes[1 : len(span.drafts)], first + 1):
                drafts = (IN_SLOT,) * (stop - first) * self._recurrent
                start = first if self._recurrent else stop - 1
                later.append(Span(span.slot, start, stop, 1, drafts=drafts, slack=span.slack))
            # A layer's later rows read its own hidden states, and are computed again from the target's.
            choice.num_drafted = first if self._ahead or self._recurrent else stop
            self._note_filled_pages(choice)
        step.draft_passes += passes
        self.forget(step.spans)

    def observe(self, choice: Choice, drafted: int, accepted: int) -> None:
        self._policy.observe(choice.acceptance, drafted, accepted)
        if self._recurrent:  # exactly: the step in flight has moved its state only if it has drafts too
            choice.num_drafted = min(choice.num_drafted, choice.length)
        else:
            choice.num_drafted = max(choice.num_drafted - (drafted - accepted), 0)

    def _skip_filled_pages(self, choice: Choice, most: int) -> None:
        """A layer's last row in a page reads the next page's first token, which may have been another's."""
        while (stop := (choice.num_drafted_pages + 1) * PAGE_TOKENS) <= min(most + 1, choice.length - 1):
            if (token := self._last_read.get(choice.pages[choice.num_drafted_pages])) is None:
                return
            right = token == self._last_token(choice, stop)
            choice.num_drafted = max(choice.num_drafted, min(stop - (not right), most))
            if not right:
                return
            choice.num_drafted_pages += 1

    def _note_filled_pages(self, choice: Choice) -> None:
        full = min(choice.num_drafted, choice.length - 1) // PAGE_TOKENS
        for place in range(choice.num_drafted_pages, full):
            self._last_read[choice.pages[place]] = self._last_token(choice, (place + 1) * PAGE_TOKENS)
        choice.num_drafted_pages = max(choice.num_drafted_pages, full)

    def _last_token(self, choice: Choice, stop: int) -> int:
        return choice.tokens(stop - 1 + self._ahead, stop + self._ahead)[0]
