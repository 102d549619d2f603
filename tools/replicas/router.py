"""The Ray Serve request router that applies affinity.py. Serve tracks the replicas, and does the sending."""

from __future__ import annotations

import random
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from .affinity import Affinity
from .proxied_request import ProxiedRequest


class ReplicaRouter(RequestRouter):  # type: ignore[misc]
    # Serve skips a replica that takes this long to answer. Its own 0.1 s would move conversations.
    queue_len_response_deadline_s = max_queue_len_response_deadline_s = 2.0

    def initialize_state(self, routing: str = "prefix", **unused: Any) -> None:
        self._affinity: Affinity[str] | None = Affinity() if routing == "prefix" else None
        self._random = random.Random(0)
        self._open_requests: dict[int, ProxiedRequest] = {}  # by identity

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Serve takes the first that answers."""
        if pending_request is None or not candidate_replicas:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve spins while none answers
        proxied: ProxiedRequest = pending_request.args[0]
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        proxied.replica = None
        if self._affinity:
            names = self._affinity.rank(proxied.prefixes, self._loads(list(replicas)))
        else:
            names = self._random.sample(list(replicas), len(replicas))
        names = proxied.candidates(names)
        names.sort(key=proxied.refused_by.__contains__)
        self._assign(proxied, names[0])  # at once, since a whole burst is routed before any of it is sent
        return [[replicas[name]] for name in names]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if (proxied := pending_request.args[0]).replica != replica_id.unique_id:
            self._assign(proxied, replica_id.unique_id)

    def _assign(self, proxied: ProxiedRequest, name: str) -> None:
        proxied.replica = name
        if self._affinity:
            self._open_requests[id(proxied)] = proxied
            self._affinity.record(proxied.prefixes, name)

    def _loads(self, names: list[str]) -> dict[str, int]:
        self._open_requests = {key: each for key, each in self._open_requests.items() if each.is_open}
        loads = Counter(proxied.replica for proxied in self._open_requests.values())
        return {name: loads[name] for name in names}
