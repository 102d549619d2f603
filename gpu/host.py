"""The memory and the cores that this process may use, within the limits of its container."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def host_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of our container or service if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
            with suppress(OSError, ValueError):  # "max" is no limit
                limits.append(int((group / name).read_text()))
    return min(limits)


def host_threads(root: Path = Path("/")) -> int:
    """The cores that we may run on, or the quota of our container or service if that is lower."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Ours and those above it. A container may see only its own, at the top."""
    top = root / "sys/fs/cgroup"
    yield from (top, top / controller)
    with suppress(OSError):
        ours = (root / "proc/self/cgroup").read_text()
        for listed, own in re.findall(r"^\d+:(.*?):/(.+)", ours, re.MULTILINE):
            if not listed or controller in listed.split(","):
                yield from (top / listed / group for group in (Path(own), *Path(own).parents))
