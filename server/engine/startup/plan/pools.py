"""The sizes of the two KV pools: that of the layers that keep every page, and that of the sliding windows.

Both follow from one count of pages, for which the planner searches. It is the first pool's, or if every layer
has a window, the second's.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from .....gpu.spans import PAGE_TOKENS, Limits, pages_for
from .....models.config import ModelConfig
from ...windows import chat_pages

MAX_PAGES = 1 << 18  # the host tracks each

Sizing = Callable[[int], Limits]  # from a count of pages. No pool shrinks as that grows.


def window_of(config: ModelConfig, context: int) -> int:
    """The window whose pages are kept: the widest. 0 if none would ever be freed."""
    window = max(block.window or 0 for block in config.attention_blocks)
    return window if window < context and not config.is_recurrent else 0


@dataclass(frozen=True)
class KvPools:
    sizes: Limits  # all but the pools and the session
    context: int  # the longest session that is wanted
    window: int  # see `window_of`
    page_bytes: Sequence[tuple[int, int]]  # on each rank: over all the layers, and over the windowed ones

    @property
    def all_windowed(self) -> bool:
        return bool(self.window) and all(whole == windowed for whole, windowed in self.page_bytes)

    @property
    def session_pages(self) -> int:
        """The count that one whole session needs."""
        return self._least_window_pages if self.all_windowed else pages_for(self.context)

    @property
    def useful_pages(self) -> int:
        """The count that a full batch can use."""
        most = min(self.sizes.slots * pages_for(self.context), MAX_PAGES)
        return min(self._useful_window_pages(self.sizes.slots), most) if self.all_windowed else most

    def lean(self, pages: int) -> Limits:
        """With a window pool for one request."""
        limits = replace(self.sizes, pages=pages, session_len=min(self.context, pages * PAGE_TOKENS))
        if not self.window or pages < self._least_window_pages:
            return replace(limits, window=0, window_pages=0, all_windowed=False)
        if not self.all_windowed:
            return replace(limits, window=self.window, window_pages=self._least_window_pages)
        # The other pool is only counted, so it has enough that the window pool runs out first.
        session = pages_for(self.context)
        counted = max(min(pages * math.ceil(session / pages_for(self.window)), MAX_PAGES), session, pages)
        sizes = replace(self.sizes, pages=counted, session_len=self.context)
        return replace(sizes, window=self.window, window_pages=pages, all_windowed=True)

    def balanced(self, pages: int) -> Limits:
        """Short requests use as many pages of one pool as of the other, and whole sessions far fewer windows.

        No fixed ratio suits both. With this one, both kinds of traffic can use the same share of the memory,
        which is at least half. It is also what a whole session takes, of what it would with no pages freed.
        """
        limits = self.lean(pages)
        if not limits.window or self.all_windowed:
            return limits
        whole, windowed = map(sum, zip(*self.page_bytes, strict=True))
        session = pages_for(limits.session_len)
        taken = windowed * min(chat_pages(self.window), session) + (whole - windowed) * session
        useful = self._useful_window_pages(max(limits.slots, pages // session))
        wanted = min(-(-pages * taken // (whole * session)), useful)
        return replace(limits, window_pages=max(wanted, limits.window_pages))

    def most_pages(self, sizing: Sizing, most: int, room: Sequence[int]) -> int:
        """The largest count up to `most` whose pools take no more than each rank's `room`, in bytes."""

        def overflows(pages: int) -> bool:
            limits = sizing(pages)
            ranks = zip(self.page_bytes, room, strict=True)
            return any(limits.kv_bytes(*page_bytes) > nbytes for page_bytes, nbytes in ranks)

        return bisect_left(range(1, most + 1), True, key=overflows)

    @property
    def _least_window_pages(self) -> int:
        """A window, and a span that starts in the middle of a page."""
        span = pages_for(self.sizes.step_tokens) + 1
        return min(pages_for(self.window - 1) + span, pages_for(self.context))

    def _useful_window_pages(self, requests: int) -> int:
        return requests * chat_pages(self.window) + pages_for(self.sizes.step_tokens)
