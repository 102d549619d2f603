"""What a server holds while it has no clients: from its /metrics, and from Linux's /proc."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

MAX_GROWTH = 0.05


class Vitals(msgspec.Struct):
    held: dict[str, int]  # each must come back to where it was
    memory: dict[str, int]  # bytes of each kind of process: its own, without the files that it maps
    peak: dict[str, int]  # the most so far, with those files
    totals: dict[str, int]  # of the server's counters


def read_vitals(pid: int, metrics: str) -> Vitals:
    values: dict[str, float] = {}
    for family in text_string_to_metric_families(metrics):
        for name, labels, value, *_ in family.samples:
            values[labels.get("finished_reason") or name.partition(":")[2]] = value
            if "num_gpu_blocks" in labels:
                values["pages"] = int(labels["num_gpu_blocks"])
    held = Counter(
        requests=int(values["num_requests_running"] + values["num_requests_waiting"]),
        pages=round(values["kv_cache_usage_perc"] * values["pages"]),
        tasks=int(values["asyncio_tasks"]),
    )
    memory, peak = Counter[str](), Counter[str]()
    for role, folder in _processes(pid, "front"):
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended, which the count shows
            status = (folder / "status").read_text()
            memory[role] += _bytes("RssAnon|VmSwap", status)
            peak[role] += _bytes("VmHWM", status)
            held["descriptors"] += len(list((folder / "fd").iterdir()))
            held["processes"] += 1
    totals = {
        "choices abandoned in the engine": values["abort"],
        "preemptions": values["num_preemptions_total"],
        "tokens from the prefix cache": values["prefix_cache_hits_total"],
        "tokens generated": values["generation_tokens_total"],
    }
    return Vitals(dict(held), dict(memory), dict(peak), {name: int(value) for name, value in totals.items()})


def leaks(start: Vitals, now: Vitals) -> list[str]:
    """Nothing at all may be held for a request; the rest may not rise."""
    allowed = start.held | {"requests": 0, "pages": 0}
    return [
        f"leaked {name}: {count} with no client, where there should be {allowed[name]}"
        for name, count in now.held.items()
        if count > allowed[name]
    ]


def growth(warm: Vitals, end: Vitals) -> dict[str, float]:
    return {role: end.memory.get(role, 0) / size - 1 for role, size in warm.memory.items()}


def _bytes(names: str, status: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}):\s*(\d+) kB", status, re.MULTILINE))) << 10


def _processes(pid: int, role: str) -> Iterator[tuple[str, Path]]:
    """Ranks count with the engine, and the process that tries grammars with the front."""
    folder, children = Path(f"/proc/{pid}"), []
    with suppress(FileNotFoundError, ProcessLookupError):
        role = "engine" if b".engine." in (folder / "cmdline").read_bytes() else role
        children = [child for each in folder.glob("task/*/children") for child in each.read_text().split()]
    yield role, folder
    for child in children:
        yield from _processes(int(child), role)
