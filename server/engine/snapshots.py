"""The prefix cache's snapshots of recurrent states: where they are taken, and which are evicted.

A state sums up every token before it and cannot be rewound, so a hit must end where a state was kept. One is
as large as thousands of tokens of KV, so few are kept (see Marconi: Pan et al., 2024, arXiv:2411.19379):

- At a choice's *anchor*, shortly before its prompt's end. Its other choices resume there, and so does a
  chat's next turn if the template rewrites the answer.
- At a *branch point*, where a prompt's cached pages end far past their last snapshot. Two requests have then
  shared that prefix, which may be a system prompt.
- A *rolling* one follows an answer or a long prefill, for a next turn that holds the answer, and for
  preemption. These replace each other, so that answers cannot evict all the prompts' snapshots.

A snapshot has the hash of the page that it follows, and so that page's cache scope. Eviction is LRU, but one
that a later snapshot of its sequence has *superseded* goes early, or a busy chat would evict a quiet one's.
Like the scheduler, this has no device, clock or I/O.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile

from msgspec.structs import replace

from ...gpu.spans import PAGE_TOKENS, Limits, Span
from .request import REWRITTEN_TOKENS, Choice

ROLLING_TOKENS = 128  # between rolling snapshots. Each costs one more write of the state.
BRANCH_TOKENS = 256  # the least that a snapshot at a branch point must save
IDLE_PROMPTS = 4  # for each entry. A snapshot that is unused for so many goes before the superseded ones.


@dataclass(slots=True)
class _Progress:
    """Of one running choice. All but `restore` are positions, and 0 is none."""

    restore: int  # the entry for its first span to start from
    latest: int  # of its snapshots, the one that it hit included
    anchor: int
    branch: int
    rolling: list[int] = field(default_factory=list)


class SnapshotPool:
    """A snapshot is an entry in the pool of states, after those of the slots."""

    def __init__(self, limits: Limits) -> None:
        self._unused = list(range(limits.slots, limits.slots + limits.snapshots))
        self._hash_of = OrderedDict[int, bytes]()  # by entry, in LRU order
        self._entry_of: dict[bytes, int] = {}
        self._prompts = 0  # admitted so far
        self._idle_at: dict[int, int] = {}  # by entry: the count of prompts at which it becomes idle
        self._idle_prompts = IDLE_PROMPTS * limits.snapshots
        self._superseded = OrderedDict[int, None]()  # the first is evicted next
        self._rolling: set[int] = set()
        self._max_rolling = limits.snapshots // 2  # once none is unused
        self._shared: set[int] = set()  # entries whose prefix a second request has had
        self._running: dict[Choice, _Progress] = {}
        # By the step last planned. It may not hit what it writes, or write what it reads.
        self._written: list[tuple[int, Choice, int]] = []  # an entry, whose state it gets, and where
        self._read: set[int] = set()

    def begin_step(self) -> None:
        """Put the last step's snapshots in the cache. The host now knows their tokens, unless one failed."""
        for entry, choice, position in self._written:
            digest = _hash_at(choice, position)
            if digest is None or digest in self._entry_of:
                self._free(entry)
            else:
                self._hash_of[entry], self._entry_of[digest] = digest, entry
                self._touch(entry)
        self._written.clear()
        self._read.clear()

    def hit_pages(self, hashes: Sequence[bytes]) -> int:
        """How many of these cached pages a choice can skip: those up to the last that has a snapshot."""
        counts = range(len(hashes), 0, -1)
        return next((count for count in counts if hashes[count - 1] in self._entry_of), 0)

    def admit(self, choice: Choice, matched: int) -> None:
        """It starts at its hit. Its cached pages end at `matched`, which may be a branch point."""
        start, anchor = choice.num_computed, choice.prompt.shared_pages * PAGE_TOKENS
        anchor = start if anchor < start < choice.prompt_len else anchor
        branch = matched if start + BRANCH_TOKENS <= matched <= anchor else 0
        hashes = choice.page_hashes(0, start // PAGE_TOKENS)
        *passed, hit = [self._entry_of[digest] for digest in hashes if digest in self._entry_of] or [-1]
        self._running[choice] = _Progress(hit, start, anchor, branch)
        self._prompts += choice.index == 0
        if hit < 0:
            return
        self._read.add(hit)
        self._keep(hit)
        # A first hit is usually a chat's next turn, which moves on and takes a snapshot of its own.
        for entry in (*passed, hit) if start < anchor else passed:
            if entry not in self._shared:
                self._supersede(entry)
        self._shared.add(hit)

    def chunk_stop(self, choice: Choice, stop: int) -> int:
        """A span takes one snapshot, so one that would reach the anchor ends at a branch point before it."""
        own = self._running[choice]
        return own.branch if choice.num_computed < own.branch < own.anchor <= stop else stop

    def complete(self, choice: Choice, span: Span) -> Span:
        """Its next span, with the snapshots that this starts from and takes."""
        own = self._running[choice]
        if own.restore >= 0:
            span, own.restore = replace(span, restore=own.restore), -1
        position = span.stop - span.stop % PAGE_TOKENS
        if position <= span.start:
            return span
        wanted = next((each for each in (own.branch, own.anchor) if span.start < each <= span.stop), 0)
        if wanted and (entry := self._entry_at(choice, wanted)) is not None:
            self._keep(entry)
            own.latest = wanted
            return span
        due = wanted or position >= own.latest + ROLLING_TOKENS
        entry = self._take(choice, wanted or position, rolling=not wanted) if due else None
        return span if entry is None else replace(span, snapshot=entry, snapshot_at=own.latest)

    def rewind(self, choice: Choice) -> None:
        """Once its drafts are verified: give up a snapshot that its next span now ends before."""
        for written in [each for each in self._written if each[1] is choice and each[2] > choice.length]:
            self._written.remove(written)
            self._free(written[0])
            if own := self._running.get(choice):
                own.latest -= ROLLING_TOKENS  # so it is due again

    def refresh(self, choice: Choice) -> None:
        """As it fills a page, and as it ends: its snapshots are in use, but for those that it has outrun."""
        own = self._running[choice]
        outrun = own.latest if choice.num_computed >= own.latest + REWRITTEN_TOKENS else 0
        for position in own.rolling:
            if (entry := self._entry_at(choice, position)) in self._rolling:
                if position >= outrun:
                    self._touch(entry)
                else:
                    self._supersede(entry)
                    self._superseded.move_to_end(entry, last=False)
        own.rolling = [position for position in own.rolling if position >= outrun]
        if own.anchor <= choice.num_computed and (entry := self._entry_at(choice, own.anchor)) is not None:
            self._keep(entry)

    def release(self, choice: Choice) -> None:
        del self._running[choice]

    def evict(self, choice: Choice) -> None:
        """Between steps: every snapshot of its tokens, with any that the step in flight writes."""
        self.begin_step()
        for digest in (*choice.prompt.hashes, *choice.answer_hashes):
            if digest in self._entry_of:
                self._free(self._entry_of[digest])

    def _take(self, choice: Choice, position: int, rolling: bool) -> int | None:
        """An entry for a new snapshot, if one can be had."""
        own = self._running[choice]
        if not self._unused:
            if (victim := next((e for e in self._victims(rolling) if e not in self._read), None)) is None:
                return None
            self._free(victim)
        entry, own.latest = self._unused.pop(), position
        self._written.append((entry, choice, position))
        if rolling:
            self._rolling.add(entry)
            own.rolling.append(position)
        elif position == own.branch:
            self._shared.add(entry)
        return entry

    def _victims(self, rolling: bool) -> Iterable[int]:
        """The entries that a new snapshot may take, in order."""
        idle = takewhile(lambda entry: self._idle_at[entry] <= self._prompts, self._hash_of)
        if len(self._rolling) < self._max_rolling:
            return chain(idle, self._superseded, self._hash_of)
        others = filter(self._rolling.__contains__, self._hash_of)
        return chain(idle, self._superseded, others, () if rolling else self._hash_of)

    def _touch(self, entry: int) -> None:
        self._hash_of.move_to_end(entry)
        self._idle_at[entry] = self._prompts + self._idle_prompts

    def _keep(self, entry: int) -> None:
        """It serves a prompt."""
        self._touch(entry)
        self._rolling.discard(entry)
        self._superseded.pop(entry, None)

    def _supersede(self, entry: int) -> None:
        self._rolling.discard(entry)
        self._superseded[entry] = None

    def _free(self, entry: int) -> None:
        if entry in self._hash_of:
            del self._entry_of[self._hash_of.pop(entry)]
        self._rolling.discard(entry)
        self._shared.discard(entry)
        self._superseded.pop(entry, None)
        self._unused.append(entry)

    def _entry_at(self, choice: Choice, position: int) -> int | None:
        digest = _hash_at(choice, position)
        return self._entry_of.get(digest) if digest else None


def _hash_at(choice: Choice, position: int) -> bytes | None:
    """Of the page that ends there, if the host knows its tokens."""
    pages = position // PAGE_TOKENS
    return choice.page_hashes(pages - 1, pages)[0] if 0 < position <= choice.length else None
