"""The throughput and latency of a run, and of a sweep over rates or concurrencies, as tables and plots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

from .load_run import Timing
from .load_traffic import Traffic
from .plot import Panel
from .tables import columns, figure

_REASONS_SHOWN = 10


class Latency(msgspec.Struct):
    """In milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class LoadReport(msgspec.Struct):
    """Failed requests count in the duration, and in no other figure. A latency with no samples is None."""

    completed: int
    failed: int
    failures: dict[str, int]  # how many for each reason, commonest first
    duration_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    time_to_first_token_ms: Latency | None
    time_between_tokens_ms: Latency | None
    time_per_output_token_ms: Latency | None
    end_to_end_ms: Latency | None


Runs = Sequence[tuple[Traffic, LoadReport]]


def summarize(timings: Sequence[Timing]) -> LoadReport:
    duration = max(timing.end for timing in timings) - min(timing.start for timing in timings)
    failures = Counter(timing.failure for timing in timings if timing.failure is not None)
    done = [(timing, timing.usage) for timing in timings if timing.usage]
    prompt_tokens = sum(usage.prompt_tokens for _, usage in done)
    output_tokens = sum(usage.completion_tokens for _, usage in done)
    details = [usage.prompt_tokens_details for _, usage in done if usage.prompt_tokens_details]
    with_text = [(timing, usage.completion_tokens) for timing, usage in done if timing.chunks]
    per_token = [(each.end - each.chunks[0]) / (tokens - 1) for each, tokens in with_text if tokens > 1]
    return LoadReport(
        completed=len(done),
        failed=failures.total(),
        failures=dict(failures.most_common()),
        duration_s=duration,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(detail.cached_tokens or 0 for detail in details),
        output_tokens=output_tokens,
        requests_per_s=len(done) / duration,
        output_tokens_per_s=output_tokens / duration,
        total_tokens_per_s=(prompt_tokens + output_tokens) / duration,
        time_to_first_token_ms=_latency([timing.chunks[0] - timing.start for timing, _ in with_text]),
        time_between_tokens_ms=_latency([b - a for each, _ in with_text for a, b in pairwise(each.chunks)]),
        time_per_output_token_ms=_latency(per_token),
        end_to_end_ms=_latency([timing.end - timing.start for timing, _ in done]),
    )


def _latency(seconds: Sequence[float]) -> Latency | None:
    if not seconds:
        return None
    samples = np.array(seconds) * 1000
    return Latency(float(samples.mean()), *np.percentile(samples, [50, 90, 99, 100]).tolist())


def format_table(report: LoadReport) -> str:
    lines = [
        f"requests    {report.completed:,} completed, {report.failed:,} failed, in {report.duration_s:.2f} s",
        f"tokens      {report.prompt_tokens:,} in ({report.cached_tokens:,} cached), "
        f"{report.output_tokens:,} out",
        f"throughput  {report.requests_per_s:,.2f} requests/s, "
        f"{report.output_tokens_per_s:,.1f} output tokens/s, {report.total_tokens_per_s:,.1f} total tokens/s",
        "",
        f"{'milliseconds':<22}" + "".join(f"{name:>11}" for name in Latency.__struct_fields__),
    ]
    for name, latency in [
        ("time to first token", report.time_to_first_token_ms),
        ("time between tokens", report.time_between_tokens_ms),
        ("time per output token", report.time_per_output_token_ms),
        ("end to end", report.end_to_end_ms),
    ]:
        cells = [f"{value:,.2f}" for value in msgspec.structs.astuple(latency)] if latency else ["-"] * 5
        lines.append(f"{name:<22}" + "".join(f"{cell:>11}" for cell in cells))
    return "\n".join([*lines, *_failure_lines(Counter(report.failures))])


def _failure_lines(failures: Counter[str]) -> list[str]:
    reasons = [f"{count:>6}  {reason}" for reason, count in failures.most_common()]
    if (more := len(reasons) - _REASONS_SHOWN) > 0:
        reasons[_REASONS_SHOWN:] = [f"        and {more} more reasons, which --json lists"]
    return ["", "failed  reason", *reasons] if reasons else []


def sweep_table(runs: Runs) -> str:
    rows = []
    for traffic, report in runs:
        pace, level = traffic.pace
        row = {
            pace: f"{level:g}",
            "failed": str(report.failed),
            "requests/s": figure(report.requests_per_s),
            "output tok/s": figure(report.output_tokens_per_s),
        }
        for name, latency in _swept(report).items():
            row[f"{name} p50, p99"] = f"{figure(latency.p50)}, {figure(latency.p99)}" if latency else "-"
        rows.append(row)
    failures = sum((Counter(report.failures) for _, report in runs), Counter[str]())
    return "\n".join([columns(rows, left=0), *_failure_lines(failures)])


def sweep_panels(runs: Runs) -> list[Panel]:
    pace = runs[0][0].pace[0]
    reports = {traffic.pace[1]: report for traffic, report in runs if report.completed}
    speeds = {level: report.output_tokens_per_s for level, report in reports.items()}
    panels = [Panel("throughput", pace, "output tokens a second", {"output": speeds})]
    for name in _swept(runs[0][1]):
        by_level = {level: ms for level, report in reports.items() if (ms := _swept(report)[name])}
        lines = {p: {level: getattr(ms, p) for level, ms in by_level.items()} for p in ("p50", "p99")}
        panels.append(Panel(name, pace, "milliseconds", lines))
    return panels


def _swept(report: LoadReport) -> dict[str, Latency | None]:
    return {"ms to first token": report.time_to_first_token_ms, "ms a token": report.time_per_output_token_ms}
