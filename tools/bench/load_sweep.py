"""Several runs of the load generator, at rising rates or concurrencies, side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .load_report import LoadReport, Spread, failure_lines
from .load_traffic import Traffic
from .plot import Panel
from .tables import columns, figure

Runs = Sequence[tuple[Traffic, LoadReport]]


def sweep_table(runs: Runs) -> str:
    rows = []
    for traffic, report in runs:
        pace, level = _pace(traffic)
        row = {
            pace: f"{level:g}",
            "failed": str(report.failed),
            "requests/s": figure(report.requests_per_s),
            "output tok/s": figure(report.output_tokens_per_s),
        }
        for name, spread in _latencies(report).items():
            row[f"{name} p50, p99"] = f"{figure(spread.p50)}, {figure(spread.p99)}" if spread else "-"
        rows.append(row)
    failures = sum((Counter(report.failures) for _, report in runs), Counter[str]())
    return "\n".join([columns(rows, left=0), *failure_lines(dict(failures.most_common()))])


def sweep_panels(runs: Runs) -> list[Panel]:
    pace = _pace(runs[0][0])[0]
    reports = {_pace(traffic)[1]: report for traffic, report in runs if report.completed}
    speeds = {level: report.output_tokens_per_s for level, report in reports.items()}
    panels = [Panel("throughput", pace, "output tokens a second", {"output": speeds})]
    for name in _latencies(runs[0][1]):
        spreads = {level: spread for level, report in reports.items() if (spread := _latencies(report)[name])}
        lines = {rank: {level: getattr(at, rank) for level, at in spreads.items()} for rank in ("p50", "p99")}
        panels.append(Panel(name, pace, "milliseconds", lines))
    return panels


def _pace(traffic: Traffic) -> tuple[str, float]:
    return ("rate", traffic.rate) if traffic.rate else ("concurrency", traffic.concurrency or 0)


def _latencies(report: LoadReport) -> dict[str, Spread | None]:
    return {"ms to first token": report.time_to_first_token_ms, "ms a token": report.time_per_output_token_ms}
