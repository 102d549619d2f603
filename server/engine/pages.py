"""Who holds each page of the KV pool, and which pages hold a prefix that can be used again."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256

from ...gpu.spans import PAGE_TOKENS
from .ipc.messages import ImageTile, tiles_in


def page_key(before: bytes, tokens: array[int], start: int, tiles: Sequence[ImageTile]) -> bytes:
    """Names the full page that holds `tokens` from position `start`.

    A page's contents depend on every token before it, so each key takes in the one `before`, and the first
    takes in the request's scope. All images have the same placeholder tokens, so it takes in their pixels
    too. The hash is cryptographic, because a collision would answer one user from another's prompt.
    """
    key = sha256(before + tokens.tobytes())
    for tile in tiles_in(tiles, start, start + PAGE_TOKENS):
        key.update(array("i", [tile.start, tile.stop]).tobytes() + tile.digest)
    return key.digest()


class PagePool:
    """Pages with reference counts.

    A page that nobody holds is free, yet it stays in the prefix cache until it is handed out again. So the
    cache takes no room from requests, and the order of the free list is the order of eviction.
    """

    def __init__(self, pages: int) -> None:
        self._holders = [0] * pages
        self._free = OrderedDict.fromkeys(range(pages))  # the first is the next to go
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> tuple[int, ...]:
        """Hand out free pages, to be written by their one holder."""
        pages = tuple(self._free.popitem(last=False)[0] for _ in range(count))
        for page in pages:
            self._holders[page] = 1
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        return pages

    def release(self, pages: Sequence[int]) -> None:
        """Let go of a request's pages. Its last go first, as they are of no use without those before."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._key_of:  # nothing is lost by reusing it
                    self._free.move_to_end(page, last=False)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of `keys` from the first."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def free_besides(self, pages: Iterable[int]) -> int:
        """How many pages would be free after sharing these."""
        return self.free - sum(page in self._free for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        """Hold cached pages, to be read only."""
        for page in pages:
            self._free.pop(page, None)
            self._holders[page] += 1

    def publish(self, key: bytes, page: int) -> None:
        """Put a full page in the cache, unless another request got there first with the same prefix."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def withdraw(self, keys: Iterable[bytes]) -> None:
        """Take pages out of the cache. Their holders keep them."""
        for key in keys:
            if key in self._page_of:
                del self._key_of[self._page_of.pop(key)]
