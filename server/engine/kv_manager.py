"""Which pages each choice has, and which it can take from the prefix cache. The scheduler decides who runs.

Every model has the pool of pages.py. Beside it there may be a pool for sliding-window layers (windows.py), or
one of recurrent states' snapshots (snapshots.py). No model has both.
"""

from __future__ import annotations

from msgspec.structs import replace

from ...gpu.spans import PAGE_TOKENS, Limits, Span, pages_for
from .pages import PagePool
from .request import Choice
from .snapshots import SnapshotPool
from .windows import WindowPool


class KvManager:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.pool = PagePool(limits.pages)
        self.snapshots = SnapshotPool(limits) if limits.recurrent else None
        self._windows = WindowPool(limits) if limits.window else None
        self._size, self._prefix_cache = limits.pages, prefix_cache

    @property
    def usage(self) -> float:
        """Of the fuller pool."""
        return max(1 - self.pool.free / self._size, self._windows.usage if self._windows else 0.0)

    def prefix_hits(self, choice: Choice) -> list[int]:
        """The pages that it need not compute.

        Only whole pages are shared, so a choice writes only its own, and copy-on-write is never needed.
        """
        pages = self._cached_pages(choice)
        if other := self.snapshots or self._windows:
            del pages[other.hit_pages(choice.page_hashes(0, len(pages))) :]
        return pages

    def has_room(self, choice: Choice, hits: list[int], *, whole: bool = False) -> bool:
        """Whether there are pages for its prefill. With `whole`, for that as one span."""
        if self._windows and not self._windows.has_room(choice, len(hits), whole):
            return False
        return self.pool.free_after_acquiring(hits) >= pages_for(choice.prefill_stop) - len(hits)

    def admit(self, choice: Choice, hits: list[int], *, whole: bool) -> tuple[int, ...]:
        """Give it the pages that it `has_room` for. Returns those that it hits in the window pool."""
        # A whole prompt must be one span, and a preempted choice matches its own pages: neither branches.
        may_branch = self.snapshots and not whole and choice.cached_tokens is None
        matched = len(self._cached_pages(choice)) if may_branch or self._windows else 0
        self.pool.acquire(hits)
        choice.pages = [*hits, *self.pool.allocate(pages_for(choice.prefill_stop) - len(hits))]
        choice.num_computed, choice.num_to_recompute = len(hits) * PAGE_TOKENS, 0
        choice.num_mapped_pages = choice.num_cached_pages = len(hits)
        if self._prefix_cache and len(hits) < choice.prompt.shared_pages:
            choice.prompt.writer = choice
        if self.snapshots:
            self.snapshots.admit(choice, matched * PAGE_TOKENS)
        return self._windows.admit(choice, len(hits), matched) if self._windows else ()

    def reach(self, choice: Choice) -> int:
        """The position up to which it could have pages, with no preemption."""
        pages = len(choice.pages) + self.pool.free
        return (min(pages, self._windows.reach(choice)) if self._windows else pages) * PAGE_TOKENS

    def grow(self, choice: Choice, stop: int) -> None:
        """Allocate the pages that it lacks up to `stop`, which is within its reach."""
        choice.pages += self.pool.allocate(max(pages_for(stop) - len(choice.pages), 0))
        pages = self._windows.grow(choice, pages_for(stop)) if self._windows else len(choice.pages)
        choice.num_paged = pages * PAGE_TOKENS

    def map_pages(self, choice: Choice, span: Span) -> Span:
        """The span, with those of its pages that are not yet in the slot's page table on the device."""
        first = choice.num_mapped_pages - len(span.new_pages)
        choice.num_mapped_pages = last = max(choice.num_mapped_pages, pages_for(span.stop))
        windowed = self._windows.pages(choice, first, last) if self._windows else ()
        return replace(span, new_pages=tuple(choice.pages[first:last]), new_window_pages=windowed)

    def cache_full_pages(self, choice: Choice) -> None:
        """Put in the prefix cache each page that is written for good, once the host knows all its tokens."""
        first = choice.num_cached_pages
        full = min(choice.num_computed - choice.num_to_recompute, choice.length) // PAGE_TOKENS
        hashes = choice.page_hashes(first, full)
        for digest, page in zip(hashes, choice.pages[first:full], strict=True):
            self.pool.cache(digest, page)
        choice.num_cached_pages = full
        if self.snapshots:
            self.snapshots.refresh(choice)
        if self._windows:
            self._windows.slide(choice, first, hashes)

    def release(self, choice: Choice) -> None:
        """Free its pages. The full ones stay in the prefix cache until they are allocated again."""
        self.cache_full_pages(choice)
        self.pool.release(choice.pages)
        if self.snapshots:
            self.snapshots.release(choice)
        if self._windows:
            self._windows.release(choice)
        choice.pages = []
        if choice.prompt.writer is choice:
            choice.prompt.writer = None

    def evict(self, choice: Choice) -> None:
        """Take all that it read or wrote out of the prefix cache."""
        if self.snapshots:
            self.snapshots.evict(choice)
        self.pool.evict(hashes := [*choice.prompt.hashes, *choice.answer_hashes])
        if self._windows:
            self._windows.evict(hashes)

    def _cached_pages(self, choice: Choice) -> list[int]:
        """Its pages in the prefix cache. That holds no logits, so they end before the next sample."""
        if not self._prefix_cache:
            return []
        return self.pool.lookup(choice.page_hashes(0, min(choice.next_sample, choice.length) // PAGE_TOKENS))
