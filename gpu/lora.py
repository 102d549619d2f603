"""LoRA (Hu et al., 2021) for steps that mix adapters: a row's sums gain scale * B A x, by its own adapter.

The rows are sorted into segments that share an adapter, as in Punica (Chen et al., 2023), so that an
adapter's weights come from memory once in a step.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from .batch import A

MAX_RANK = 128
MAX_PARTS = 4  # of a projection
RANK_STEP, COLUMN_STEP = 16, 64  # A and B are padded with zeros to multiples of these
SEGMENT_ROWS = 32
BASE = -1  # in place of an adapter slot

FACTOR = np.dtype([("rank", np.int32), ("scale", np.float32)])
# Rows `order[first : first + rows]` use `slot`. Each has the `total` of live segments.
SEGMENT = np.dtype([(name, np.int32) for name in ("slot", "first", "rows", "total")])
_SEGMENT_FIELDS = SEGMENT.itemsize // 4


@dataclass(frozen=True, slots=True)
class LoraCapacity:
    slots: int  # adapters on the device at once
    rank: int  # the largest, padded
    shared_expert: bool = False  # whether any adapts one, which must then run apart from the routed experts


@dataclass(frozen=True, slots=True)
class Lora(Generic[A]):
    """Every slot's adapter for one matrix. Each part of the matrix, such as q, k and v, has its own A and B.

    Of `a` and `b`, only the rows up to a part's own padded rank are set, and none if that is 0. No element is
    over 1 in size, which keeps small ones out of float16's subnormals: `scale` has the rest.
    """

    a: A  # kv_dtype [slots][parts][rank][padded inputs]
    b: A  # kv_dtype [slots][rank][each part's padded outputs in turn], so B is transposed
    factors: A  # FACTOR [slots][parts]
    widths: tuple[int, ...]  # each part's outputs

    @property
    def columns(self) -> tuple[int, ...]:
        return first_columns(self.widths)


@dataclass(frozen=True, slots=True)
class Segments(Generic[A]):
    """Each live row of a step is in one segment. Those of a slot are neighbours, and BASE's come last."""

    table: A  # SEGMENT [the most that such a step can have]. Its length sizes the launches.
    order: A  # int32: the step's rows, sorted by slot


class SegmentWriter:
    """Lays out a step's segments in a host buffer, for one copy to the device."""

    def __init__(self, rows: int, slots: int) -> None:
        self._slots, self._order_at = slots, _SEGMENT_FIELDS * max_segments(rows, slots)
        self.buffer = np.zeros(self._order_at + rows, np.int32)

    def views(self, buffer: Any, rows: int) -> Segments:
        """Within this buffer or its copy on a device, for any step of up to `rows`."""
        table = buffer[: _SEGMENT_FIELDS * max_segments(rows, self._slots)].view(SEGMENT)
        return Segments(table, buffer[self._order_at : self._order_at + rows])

    def write(self, runs: Iterable[tuple[int, int]]) -> NDArray[np.int32]:
        """From the slot and the number of rows of each span. The result is the part that must be sent."""
        by_slot: dict[int, list[int]] = {}
        row = 0
        for slot, rows in runs:
            by_slot.setdefault(slot, []).extend(range(row, row + rows))
            row += rows
        total = sum(-(-len(own) // SEGMENT_ROWS) for own in by_slot.values())
        table: list[int] = []
        order: list[int] = []
        for slot, own in sorted(by_slot.items(), reverse=True):
            for first in range(0, len(own), SEGMENT_ROWS):
                table += (slot, len(order) + first, min(len(own) - first, SEGMENT_ROWS), total)
            order += own
        self.buffer[: len(table)] = table
        self.buffer[self._order_at : self._order_at + row] = order
        return self.buffer[: self._order_at + row]


def max_segments(rows: int, slots: int) -> int:
    """Each slot in use, and the base, may end in a segment of one row."""
    used = min(rows, slots + 1)
    return used + (rows - used) // SEGMENT_ROWS


def padded(size: int, step: int) -> int:
    return -(-size // step) * step


def first_columns(widths: Iterable[int]) -> tuple[int, ...]:
    """Where each part begins in a row of `Lora.b`, and then the row's length."""
    return tuple(accumulate((padded(width, COLUMN_STEP) for width in widths), initial=0))
