"""The sizes of step that are captured as graphs (CUDA graphs, on a GPU)."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ...gpu.device import Device
from ...gpu.driver import Graph
from ...gpu.spans import MAX_GRAPH_ROWS

Graphs = dict[tuple[bool, int], Graph]  # by a kind of step, and its size


def buckets(max_size: int) -> list[int]:
    """A step is padded to the next of these sizes."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 257, 32), *range(320, MAX_GRAPH_ROWS + 1, 64)]
    top = min(max_size, MAX_GRAPH_ROWS)
    return [*(size for size in sizes if size < top), top]


def capture(device: Device, enqueue: Callable[[int, bool], Any], kinds: Iterable[bool], top: int) -> Graphs:
    """`enqueue(size, kind)`, for each size from 1 to `top`."""
    found: Graphs = {}
    sizes = buckets(top) if device.pads_steps else list(range(1, top + 1))
    for kind in kinds:
        graphs = [device.capture(partial(enqueue, size, kind)) for size in sizes]
        found |= {(kind, size): graphs[bisect_left(sizes, size)] for size in range(1, top + 1)}
    return found
