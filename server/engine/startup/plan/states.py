"""Divides a recurrent model's memory between the slots' states, snapshots of them, and the KV pool."""

from __future__ import annotations

from dataclasses import dataclass

from ...ipc.messages import EngineOptions

CHAT_SNAPSHOTS = 2  # the least for one chat: a turn starts from one, and takes another
SNAPSHOTS_PER_SLOT, USUAL_SNAPSHOTS = 4, 16  # a chat also keeps them between its turns, when it has no slot


@dataclass(frozen=True, slots=True)
class PoolRoom:
    """What the weights and the workspace leave on one rank, and what wants it. All are counted in states."""

    total: float
    least_kv: float  # the KV pool that was asked for, or the least that is worth serving
    session_kv: float  # of one whole session
    usual: float  # the most that states should take unless they are asked for

    def divide(self, most_slots: int, options: EngineOptions) -> tuple[int, int]:
        """The slots and the snapshots. They get a quarter each, or more if sessions are too short for KV to
        use its half. If one was asked for, the other still gets a quarter of what that leaves.
        """
        spare = self.total - self.least_kv
        share = max(1 / 2, 2 / (2 + self.session_kv))
        budget = min(share * self.total, spare, self.usual)

        def beside(taken: int) -> int:
            return int(max(budget - taken, min((spare - taken) / 4, self.usual / 2), 0))

        snapshots = options.snapshots if options.prefix_cache else 0
        fitting = int(budget / 2) if snapshots is None else beside(snapshots)
        slots = options.max_batch_size or max(min(most_slots, fitting), 1)
        if snapshots is None:
            snapshots = min(beside(slots), max(SNAPSHOTS_PER_SLOT * slots, USUAL_SNAPSHOTS))
        return slots, snapshots
