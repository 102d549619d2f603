"""Runs one problem's candidates on the same inputs, to time them and to compare them with the default."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from .array import Array
from .compare import error_ratio
from .device import KernelDevice
from .stopwatch import Stopwatch

GRAPH_SECONDS, MAX_LAUNCHES = 200e-6, 32  # in that time, memory delivers several times what L2 holds
LONG_SECONDS = 1e-3  # one timing of such a launch is as good as several
NAN_BYTE, FINITE_BYTE = 0xFF, 0x3F  # for an output to hold beforehand; the second if it is added to
FINITE = float(np.full(4, FINITE_BYTE, np.uint8).view(np.float32)[0])


@dataclass(frozen=True, slots=True)
class Repeatable:
    """A call that asks the problem, ready to be repeated into an array that is like its own `out`."""

    launches: Sequence[Callable[[Array], None]]  # on each layer's weights or pages, so that L2 stays cold
    out: Array
    adds: bool  # to what `out` holds
    room: Sequence[Array]  # where one of its kernels leaves results for the next
    kind: tuple[object, ...]  # equal between calls that take one path through a kernel


Workload = Callable[[], Repeatable]  # called for each candidate, which may decide how a batch is written


class Contest:
    """It allocates two arrays of `nbytes`, and leaves the tuning with whichever candidate ran last."""

    def __init__(
        self,
        device: KernelDevice,
        stopwatch: Stopwatch,
        problem: Hashable,
        default: object,
        workloads: Sequence[Workload],
        nbytes: int,
    ) -> None:
        self._device, self._stopwatch, self._workloads = device, stopwatch, workloads
        self.problem, self.default = problem, default
        self._wanted, self._got = (device.empty((nbytes,), np.uint8) for _ in range(2))
        self._rough_seconds: list[float] = []  # of each workload under the default, which is timed first

    def is_asked(self) -> bool:
        """Whether the call still asks the problem. Once experts are fused, their matmuls' plans never run."""
        with self._device.tuning.listening() as asked:
            self._run(self.default, self._workloads[0], self._got)
        return self.problem in asked

    def seconds(self, candidate: object) -> float:
        """Of one launch. Over several workloads it is the geometric mean, so that each counts alike."""
        times = []
        for index, workload in enumerate(self._workloads):
            work, out = self._run(candidate, workload, self._got)  # cuBLAS loads its kernels now
            if index == len(self._rough_seconds):
                self._rough_seconds.append(self._seconds_each(work, out, 1, once=True))
            rough = self._rough_seconds[index]
            count = min(math.ceil(GRAPH_SECONDS / rough), MAX_LAUNCHES)
            times.append(self._seconds_each(work, out, count, once=rough > LONG_SECONDS))
        return float(math.prod(times) ** (1 / len(times)))

    def error_ratio(self, candidate: object) -> float | None:
        """As `compare.error_ratio`, over all workloads. Overlap is off, since it has a trial of its own."""
        device, worst = self._device, 0.0
        overlap, device.kernels.overlap = device.kernels.overlap, False
        try:
            for workload in self._workloads:
                self._stopwatch.check_budget()
                _, wanted = self._run(self.default, workload, self._wanted)
                work, got = self._run(candidate, workload, self._got)
                ratio = error_ratio(
                    device.kernels, device.memory, device.dtype, got, wanted, FINITE * work.adds
                )
                if ratio is None:
                    return None
                worst = max(worst, ratio if device.memory.counters_are_clear() else math.inf)
        finally:
            device.kernels.overlap = overlap
        return worst

    def _run(self, candidate: object, workload: Workload, buffer: Array) -> tuple[Repeatable, Array]:
        """It finds nothing that an earlier candidate has left in the output, the room or the counters."""
        self._device.tuning.prefer(self.problem, candidate)
        work = workload()
        out = Array(buffer.address, work.out.shape, work.out.dtype)
        self._device.memory.clear_counters()
        for array in work.room:
            self._device.driver.fill(array.address, NAN_BYTE, array.nbytes)
        self._device.driver.fill(out.address, FINITE_BYTE if work.adds else NAN_BYTE, out.nbytes)
        work.launches[0](out)
        return work, out

    def _seconds_each(self, work: Repeatable, out: Array, count: int, once: bool) -> float:
        def enqueue() -> None:
            for launch in islice(cycle(work.launches), 1, 1 + count):
                launch(out)

        return self._stopwatch.seconds(enqueue, once=once) / count
