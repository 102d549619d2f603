"""The pages of sliding-window layers, which a choice gives up as its window passes them.

These layers have a pool of their own. A hit in the prefix cache needs the other layers' pages of the whole
prefix, and these layers' pages of its last window, as in vLLM's hybrid KV cache manager.

In plain LRU order, one long prompt would evict every other request's window. So the pages that a choice
passes are evicted first, but for the windows at which a later request is likely to resume:

- Near its prompt's end: for its other choices, another question on the same text, and a chat's next turn if
  the template rewrites the answer.
- Where it ends or is preempted: for a next turn that holds the answer, and for itself.
- At its own hit, and at the end of the prefix that the other layers had cached. Two requests have then shared
  that prefix, which may be a system prompt.

Like the scheduler, this has no device, clock or I/O. All that is counted here is counted in pages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...gpu.spans import PAGE_TOKENS, Limits, pages_for
from .pages import PagePool
from .request import Choice

REWOUND_PAGES = 4  # a hit may end so many before the last full page of an earlier prompt
CHUNK_PAGES = 8  # a long prompt waits for so many beside its window, or its chunks would be too short


def chat_pages(window: int) -> int:
    """What serves one conversation: the windows at the end of its prompt and at the end of its answer."""
    return 2 * (pages_for(window - 1) + 1) + REWOUND_PAGES


@dataclass(slots=True)
class _Window:
    """Of one running choice."""

    first: int  # the place of `pages[0]` in its page table
    pages: list[int]
    kept: tuple[range, ...]  # the places whose pages are not evicted first

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)


class WindowPool:
    def __init__(self, limits: Limits) -> None:
        self._pool, self._size = PagePool(limits.window_pages), limits.window_pages
        self._behind = limits.pages_behind
        self._running: dict[Choice, _Window] = {}

    @property
    def usage(self) -> float:
        return 1 - self._pool.free / self._size

    def hit_pages(self, hashes: Sequence[bytes]) -> int:
        """How many of these cached pages a choice can skip: up to the last whose window is cached."""
        hit = len(hashes)
        for place in reversed(range(hit)):
            if place < hit - self._behind:
                break
            if hashes[place] not in self._pool:
                hit = place
        return hit

    def has_room(self, choice: Choice, hit: int, whole: bool) -> bool:
        """Whether it can start after its hit. With `whole`, its prefill must be one span."""
        needed = (pages_for(choice.prefill_stop) if whole else self._first_stop(choice, hit)) - hit
        return self._pool.free_after_acquiring(self._cached_window(choice, hit)) >= needed

    def admit(self, choice: Choice, hit: int, matched: int) -> tuple[int, ...]:
        """Returns the pages that it hits. The other layers' cached pages end at `matched`."""
        pages, prompt = self._cached_window(choice, hit), choice.prompt_len // PAGE_TOKENS
        self._pool.acquire(pages)
        ends = ((hit, hit), (matched, matched), (prompt - REWOUND_PAGES, prompt))
        kept = tuple(range(earliest - self._behind, latest) for earliest, latest in ends)
        self._running[choice] = _Window(hit - len(pages), [*pages], kept)
        self.grow(choice, self._first_stop(choice, hit))
        return tuple(pages)

    def reach(self, choice: Choice) -> int:
        """Where its pages would end if it took every free one."""
        return self._running[choice].stop + self._pool.free

    def grow(self, choice: Choice, stop: int) -> int:
        """Allocate what it lacks up to `stop`, and return where its pages end."""
        own = self._running[choice]
        own.pages += self._pool.allocate(max(stop - own.stop, 0))
        return own.stop

    def pages(self, choice: Choice, first: int, stop: int) -> tuple[int, ...]:
        own = self._running[choice]
        return tuple(own.pages[first - own.first : stop - own.first])

    def slide(self, choice: Choice, first: int, hashes: Sequence[bytes]) -> None:
        """Cache its pages from `first` on, which are now full, and free those that no later token reads.

        A window slides by whole pages, so a decode frees one just as it needs one.
        """
        own, full = self._running[choice], first + len(hashes)
        for digest, page in zip(hashes, self.pages(choice, first, full), strict=True):
            self._pool.cache(digest, page)
        passed = own.pages[: max(full - self._behind - own.first, 0)]
        for place, page in enumerate(passed, own.first):
            self._pool.release([page], early=not any(place in each for each in own.kept))
        own.first += len(passed)
        del own.pages[: len(passed)]

    def release(self, choice: Choice) -> None:
        self._pool.release(self._running.pop(choice).pages)

    def evict(self, hashes: Sequence[bytes]) -> None:
        self._pool.evict(hashes)

    def _cached_window(self, choice: Choice, hit: int) -> list[int]:
        return self._pool.lookup(choice.page_hashes(max(hit - self._behind, 0), hit))

    def _first_stop(self, choice: Choice, hit: int) -> int:
        """Where the pages end that it gets at admission: enough for a window and a chunk."""
        most = min(self._behind + CHUNK_PAGES, self._size)
        return min(pages_for(choice.prefill_stop), max(hit - self._behind, 0) + most)
