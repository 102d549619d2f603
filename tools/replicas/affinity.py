"""Prefix-aware routing: which replica a request should go to. It is pure: no Ray, clock or I/O.

A request goes to the replica that has seen its longest prefix, unless that would unbalance the load. A later
turn of a conversation is allowed a large imbalance. A new conversation is allowed only a small one, so a
system prompt that all of them share soon reaches every replica, and then no longer matters.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from .prefix_hashes import Prefixes

Replica = TypeVar("Replica", bound=Hashable)

MAX_STORED_HASHES = 1 << 16  # for each replica: up to 16 MB of text, which is more than a KV pool holds
TURN_SLACK = 8  # a conversation moves if its replica has this many more than twice the least busy's requests
NEW_SLACK = 2  # how far a replica may lead, in open requests or in recent new conversations, and get another
RECENT = 128  # new conversations


class Affinity(Generic[Replica]):
    def __init__(self) -> None:
        # Least recently used first. True for a hash at which some request has ended.
        self._seen: dict[Replica, OrderedDict[bytes, bool]] = {}
        self._new_conversations: deque[Replica] = deque(maxlen=RECENT)

    def rank(self, request: Prefixes, loads: Mapping[Replica, int]) -> list[Replica]:
        """Best first. `loads` has the open requests of every current replica."""
        for gone in self._seen.keys() - loads.keys():
            del self._seen[gone]
        started = Counter(self._new_conversations)
        least, fewest = min(loads.values()), min(started[replica] for replica in loads)

        def cost(replica: Replica) -> tuple[bool, int, int, int]:
            depth, continues = self._match(request, replica)
            if continues:
                balanced = loads[replica] < 2 * least + TURN_SLACK
            else:
                balanced = loads[replica] < least + NEW_SLACK and started[replica] < fewest + NEW_SLACK
            return not balanced, -depth if balanced else 0, loads[replica], started[replica]

        return sorted(loads, key=cost)

    def record(self, request: Prefixes, replica: Replica) -> None:
        if request.hashes and not self._match(request, replica)[1]:
            self._new_conversations.append(replica)
        seen = self._seen.setdefault(replica, OrderedDict())
        for digest in reversed(request.hashes):  # so that a prefix is evicted from its end
            seen[digest] = seen.pop(digest, False) or digest == request.last_stable
        while len(seen) > MAX_STORED_HASHES:
            seen.popitem(last=False)

    def _match(self, request: Prefixes, replica: Replica) -> tuple[int, bool]:
        """How many of its hashes the replica has seen, and whether it continues an earlier one there."""
        seen, depth, continues = self._seen.get(replica, OrderedDict()), 0, False
        for digest in request.hashes:
            if digest not in seen:
                break
            depth += 1
            continues |= seen[digest] and digest != request.last_stable
        return depth, continues
