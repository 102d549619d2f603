"""The result of `bench kernels` or `bench decode`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import msgspec

from ...gpu.driver import Driver
from ...gpu.emulator.driver import EmulatedDriver
from .ceilings import Ceilings
from .tables import columns, figure

EMULATED = "These are the host's times for emulating the kernels. They mean nothing about a GPU."
RATIOS = "Beside a peer's figure is how many times as fast nybble is."


class BenchRow(Protocol):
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


def warning_for(driver: Driver | None) -> str | None:
    return EMULATED if isinstance(driver, EmulatedDriver) else None
