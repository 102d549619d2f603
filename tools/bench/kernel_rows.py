"""The figures of `bench kernels`, and how they are shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from .plot import LIMIT, Panel
from .report import BenchReport
from .tables import figure


class KernelRow(msgspec.Struct):
    kernel: str
    tokens: int
    bytes: int
    flops: int
    microseconds: float
    floor_microseconds: float = 0.0
    peers: dict[str, float] = {}  # their microseconds

    def cells(self, peer_titles: Mapping[str, str]) -> dict[str, str]:
        ours = self.microseconds
        return {
            "kernel": self.kernel,
            "tokens": str(self.tokens),
            "microseconds": figure(ours),
            "GB/s": figure(self.bytes / ours / 1e3),
            "TFLOPS": figure(self.flops / ours / 1e6) if self.flops else "-",
            "of the limit": f"{self.floor_microseconds / ours:.0%}",
        } | {peer_titles[peer]: f"{figure(time)} ({time / ours:.2f}x)" for peer, time in self.peers.items()}


def layer_rows(rows: Sequence[KernelRow], projections: Sequence[str], suffix: str = "") -> list[KernelRow]:
    """A layer's matmuls added up, wherever all have a time. The `suffix` of their names gives a format."""
    sums, projections = [], [name + suffix for name in projections]
    for tokens in sorted({row.tokens for row in rows}):
        parts = [row for row in rows if row.kernel in projections and row.tokens == tokens]
        if len(parts) == len(projections):
            nbytes, flops = sum(row.bytes for row in parts), sum(row.flops for row in parts)
            complete = [peer for peer in parts[0].peers if all(peer in row.peers for row in parts)]
            peers = {peer: sum(row.peers[peer] for row in parts) for peer in complete}
            microseconds = sum(row.microseconds for row in parts)
            sums.append(KernelRow(f"layer{suffix}", tokens, nbytes, flops, microseconds, peers=peers))
    return sums


def kernel_panels(report: BenchReport[KernelRow]) -> list[Panel]:
    panels: dict[str, dict[str, dict[float, float]]] = {}
    for row in report.rows:
        times = {"nybble": row.microseconds, LIMIT: row.floor_microseconds}
        times |= {report.peer_titles[peer]: time for peer, time in row.peers.items()}
        for name, time in times.items():
            panels.setdefault(row.kernel, {}).setdefault(name, {})[row.tokens] = row.tokens / time * 1e3
    return [Panel(name, "tokens in a step", "tokens a millisecond", lines) for name, lines in panels.items()]
