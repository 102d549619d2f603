"""An all-reduce that adds in rank order, for --batch-invariant.

NCCL's order depends on the array's size and on a value's position in it. Here NCCL only moves the parts.
"""

from __future__ import annotations

import numpy as np

from .collective import Collective
from .device import Array, Device, Epilogue, upload
from .routing import ASSIGNMENT, ExpertRouting
from .spans import MAX_GRAPH_ROWS


class OrderedSum:
    """The experts' `combine` does the adding, so the mode needs no kernel of its own.

    It is given the whole array as one long token, and each rank's part as an expert's output of weight 1.
    """

    def __init__(self, device: Device, ranks: int, rows: int, hidden: int) -> None:
        self._device, self._ranks, self._rows = device, ranks, min(rows, MAX_GRAPH_ROWS)
        self._parts = device.empty((ranks * self._rows, hidden), np.float32)
        assignments = upload(device, np.array([[(rank, rank, 1) for rank in range(ranks)]], ASSIGNMENT))
        self._routes: ExpertRouting = ExpertRouting(ranks, assignments, None, None)

    def all_reduce(self, collective: Collective, array: Array) -> None:
        for first in range(0, len(array), self._rows):
            own = array[first : first + self._rows]
            parts = self._parts[: self._ranks * len(own)]
            collective.all_gather(own, parts)
            self.add(parts, own)

    def add(self, parts: Array, out: Array) -> None:
        """`parts` has each rank's rows in turn."""
        values = len(out) * out.shape[1]
        long_rows = parts.reshape(self._ranks, values)
        self._device.combine(long_rows, self._routes, out.reshape(1, values), Epilogue.PARTIAL)
