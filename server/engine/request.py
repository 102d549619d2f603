"""What the scheduler keeps for each request, and what it hands out for each step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...gpu.sampling import MAX_BANNED, MAX_BIASES, NO_TOKEN, Bias, Sampling
from ...gpu.spans import Span
from .drafts import Drafter
from .messages import Finish, Generate, Output, Token, View

NOT_FINITE_ERROR = "the model's logits were not finite; if it overflows float16, try --dtype bfloat16"
NO_TOKEN_ERROR = "the request's grammar, stop ids and min_tokens allow no token at this point"


def refusal(message: Generate, session_len: int) -> str | None:
    """Why the device's tables cannot take a request."""
    if not 0 < len(message.prompt) <= session_len:
        return f"a prompt must have 1 to {session_len} tokens, not {len(message.prompt)}"
    if len(message.logit_bias) > MAX_BIASES:
        return f"logit_bias may have {MAX_BIASES} entries, not {len(message.logit_bias)}"
    if not all(map(math.isfinite, message.logit_bias.values())):
        return "the values of logit_bias must be finite"
    if message.min_tokens > 0 and len(message.stop_ids) > MAX_BANNED:
        return f"min_tokens can hold back {MAX_BANNED} stop ids, not {len(message.stop_ids)}"
    edges = [edge for view in message.views for edge in (view.start, view.stop - 1)]
    if edges and not (edges == sorted(edges) and edges[0] >= 0 and edges[-1] < len(message.prompt)):
        return "a picture's positions must be in order, and within the prompt"
    return None


@dataclass(slots=True, eq=False)
class Request:
    """A request's progress. Position p reads token p, and its pick yields token p + 1."""

    id: int
    sampling: Sampling
    bias: Bias
    stop_ids: frozenset[int]
    tokens: list[int]  # the prompt, and the answer as far as it is committed
    prompt_len: int
    positions: int  # how many to compute at most: the very last token is never read
    next_pick: int  # the first position still to be picked; preemption keeps it, so no pick is repeated
    views: tuple[View, ...] = ()
    keys: list[bytes] = field(default_factory=list)  # of its full pages, hashed as they are needed
    cached_tokens: int | None = None  # the prefix hit of its first admission
    drafter: Drafter = field(default_factory=Drafter)

    # While it runs:
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    entered: int = 0  # how many of them the device has in its table
    planned: int = 0  # positions that are in its pages, or will be before the next step; never a mere draft
    published: int = 0  # pages that the prefix cache has been offered

    @classmethod
    def of(cls, message: Generate, session_len: int) -> Request:
        prompt_len, banned = len(message.prompt), message.stop_ids if message.min_tokens > 0 else ()
        return cls(
            message.id,
            message.sampling,
            Bias(message.logit_bias, tuple(banned), message.min_tokens),
            message.stop_ids,
            tokens=list(message.prompt),
            prompt_len=prompt_len,
            positions=min(prompt_len + message.max_tokens, session_len) - 1,
            next_pick=0 if message.score_prompt else prompt_len - 1,
            views=message.views,
        )

    @property
    def decoding(self) -> bool:
        """Whether its next position reads the token that its last one yielded."""
        return self.planned == self.next_pick >= self.prompt_len

    @property
    def horizon(self) -> int:
        """How many positions the device has tokens for. The host may not have seen the last one yet."""
        return min(max(self.prompt_len, self.next_pick + 1), self.positions)

    def accept(self, stop: int, picks: tuple[Token, ...]) -> Output:
        """Report the picks before `stop`. All but the last score the prompt; the last may be the answer's."""
        cached = self.cached_tokens or 0
        for pick in picks:
            if pick.id < 0:
                error = NO_TOKEN_ERROR if pick.id == NO_TOKEN else NOT_FINITE_ERROR
                return Output(self.id, cached_tokens=cached, finish="error", error=error)
        finish: Finish | None = "length" if stop == self.positions else None
        if stop < self.prompt_len:
            return Output(self.id, (), picks, cached, finish)
        token = picks[-1].id
        self.tokens.append(token)
        return Output(self.id, picks[-1:], picks[:-1], cached, "stop" if token in self.stop_ids else finish)

    def verify(self, drafts: tuple[int, ...], picks: tuple[Token, ...]) -> int:
        """Take in the drafts that were also picked, up to the first that was not, and count them.

        Each pick was drawn as in any other step, and is kept only if all that it read was right. So drafts
        change how many tokens a step yields, and never which.
        """
        count = 0
        while count < len(drafts) and picks[count].id == drafts[count] and drafts[count] not in self.stop_ids:
            count += 1
        self.tokens += drafts[:count]
        self.planned += count
        self.next_pick += count
        self.drafter.observe(count)
        return count


@dataclass(frozen=True, slots=True)
class Admission:
    """What the device must put in a request's slot before its first span."""

    request: Request
    tokens: tuple[int, ...]
    pages: tuple[int, ...]  # hit in the prefix cache
    views: Sequence[View]  # those that end past these pages


@dataclass(slots=True)
class Step:
    """The work that is planned, and what is left of its budget."""

    tokens_left: int
    picks_left: int
    views_left: int  # that it may still encode
    admissions: list[Admission] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)  # one for each span
    drafted: bool = False  # if so, where the next step starts depends on this one's picks

    @property
    def has_room(self) -> bool:
        return bool(self.tokens_left and self.picks_left and self.views_left)
