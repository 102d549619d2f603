"""Allocates the pages of the KV cache, and keeps the prefix cache.

The KV cache is paged as in PagedAttention (Kwon et al., 2023, arXiv:2309.06180), where a page is called a
block. Automatic prefix caching works as in vLLM: a full page is found by a hash of all the tokens up to its
end, is shared by reference counting, and is evicted in LRU order.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import takewhile

from ...gpu.spans import PAGE_TOKENS
from .ipc.messages import ImageTile, tiles_in


def hash_page(parent: bytes, tokens: array[int], start: int, tiles: Sequence[ImageTile]) -> bytes:
    """The hash of the full page that holds `tokens` from position `start`.

    A page's contents depend on every token before it, so each hash covers its `parent`, and the first covers
    the request's cache scope. All images have the same placeholder tokens, so it covers their pixels too.
    The hash is cryptographic, because a collision would answer one user from another's prompt.
    """
    digest = sha256(parent + tokens.tobytes())
    for tile in tiles_in(tiles, start, start + PAGE_TOKENS):
        digest.update(array("i", [tile.start, tile.stop]).tobytes() + tile.digest)
    return digest.digest()


class PagePool:
    """Pages with reference counts.

    A page with no references is free, yet it stays in the prefix cache until it is allocated again. So the
    cache takes no memory from requests, and the order of the free list is the order of eviction, but
    that pages which were released `early` go before the other cached ones.
    """

    def __init__(self, pages: int) -> None:
        self._ref_counts = [0] * pages
        self._free = OrderedDict.fromkeys(range(pages))  # the first is allocated next
        self._early = OrderedDict[int, None]()  # some of those
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> tuple[int, ...]:
        """Take free pages for one choice to write, and evict them from the prefix cache."""
        pages = tuple(self._take_free() for _ in range(count))
        for page in pages:
            self._ref_counts[page] = 1
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
        return pages

    def release(self, pages: Sequence[int], *, early: bool = False) -> None:
        """Drop a choice's references. Its last pages are evicted first: they are useless without the rest."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                if page not in self._hash_of:  # nothing is lost by reusing it
                    self._free.move_to_end(page, last=False)
                elif early:
                    self._early[page] = None

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest prefix of `hashes`."""
        return [self._page_of[digest] for digest in takewhile(self._page_of.__contains__, hashes)]

    def free_after_acquiring(self, pages: Iterable[int]) -> int:
        """How many pages would be free after `acquire(pages)`."""
        return self.free - sum(page in self._free for page in pages)

    def acquire(self, pages: Iterable[int]) -> None:
        """Add a reference to cached pages, which are read-only."""
        for page in pages:
            self._free.pop(page, None)
            self._early.pop(page, None)
            self._ref_counts[page] += 1

    def cache(self, digest: bytes, page: int) -> None:
        """Put a full page in the cache, unless another with the same hash is in use.

        A free one is replaced, or it would be evicted before the pages that now follow it.
        """
        if (twin := self._page_of.get(digest)) is not None and twin in self._free:
            self.evict([digest])
            self._free.move_to_end(twin, last=False)
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def evict(self, hashes: Iterable[bytes]) -> None:
        """Take pages out of the cache. Choices that refer to them keep them."""
        for digest in hashes:
            if digest in self._page_of:
                del self._hash_of[self._page_of.pop(digest)]

    def _take_free(self) -> int:
        page: int = next(iter(self._free))
        if self._early and page in self._hash_of:
            page = next(iter(self._early))
        del self._free[page]
        self._early.pop(page, None)
        return page
