"""What the peers' scripts share. They run under another Python, so they know nothing of nybble.

A script reads a job as JSON on its standard input. It writes a line of JSON with its libraries' versions,
then one for each case, with `seconds` or `error`. The timing is that of ../timing.py.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from types import ModuleType
from typing import Any

import torch

Tensor = Any


@dataclass(frozen=True)
class Bench:
    device: str
    replays: int
    graph_launches: int
    cold_bytes: int

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def dtype(self) -> Any:
        return torch.float16 if self.on_gpu else torch.float32

    def random(self, *shape: int, dtype: Any = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def cold_copies(self, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
        """Enough copies that each is evicted from the caches before its next use."""
        count = -(-self.cold_bytes // sum(tensor.nbytes for tensor in tensors))
        return [tensors, *(tuple(tensor.clone() for tensor in tensors) for _ in range(count - 1))]

    def seconds_each(self, launches: Sequence[Callable[[], Tensor]]) -> tuple[float, Tensor]:
        """The time of one launch when they run back to back, and what the last timed one gave."""
        turns = list(launches) * (-(-self.graph_launches // len(launches)) if self.on_gpu else 1)

        def enqueue() -> Tensor:
            for launch in turns:
                result = launch()
            return result

        seconds, result = self.rounds(enqueue, self.replays)
        return seconds / len(turns), result

    def rounds(self, enqueue: Callable[[], Tensor], count: int) -> tuple[float, Tensor]:
        """The median time of `count` rounds after two to warm up. On a GPU each is one CUDA graph."""
        if not self.on_gpu:
            times = []
            for _ in range(count + 2):
                result = enqueue()
                times.append(time.perf_counter())
            return median(later - earlier for earlier, later in pairwise(times[1:])), result

        # Libraries set up their workspaces at the first call on a stream, which a capture must not see.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            enqueue()
        with torch.cuda.graph(graph, stream=stream):
            result = enqueue()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = median(earlier.elapsed_time(later) for earlier, later in pairwise(events))
        return milliseconds / 1e3, result.clone()


def check(got: Tensor, wanted: Tensor, allowed: float) -> None:
    """A wrong answer may well come faster, so its time must not count."""
    if got.shape != wanted.shape:
        raise ArithmeticError(f"its result has the shape {tuple(got.shape)}, not {tuple(wanted.shape)}")
    error = float((got.float() - wanted.float()).norm() / wanted.float().norm())
    if not error <= allowed:
        raise ArithmeticError(f"its result is off by {error:.2g} of its size, and {allowed} is allowed")


def serve(peers: Mapping[str, Callable[..., float]], *libraries: ModuleType) -> None:
    job = json.load(sys.stdin)
    cases, bench = job.pop("cases"), Bench(**job)
    if bench.on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} cannot use the GPU: install a build that suits the driver")

    with os.fdopen(os.dup(1), "w", buffering=1) as report, torch.no_grad():
        os.dup2(2, 1)  # whatever a library prints stays out of the report
        versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, *libraries))
        print(json.dumps({"versions": versions}), file=report)
        for case in cases:
            torch.manual_seed(0)
            line: dict[str, object]
            try:
                line = {"seconds": peers[case.pop("peer")](bench, **case)}
            except Exception as error:  # a shape that it does not take, or too little memory
                line = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
            print(json.dumps(line), file=report)
