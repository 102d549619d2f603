"""Where a rank runs, and how much of the memory there is not ours to plan."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .....gpu.driver import Card, Driver
from .....gpu.emulator.driver import EmulatedDriver
from ...ipc.messages import EngineOptions

# Allowances, from what other servers report. A running server measures what is free after both exist.
CONTEXT_BYTES = 512 << 20
NCCL_BYTES = 512 << 20
CUBLAS_BYTES = 256 << 20  # its handle and its kernels, if it is installed
SPARE_BYTES = 256 << 20  # for the kernels' code, and the driver's own later needs

# On the CPU, our own processes live in the memory that is planned. The front is mostly its tokenizer.
RANK_PROCESS_BYTES, FRONT_PROCESS_BYTES = 160 << 20, 256 << 20

# What is left to others, as a share of what is free.
DISPLAY_SHARE = 0.05
SYSTEM_SHARE, MAX_SYSTEM_BYTES = 0.25, 8 << 30  # of unified memory, without which the machine freezes


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    card: Card | None  # None is the CPU
    is_gpu: bool
    memory_bytes: int  # all that the rank may take, its overhead included
    native: bool = False  # whether the CPU has its vector kernels, and so keeps the weights packed
    process_bytes: int = 0  # the CPU's overhead


def held_bytes(ranks: int) -> int:
    """What a rank has taken of a GPU before it plans."""
    return CONTEXT_BYTES + (NCCL_BYTES if ranks > 1 else 0)


def is_gpu(driver: Driver | None) -> bool:
    return driver is not None and not isinstance(driver, EmulatedDriver)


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
        for listed, own in re.findall(
            r"^\d+:(.*?):/(.+)", (root / "proc/self/cgroup").read_text(), re.MULTILINE
        ):
            if not listed or controller in listed.split(","):
                yield from (top / listed / group for group in (Path(own), *Path(own).parents))


def usable_bytes(driver: Driver, root: Path = Path("/")) -> int:
    """What may be allocated on a GPU now.

    With unified memory, the driver's figure leaves out the page cache, which the system would give up, and
    includes all that the system needs.
    """
    if not driver.card.integrated:
        return driver.free_bytes()
    (kib,) = re.findall(r"^MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text(), re.MULTILINE)
    available = min(int(kib) << 10, host_bytes(root))
    return available - min(int(available * SYSTEM_SHARE), MAX_SYSTEM_BYTES)


def find_device_info(
    driver: Driver | None, options: EngineOptions, rank: int = 0, *, linked: bool = True, native: bool = False
) -> DeviceInfo:
    """Ranks on one device divide it equally. Once `linked`, NCCL has taken its share of what was free."""
    if driver is None:  # what others hold of the machine's memory now, the system may well reclaim
        memory = host_bytes() // options.tp
    elif is_gpu(driver):
        # Ray gives each rank a whole card, though cards on different nodes have the same numbers.
        sharers = 1 if options.executor == "ray" else options.cards.count(options.cards[rank])
        free = usable_bytes(driver)
        if driver.card.drives_display and not (driver.card.integrated or options.gpu_memory_gib):
            free -= int(free * DISPLAY_SHARE)
        memory = free // sharers + held_bytes(options.tp if linked else 1)
    else:
        memory = driver.free_bytes()
    if options.gpu_memory_gib:
        memory = min(memory, int(options.gpu_memory_gib * 2**30))
    # --gpu-memory-gib stands for a card's memory, which holds no Python.
    processes = (
        0 if driver or options.gpu_memory_gib else RANK_PROCESS_BYTES + FRONT_PROCESS_BYTES // options.tp
    )
    return DeviceInfo(driver.card if driver else None, is_gpu(driver), memory, native, processes)
