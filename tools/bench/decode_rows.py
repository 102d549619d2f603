"""The figures of `bench decode`, and how they are shown."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from .plot import LIMIT, Panel
from .report import BenchReport
from .tables import columns, figure


class DecodeRow(msgspec.Struct):
    batch: int
    mean_context: float  # over the timed steps
    step_bytes: int  # of weights and KV that a step must read, and of states twice
    step_flops: int
    step_ms: float
    tokens_per_s: float
    floor_ms: float
    floor_share: float
    prefill_tokens_per_s: float
    kernel_ms: dict[str, float]  # with --breakdown
    peers: dict[str, float] = {}  # their tokens a second
    invariant: DecodeRow | None = None  # the same work with --batch-invariant
    turn_ms: float | None = None  # with --turn: from the new tokens to the answer's first

    def cells(self, peer_titles: Mapping[str, str]) -> dict[str, str]:
        ours = self.tokens_per_s
        cells = {
            "batch": str(self.batch),
            "ms a step": figure(self.step_ms),
            "tok/s": figure(ours),
            "floor, ms": figure(self.floor_ms),
            "of the limit": f"{self.floor_share:.0%}",
            "prefill tok/s": figure(self.prefill_tokens_per_s),
        }
        if self.turn_ms is not None:
            cells["ms a turn"] = figure(self.turn_ms)
        if other := self.invariant:
            cells["invariant tok/s"] = _beside(other.tokens_per_s, ours)
            cells["invariant prefill"] = _beside(other.prefill_tokens_per_s, self.prefill_tokens_per_s)
        for peer, speed in self.peers.items():
            cells[f"{peer_titles[peer]} tok/s"] = f"{figure(speed)} ({ours / speed:.2f}x)"
        return cells


def _beside(speed: float, default: float) -> str:
    return f"{figure(speed)} ({speed / default:.0%})"


def breakdown_table(report: BenchReport[DecodeRow]) -> str:
    """To follow the report's own table. It is empty without --breakdown."""
    lines: dict[str, dict[str, str]] = {}
    for row in (row for row in report.rows if row.kernel_ms):
        for name, ms in (row.kernel_ms | {"the rest": row.step_ms - sum(row.kernel_ms.values())}).items():
            line = lines.setdefault(name, {"ms of a step": name})
            line[f"batch {row.batch}"] = f"{figure(ms)} {ms / row.step_ms:4.0%}"
    names = sorted(lines, key="the rest".__eq__)
    return f"\n\n{columns([lines[name] for name in names])}" if lines else ""


def decode_panels(report: BenchReport[DecodeRow]) -> list[Panel]:
    lines: dict[str, dict[float, float]] = {}
    for row in report.rows:
        speeds = {"nybble": row.tokens_per_s, LIMIT: row.batch / row.floor_ms * 1e3}
        if row.invariant:
            speeds["nybble, batch-invariant"] = row.invariant.tokens_per_s
        speeds |= {report.peer_titles[peer]: speed for peer, speed in row.peers.items()}
        for name, speed in speeds.items():
            lines.setdefault(name, {})[row.batch] = speed
    return [Panel("decoding", "requests at once", "tokens a second", lines)]
