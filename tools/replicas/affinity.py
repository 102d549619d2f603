"""Which replica a request should go to. It is pure: no Ray, clock or I/O.

A request goes where the longest prefix of it has been, so long as that is fair. For a later turn of a
conversation, nearly anything is fair. A new conversation may tip the balance only a little, so a system
prompt that all of them share soon reaches every replica, and then counts for nothing.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from .prefix_hashes import Prefixes

Replica = TypeVar("Replica", bound=Hashable)

REMEMBERED_MARKS = 1 << 16  # for each replica: up to 16 MB of text, which is more than a KV pool holds
TURN_SLACK = 8  # a conversation moves if its replica has this many more than twice the least busy's requests
NEW_SLACK = 2  # how far a replica may lead, in open requests or in recent new conversations, and get another
RECENT = 128  # new conversations


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        # Least recently used first. True for a tip: a mark at which some request has ended.
        self._seen: dict[Replica, OrderedDict[bytes, bool]] = {}
        self._newcomers: deque[Replica] = deque(maxlen=RECENT)

    def rank(self, request: Prefixes, loads: Mapping[Replica, int]) -> list[Replica]:
        """Best first. `loads` has the open requests of every replica that there now is."""
        for gone in self._seen.keys() - loads.keys():
            del self._seen[gone]
        started = Counter(self._newcomers)
        least, fewest = min(loads.values()), min(started[replica] for replica in loads)

        def merit(replica: Replica) -> tuple[bool, int, int, int]:
            depth, continues = self._match(request, replica)
            if continues:
                fair = loads[replica] < 2 * least + TURN_SLACK
            else:
                fair = loads[replica] < least + NEW_SLACK and started[replica] < fewest + NEW_SLACK
            return not fair, -depth if fair else 0, loads[replica], started[replica]

        return sorted(loads, key=merit)

    def record(self, request: Prefixes, replica: Replica) -> None:
        if request.marks and not self._match(request, replica)[1]:
            self._newcomers.append(replica)
        seen = self._seen.setdefault(replica, OrderedDict())
        for mark in reversed(request.marks):  # so that a prefix is forgotten from its end
            seen[mark] = seen.pop(mark, False) or mark == request.tip
        while len(seen) > REMEMBERED_MARKS:
            seen.popitem(last=False)

    def _match(self, request: Prefixes, replica: Replica) -> tuple[int, bool]:
        """How many marks the replica has seen, and whether the request adds to an earlier one there."""
        seen, depth, continues = self._seen.get(replica, OrderedDict()), 0, False
        for mark in request.marks:
            if mark not in seen:
                break
            depth += 1
            continues |= seen[mark] and mark != request.tip
        return depth, continues
