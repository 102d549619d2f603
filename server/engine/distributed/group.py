"""Several ranks as one runner. The engine keeps the scheduler, and every rank is sent the same steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....gpu.sampling import Masks
from ....gpu.spans import Limits, Span
from ..runner import Pending
from .process import Call
from .supervisor import RankSupervisor


class RankGroup:
    """Implements `StepRunner`. Any fault ends all the ranks, with an error that names the faulty one."""

    def __init__(self, supervisor: RankSupervisor, limits: Limits, step_seconds: float) -> None:
        self.supervisor, self.limits, self._step_seconds = supervisor, limits, step_seconds
        self._calls: list[Call] = []  # those that are sent with the next step

    def admit(self, *arguments: Any) -> None:
        self._calls.append(("admit", arguments))

    def encode_ahead(self, slot: int, share: float) -> None:
        self._calls.append(("encode_ahead", (slot, share)))

    def run_drafter(self, passes: Sequence[Sequence[Span]], spans: Sequence[Span]) -> None:
        self._calls.append(("run_drafter", (passes, spans)))

    def submit(self, spans: Sequence[Span]) -> Pending:
        """Results must be asked for in the order of their steps, and once each."""
        self._send("submit", spans)
        return Pending(lambda: self._call("result"))

    def embed(self, spans: Sequence[Span]) -> Pending:
        self._send("embed", spans)
        return Pending(lambda: self._call("result"))

    def forward(self, spans: Sequence[Span]) -> None:
        self._send("forward", spans)

    def forward_and_read(self, spans: Sequence[Span]) -> Pending:
        self._send("forward_and_read", spans)
        return Pending(lambda: self._call("result"))

    def sample(self, masks: Masks | None) -> Pending:
        """Every rank computes a shard of the logits, but only rank 0 samples and needs the masks."""
        for rank in reversed(range(len(self.supervisor.processes))):
            self.supervisor.send(rank, [("sample", (None if rank else masks,))])
        return Pending(lambda: self._call("result"))

    def read_logits(self, samples: int) -> NDArray[np.float32]:
        return self._call("read_logits", samples)

    def _send(self, name: str, *arguments: object) -> None:
        calls, self._calls = [*self._calls, (name, arguments)], []
        self.supervisor.broadcast(calls)

    def _call(self, name: str, *arguments: object) -> NDArray[Any]:
        """Every rank answers, so that none can fall behind unnoticed. Rank 0 has the result."""
        self._send(name, *arguments)
        answer: NDArray[Any] = self.supervisor.gather(self._step_seconds, "a step (see --step-timeout)")[0]
        return answer
