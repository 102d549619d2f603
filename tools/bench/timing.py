"""How long launches take, and the memory bandwidth that their times are set beside."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from ...gpu.cuda.array import DeviceArray
from ...gpu.cuda.compiler import Source
from ...gpu.cuda.kernel import Kernels
from ...gpu.driver import Driver
from ...gpu.emulator.driver import EmulatedDriver

Launch = Callable[[], object]

REPLAYS = 5
GRAPH_LAUNCHES = 64  # at least, so that the cost of starting a graph is spread thin
COLD_BYTES = 256 << 20  # five times an H100's L2

READ_THREADS, READ_LOADS = 256, 8
READ_BLOCK_BYTES = 16 * READ_THREADS * READ_LOADS


def is_gpu(driver: Driver | None) -> bool:
    """A driver of None stands for the CPU, here and throughout the benchmarks."""
    return driver is not None and not isinstance(driver, EmulatedDriver)


def cold_copies(driver: Driver | None, nbytes: int) -> int:
    """How many copies of some data must take turns, for each to have left the caches before its next."""
    return 1 if isinstance(driver, EmulatedDriver) else -(-COLD_BYTES // nbytes)


def seconds_each(driver: Driver | None, launches: Sequence[Launch]) -> float:
    """The time of one launch when they run back to back: the median of several rounds, after a warm-up."""
    turns = list(launches) * (-(-GRAPH_LAUNCHES // len(launches)) if is_gpu(driver) else 1)
    count = len(turns)

    def enqueue() -> None:
        for launch in turns:
            launch()

    launches[0]()  # loads the kernels, which a capture may not do
    if driver is None:
        return median(_host_seconds(enqueue) for _ in range(REPLAYS)) / count

    # Nothing waits until the end, so the host stays ahead. The replay before any event is the warm-up.
    graph, events = driver.capture(enqueue), []
    for _ in range(1 + (REPLAYS if is_gpu(driver) else 1)):
        graph.replay()
        events.append(driver.record())
    events[-1].wait()
    return median(later.seconds_since(earlier) for earlier, later in pairwise(events)) / count


def measure_bandwidth(driver: Driver | None) -> float:
    """Bytes a second of plain reading, since a decode step reads much and writes little."""
    if driver is None:
        matrix = np.ones((COLD_BYTES // 4 // 4096, 4096), np.float32)
        return matrix.nbytes / seconds_each(None, [partial(np.dot, matrix, matrix[0])])

    text = Path(__file__).with_name("read_memory.cu").read_text("utf-8")
    defines = (("BF16", 0), ("THREADS", READ_THREADS), ("LOADS", READ_LOADS))
    kernel = Kernels(driver)[Source("read_memory.cu", defines, text)]
    nbytes = 4 * COLD_BYTES if is_gpu(driver) else 4 * READ_BLOCK_BYTES
    data = DeviceArray(driver.allocate(nbytes), (nbytes // 4,), np.dtype(np.uint32))
    driver.fill(data.address, 0x5A, nbytes)  # equal words cancel, so the sink is never written
    seconds = seconds_each(
        driver, [partial(kernel.launch, (nbytes // READ_BLOCK_BYTES,), data=data, sink=data)]
    )
    driver.release(data.address)
    return nbytes / seconds


def _host_seconds(work: Launch) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
