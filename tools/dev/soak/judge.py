"""Whether an answer under load is the one that its request got alone.

Sums round differently in another batch, so a near-tie may fall the other way, and all that follows with it.
A token that differs is therefore checked again once the server is idle: it is right only if a solo run
samples it when its logit is raised by the tolerance, and its rival's lowered. The answer is continued from
there in the same way. This holds for sampling too, as a draw depends on the seed, position and logits alone.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ...bench.load_traffic import Json
from .answers import Fault, SoakChoice, SoakReply
from .traffic import SoakCase

Ask = Callable[[str, Json], Awaitable[Any]]  # posts a body to a route of an idle server

# Fields to leave out when an answer is resumed from token ids. None affects which token is sampled.
_WHOLE_TEXT_FIELDS = ("messages", "stop", "echo", "logprobs", "top_logprobs")


class Judge:
    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self._gap_tolerance = 2 * tolerance  # for the gap between two logits, and so for a log-probability
        self.same = self.near_ties = 0  # choices
        self.largest_difference = 0.0  # of a log-probability
        self.mismatches: dict[tuple[SoakCase, int, tuple[int, ...]], int] = {}  # and their counts

    async def run_alone(self, case: SoakCase, ask: Ask, bare: bool) -> None:
        """Get the case's answer, and have it ask for the ids and scores by which it is judged.

        Most clients ask for text alone, which the server sends by a shorter path. A `bare` case does so too,
        if it is greedy and has no near-tie. Then any difference is wrong.
        """
        body = case.body
        scores = {"logprobs": True, "top_logprobs": 2} if "messages" in body else {"logprobs": 2}
        case.body = scores | body | {"return_token_ids": True}
        case.solo.add(await ask(route_of(case), case.body))
        steered = body["temperature"] or body["repetition_penalty"] != 1 or "response_format" in body
        margin = min(choice.margin for choice in case.solo.choices.values())
        if bare and not steered and margin > self._gap_tolerance:
            case.body = body

    def compare(self, case: SoakCase, reply: SoakReply) -> None:
        """Raise a fault, or keep a mismatch for later. A reply that was cut short must be right so far."""
        solo = case.solo
        if not solo.choices:  # it was never run alone
            return
        if set(reply.choices) - set(solo.choices) or (reply.whole and len(reply.choices) < len(solo.choices)):
            raise Fault("wrong answer: it has other choices than the solo run")
        same = [self._same(case, index, choice, reply.whole) for index, choice in reply.choices.items()]
        if reply.whole and all(same) and reply.usage != solo.usage:
            raise Fault(f"wrong answer: its usage is {reply.usage}, and alone {solo.usage}")

    def _same(self, case: SoakCase, index: int, got: SoakChoice, whole: bool) -> bool:
        want = case.solo.choices[index]
        agreed = _common_prefix(got.ids, want.ids)
        diverged = agreed < min(len(got.ids), len(want.ids))
        comparable = len(want.logprobs) - len(want.ids) + agreed if diverged else None
        for ours, theirs in zip(got.logprobs[:comparable], want.logprobs, strict=False):
            self.largest_difference = max(self.largest_difference, abs(ours - theirs))
            if not abs(ours - theirs) <= self._gap_tolerance:
                raise Fault(f"wrong answer: a log-probability is {ours}, and alone {theirs}")
        if diverged:
            key = case, index, tuple(got.ids)
            self.mismatches[key] = self.mismatches.get(key, 0) + 1
            return False
        parts: list[tuple[Any, Any]] = [(got.text, want.text), (got.reasoning, want.reasoning)]
        if "return_token_ids" in case.body:
            parts += [(got.ids, want.ids), ([0] * len(got.logprobs), [0] * len(want.logprobs))]
        ended = whole or got.finish is not None
        for seen, wanted in parts:
            if seen != (wanted if ended else wanted[: len(seen)]):
                raise Fault(f"wrong answer: it has {seen!r:.80}, and alone {wanted!r:.80}")
        if ended and got.finish != want.finish:
            raise Fault(f"wrong answer: it ended with {got.finish}, and alone with {want.finish}")
        self.same += 1
        return True

    async def recheck_one(self, ask: Ask) -> None:
        """Decide whether a mismatch is a near-tie, on an idle server."""
        (case, index, ids), count = self.mismatches.popitem()
        body = case.body
        prompt = body.get("prompt")
        if not isinstance(prompt, list):
            prompt = (await ask("/tokenize", {"prompt": prompt, "messages": body.get("messages")}))["tokens"]
        settings = {name: value for name, value in body.items() if name not in _WHOLE_TEXT_FIELDS}

        async def resume(start: int, count: int, bias: dict[int, float]) -> list[int]:
            rest = {"prompt": [*prompt, *ids[:start]], "max_tokens": count, "logit_bias": bias}
            found: list[int] = (await ask("/v1/completions", settings | rest))["choices"][index]["token_ids"]
            return found

        at, expected = 0, case.solo.choices[index].ids
        while (agreed := _common_prefix(ids[at:], expected)) < len(ids) - at:
            at += agreed
            bias = dict.fromkeys(expected[agreed : agreed + 1], -self.tolerance)
            if not bias or await resume(at, 1, bias | {ids[at]: self.tolerance}) != [ids[at]]:
                raise Fault(
                    f"wrong answer: token {at} of {list(ids)} is not the solo run's, nor tied with it"
                )
            at += 1
            expected = await resume(at, len(ids) - at, {}) if at < len(ids) else []
        self.near_ties += count


def route_of(case: SoakCase) -> str:
    return "/v1/" + case.kind.replace(".", "/")


def _common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids are the same, from the start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
