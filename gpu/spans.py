"""The unit of work in a step, and the limits that a step keeps to. Integers only."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

PAGE_TOKENS = 64
MAX_GRAPH_ROWS = 512
MAX_DRAFTS = 7  # with the token before them, they fill the GEMV's tile, and cost what one token does
VERIFY_ROWS = 48  # the most in a step that has drafts: up to here, a GPU's time goes on reading the weights
IN_SLOT = -1  # in place of a draft that a pass on the device has stored in the slot


class Span(msgspec.Struct, frozen=True, gc=False):
    """Positions [start, stop) of the request in one slot. A decode is a span of length one.

    The last `samples` positions each yield the token that follows them, with its log-probability. Inside the
    prompt that is the prompt's own next token. Past it the token is sampled, and stored in the slot for
    the next step to read.

    The last positions may read `drafts` (speculative decoding) in place of the slot's tokens. Then every
    position is sampled, and the slot's next span starts after the last one whose draft was accepted.
    If that span is planned before this is known, it has `slack`: it assumes that so many drafts are accepted,
    and the device takes back those that were not (`Device.rewind`).

    A recurrent state cannot be rewound, so drafts never reach it: the slot's entry in the pool of states is
    written as of `stop - len(drafts)`. There the next span starts, and recomputes the accepted tokens.
    A span at position 0 starts from zeros. No span reads an entry that another in its step writes.

    Sliding-window layers may have a pool of their own, whose pages are reused once they are behind the
    window. Work outside the scheduler can leave `new_window_pages` out, and gets those of `Limits.ring`.
    """

    slot: int
    start: int
    stop: int
    samples: int
    new_pages: tuple[int, ...] = ()  # the slot's last pages, which make it ceil(stop / PAGE_TOKENS) long
    drafts: tuple[int, ...] = ()
    restore: int = -1  # the entry whose state it starts from, in place of the slot's
    snapshot: int = -1  # an entry that also gets the state, as of `snapshot_at`
    snapshot_at: int = 0  # a multiple of PAGE_TOKENS in (start, stop - len(drafts)]
    new_window_pages: tuple[int, ...] = ()  # in the window pool, for the same positions as `new_pages`
    slack: int = 0


class DrafterCosts(NamedTuple):
    """Of a draft model or layer, on this device. The tables are by rows, up to VERIFY_ROWS."""

    is_layer: bool
    # Until they are measured, they are those of a small drafter beside a model that is bound by its weights.
    step_micros: tuple[int, ...] = (1000,) * (VERIFY_ROWS + 1)
    pass_micros: tuple[int, ...] = (50,) * (VERIFY_ROWS + 1)
    row_micros: int = 1  # in a pass that catches up


@dataclass(frozen=True, slots=True)
class Limits:
    """What the buffers were sized for."""

    slots: int  # requests running at once
    session_len: int  # prompt and answer of one request; the pool always holds one such request
    pages: int  # in the KV pool
    step_tokens: int  # positions in one step, at least `slots`
    step_samples: int  # samples in one step, at least `slots`
    # A larger step keeps a GPU busy for longer than Python takes to launch it, and padding would cost more.
    graph_rows: int = MAX_GRAPH_ROWS
    drafts: int = 0  # the most in a span; 0 is no speculation
    mixed_tokens: int = (
        0  # if not 0, the lower budget of a step that has decodes, which keeps streams flowing
    )
    short_prompt: int = 0  # a longer one takes RoPE's second table; 0 if there is only one
    longrope: bool = False  # whether a sequence whose answer outgrows that is recomputed with the second too
    recurrent: bool = False  # whether each slot also has a recurrent state
    snapshots: int = 0  # recurrent states for the prefix cache. In a pool they follow the slots' own.
    window: int = 0  # the widest of the layers that use the window pool; 0 if there is no such pool
    window_pages: int = 0  # in that pool
    all_windowed: bool = False  # then `pages` take no memory, and are only counted
    adapters: int = 0  # LoRA adapters that requests may use
    adapter_slots: int = 0  # how many of them the device holds at once
    drafter: DrafterCosts | None = None  # with none, drafts come from the host
    recurrent_drafter: bool = False  # whether that has a recurrent state for each slot

    @property
    def pool_tokens(self) -> int:
        return (self.window_pages if self.all_windowed else self.pages) * PAGE_TOKENS

    @property
    def pages_behind(self) -> int:
        """How many pages before a token's own its window may reach into."""
        return pages_for(self.window - 1)

    def kv_bytes(self, page_bytes: int, window_page_bytes: int) -> int:
        """Of both pools, given a page's bytes over all the layers, and over those with a window."""
        saved = window_page_bytes * (self.pages - self.window_pages) if self.window else 0
        return self.pages * page_bytes - saved

    def ring(self, pages: Iterable[int]) -> list[int]:
        """Pages of the window pool for a request that runs alone, with its `pages` in order."""
        return [page % self.window_pages for page in pages]

    @property
    def tokens_beside_decodes(self) -> int:
        return min(self.mixed_tokens or self.step_tokens, self.step_tokens)

    def rope_table_for(self, prompt_len: int, length: int = 0) -> int:
        """`length` counts the answer so far too."""
        return int(0 < self.short_prompt < max(prompt_len, length * self.longrope))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
