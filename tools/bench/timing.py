"""How long launches take."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median

from ...gpu.backend import GPU, Backend
from ...gpu.cuda.backend import KernelBackend
from ...gpu.emulator.backend import EmulatorBackend

Launch = Callable[[], object]

REPLAYS = 5
GRAPH_LAUNCHES = 64  # at least, to amortize the cost of launching a graph
COLD_BYTES = 256 << 20  # five times an H100's L2


def is_gpu(backend: Backend) -> bool:
    return backend.profile is GPU


def cold_bytes(backend: Backend) -> int:
    """How much data to cycle through, so that each part is evicted from the caches before it is reused."""
    return 1 if isinstance(backend, EmulatorBackend) else COLD_BYTES


def cold_copies(backend: Backend, nbytes: int) -> int:
    return -(-cold_bytes(backend) // nbytes)


def seconds_each(backend: Backend, launches: Sequence[Launch]) -> float:
    """The time of one launch when they run back to back: the median of several rounds, after a warm-up."""
    turns = list(launches) * (-(-GRAPH_LAUNCHES // len(launches)) if is_gpu(backend) else 1)
    count = len(turns)

    def enqueue() -> None:
        for launch in turns:
            launch()

    launches[0]()  # loads the kernels, which a capture may not do
    if not isinstance(backend, KernelBackend):
        return median(host_seconds(enqueue) for _ in range(REPLAYS)) / count

    # Nothing waits until the end, so the host stays ahead. The replay before any event is the warm-up.
    graph, events = backend.driver.capture(enqueue), []
    for _ in range(1 + (REPLAYS if is_gpu(backend) else 1)):
        graph.replay()
        events.append(backend.driver.record())
    events[-1].wait()
    return median(later.seconds_since(earlier) for earlier, later in pairwise(events)) / count


def host_seconds(work: Launch) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
