"""The result of `bench kernels` or `bench decode`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import msgspec

from ...gpu.backend import Backend
from ...gpu.device import Device
from ...gpu.emulator.backend import EmulatorBackend
from ...server.engine.ipc.messages import EngineOptions
from .ceilings import Ceilings
from .peer_process import Peers
from .tables import columns, figure

EMULATED = "These are the host's times for emulating the kernels. They mean nothing about a GPU."
RATIOS = "Beside a peer's figure is how many times as fast nybble is."


class BenchRow(Protocol):
    peers: dict[str, float]

    def cells(self, peer_titles: Mapping[str, str]) -> dict[str, str]:
        """By heading."""


R = TypeVar("R", bound=BenchRow)


class BenchReport(msgspec.Struct, Generic[R]):
    device: str
    dtype: str
    warning: str | None
    context: int
    ceilings: Ceilings
    peer_titles: dict[str, str]  # of the peers that have a time in some row
    notes: list[str]
    rows: Sequence[R]

    @property
    def title(self) -> str:
        return f"{self.device}, {self.dtype}, {self.context} tokens of context"

    def table(self) -> str:
        best = self.ceilings
        heading = [
            self.title,
            self.warning,
            f"At best it reads {figure(best.read_gb_per_s)} GB/s, copies {figure(best.copy_gb_per_s)} GB/s "
            f"and multiplies at {figure(best.tflops)} TFLOPS.",
            *self.notes,
            RATIOS if self.peer_titles else None,
        ]
        return "\n".join(
            [*filter(None, heading), "", columns([row.cells(self.peer_titles) for row in self.rows])]
        )


@dataclass(frozen=True, slots=True)
class BenchSetup:
    backend: Backend
    options: EngineOptions
    context: int  # the tokens that each request already has
    peers: Peers

    def report(self, device: Device, best: Ceilings, rows: Sequence[R]) -> BenchReport[R]:
        timed = {peer for row in rows for peer in row.peers}
        titles = {peer: title for peer, title in self.peers.titles().items() if peer in timed}
        names = device.description, device.dtype.name, warning_for(self.backend)
        return BenchReport(*names, self.context, best, titles, self.peers.notes, rows)


def warning_for(backend: Backend) -> str | None:
    return EMULATED if isinstance(backend, EmulatorBackend) else None
