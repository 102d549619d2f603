"""How many drafts a step should have, from how many are accepted and what they cost. It has no clock.

If each draft is accepted at a rate a once those before it are, then k drafts give a choice
1 + a + ... + a^k tokens (Leviathan et al., 2023, arXiv:2211.17192). They cost k draft passes and a larger
step. The policy takes the k that gives the most tokens for the time, which under load or on a poor text is 0.
Then no rate is observed, so it saves a share of the time for a *probe*: one draft, for one choice.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...gpu.spans import VERIFY_ROWS, DrafterCosts

FIRST_RATE, FIRST_TRIALS = 0.6, 2  # assumed of an engine, as if from so many trials
ENGINE_TRIALS = 4  # and the engine's rate is assumed of a choice, as if from so many
ENGINE_DECAY, CHOICE_DECAY = 0.98, 0.96  # of the earlier trials, at each verification
LEAST_GAIN = 1.03  # the costs are no more exact than this
PROBE_SHARE = 0.025  # of the time of the steps that have no drafts
BEST_RATE = 0.9  # if drafts would not pay even at this rate, there is nothing to probe for


@dataclass(slots=True)
class Acceptance:
    """A trial is a draft that was accepted, or the first of its step that was not."""

    accepted: float = 0.0
    trials: float = 0.0

    def observe(self, drafted: int, accepted: int, decay: float) -> None:
        self.accepted = self.accepted * decay + accepted
        self.trials = self.trials * decay + min(accepted + 1, drafted)

    def rate(self, prior: float, weight: int) -> float:
        return (self.accepted + prior * weight) / (self.trials + weight)


class DraftPolicy:
    def __init__(self, costs: DrafterCosts, recurrent: bool) -> None:
        self._costs, self._engine = costs, Acceptance()
        self._rows = 2 if recurrent else 1  # for a draft: a recurrent model's next step recomputes it
        self._savings: float | None = None  # microseconds, for probes. The first is free.

    def observe(self, choice: Acceptance, drafted: int, accepted: int) -> None:
        choice.observe(drafted, accepted, CHOICE_DECAY)
        self._engine.observe(drafted, accepted, ENGINE_DECAY)
        self._savings = self._savings or 0.0

    def drafts(self, spans: int, drafting: list[Acceptance], most: int) -> int:
        """For each of the choices that can draft, in a step of so many decodes."""
        prior = self._engine.rate(FIRST_RATE, FIRST_TRIALS)
        rate = sum(each.rate(prior, ENGINE_TRIALS) for each in drafting) / len(drafting)
        return self._best(spans, len(drafting), rate, most)

    def probes(self, spans: int, most: int, lag: int) -> bool:
        """Whether a step with no drafts should have a probe, for which the drafter must take `lag` rows."""
        if self._savings is None:
            return True
        if not self._best(spans, spans, BEST_RATE, most):
            return False
        steps, costs = self._costs.step_micros, self._costs
        cost = steps[min(spans + self._rows, VERIFY_ROWS)] - steps[spans]
        cost += costs.pass_micros[1] + (lag - 1) * costs.row_micros
        self._savings += PROBE_SHARE * steps[spans]
        if affordable := self._savings >= cost:
            self._savings -= cost
        return affordable

    def _best(self, spans: int, drafting: int, rate: float, most: int) -> int:
        steps, draft_pass = self._costs.step_micros, self._costs.pass_micros[drafting]
        best, best_speed, tokens = 0, LEAST_GAIN * spans / steps[spans], float(spans)
        for drafts in range(1, min(most, (VERIFY_ROWS - spans) // (drafting * self._rows)) + 1):
            tokens += drafting * rate**drafts
            speed = tokens / (steps[spans + drafting * drafts * self._rows] + drafts * draft_pass)
            if speed > best_speed:
                best, best_speed = drafts, speed
        return best
