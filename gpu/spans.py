"""The unit of work in a step, and the limits that a step keeps to. Integers only."""

from __future__ import annotations

from dataclasses import dataclass

PAGE_TOKENS = 64
MAX_GRAPH_ROWS = 512


@dataclass(frozen=True, slots=True)
class Span:
    """Positions [start, stop) of the request in one slot. A decode is a span of length one.

    The last `picks` positions each yield the token that follows them, with its log-probability. Inside the
    prompt that is the prompt's own next token. Past it the token is sampled, and stored in the slot for
    the next step to read.
    """

    slot: int
    start: int
    stop: int
    picks: int
    new_pages: tuple[int, ...] = ()  # the slot's last pages, which make it ceil(stop / PAGE_TOKENS) long


@dataclass(frozen=True, slots=True)
class Limits:
    """What the buffers were sized for."""

    slots: int  # requests running at once
    session_len: int  # prompt and answer of one request; the pool always holds one such request
    pages: int  # in the KV pool
    step_tokens: int  # positions in one step, at least `slots`
    step_picks: int  # picks in one step, at least `slots`
    # A larger step keeps a GPU busy for longer than Python takes to launch it, and padding would cost more.
    graph_rows: int = MAX_GRAPH_ROWS

    @property
    def pool_tokens(self) -> int:
        return self.pages * PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
