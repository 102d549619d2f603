"""Connects a rank to the others, and tests each collective on values whose results are known."""

from __future__ import annotations

import time
from functools import partial

import ml_dtypes
import numpy as np

from ....gpu.backend import Backend
from ....gpu.collective import Collective
from ....gpu.device import Device, upload
from ....gpu.driver import DeviceError
from ..graphs import buckets
from .process_group import ProcessGroup

TIMED_ALL_REDUCES = 20


def connect(backend: Backend, group: ProcessGroup) -> Collective | None:
    if group.size == 1:
        return None
    collective = backend.connect(group.rank, group.size, partial(group.share, tests_link=True), group.host)
    group.share(None)
    return collective


def check_link(device: Device, collective: Collective, group: ProcessGroup) -> float:
    """The seconds that one token's all-reduce takes. NCCL picks an algorithm by size, so all are tested."""
    capacity = device.capacity
    with group.link_trial():
        for rows in sorted({*buckets(capacity.rows), capacity.rows}):
            with device.scratch():
                _check_size(device, collective, group, rows * capacity.hidden)
        with device.scratch():
            row = upload(device, np.zeros(capacity.hidden, np.float32))
            start = time.perf_counter()
            for _ in range(TIMED_ALL_REDUCES):
                collective.all_reduce(row)
            device.read(row)
            return (time.perf_counter() - start) / TIMED_ALL_REDUCES


def _check_size(device: Device, collective: Collective, group: ProcessGroup, count: int) -> None:
    """Small integers add exactly in any order. They differ by rank, index and size, so stale data shows."""
    pattern = np.resize((np.arange(251, dtype=np.float32) + count) % 251, count)
    weights = np.arange(1, group.size + 1, dtype=np.float32)
    part = max(count // group.size, 1)

    array = upload(device, pattern * weights[group.rank])
    gathered = device.empty((group.size * part,), np.float32)
    collective.all_gather(array[:part], gathered)
    collective.broadcast(array[:part])
    shared = device.read(array[:part])
    device.write(array[:part], pattern[:part] * weights[group.rank])
    collective.all_reduce(array)
    narrow = upload(device, (pattern[:part] % 4 * (group.rank % 2)).astype(ml_dtypes.bfloat16))
    collective.all_reduce(narrow)
    for name, got, expected in (
        ("all-gather", device.read(gathered), np.outer(weights, pattern[:part]).ravel()),
        ("broadcast", shared, pattern[:part]),
        ("all-reduce", device.read(array), pattern * weights.sum()),
        ("all-reduce in bfloat16", device.read(narrow), pattern[:part] % 4 * (group.size // 2)),
    ):
        if wrong := int((got != expected).sum()):
            raise DeviceError(f"{wrong} of the {len(expected)} values of a test {name} were wrong")
