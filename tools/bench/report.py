"""The result of `bench kernels` or `bench decode`, as a table or as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import msgspec

from ...gpu.driver import Driver
from ...gpu.emulator.driver import EmulatedDriver

EMULATED = "These are the host's times for emulating the kernels. They mean nothing about a GPU."


class Row(Protocol):
    def cells(self) -> dict[str, str]:
        """By heading."""


class Report(msgspec.Struct):
    device: str
    dtype: str
    warning: str | None
    context: int
    bandwidth_gb_per_s: float  # measured in the same run
    rows: Sequence[Row]

    def table(self) -> str:
        cells = [row.cells() for row in self.rows]
        columns = [[heading, *(row[heading] for row in cells)] for heading in cells[0]]
        padded = [
            [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
            for index, column in enumerate(columns)
        ]
        title = (
            f"{self.device}, {self.dtype}, {self.context} tokens of context; "
            f"memory reads at {figure(self.bandwidth_gb_per_s)} GB/s"
        )
        body = ["  ".join(line) for line in zip(*padded, strict=True)]
        return "\n".join([title, *filter(None, [self.warning]), "", *body])

    def json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self).decode())


def warning_for(driver: Driver | None) -> str | None:
    return EMULATED if isinstance(driver, EmulatedDriver) else None


def figure(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
