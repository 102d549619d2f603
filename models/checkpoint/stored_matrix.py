"""How a checkpoint holds a matrix, and so the shape and format that a part of it has once it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...gpu.formats.base import Cut, WeightFormat
from ...gpu.formats.dense import FLOAT32
from ...gpu.formats.int4 import GROUP_SIZES, Int4Format, group_within

PADDED_GROUP = min(GROUP_SIZES)  # a rank's share of a scattered group is padded to a multiple of this


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    format: WeightFormat  # its groups may have any size, and the last may be short
    inputs: int
    biased: bool
    ordered: bool = False  # its groups are scattered, so it is read with an `order`

    @property
    def group(self) -> int:
        return self.format.group_size or self.inputs

    def splits_scattered_groups(self, cut: Cut) -> bool:
        return self.ordered and len(cut.inputs) < self.inputs

    def format_of(self, cut: Cut) -> WeightFormat:
        if not self.format.group_size:
            return self.format
        return Int4Format(group) if (group := self.group_of(cut)) else FLOAT32

    def group_of(self, cut: Cut) -> int | None:
        """Of a part of a 4-bit matrix. None if the part is better expanded."""
        if not self.splits_scattered_groups(cut):
            return group_within(cut, math.gcd(self.group, max(GROUP_SIZES)))
        bits_per_row = 4 + (16 + 4) / PADDED_GROUP  # with the scales and zeros
        return PADDED_GROUP if self.rows_of(cut) * bits_per_row < len(cut.inputs) * 16 else None

    def rows_of(self, cut: Cut) -> int:
        """Of codes. A rank's share of each scattered group is padded, and room is left for the worst case.

        So every layer has the same shape, which is known before any order is read.
        """
        if not self.splits_scattered_groups(cut):
            return len(cut.inputs)
        groups = -(-self.inputs // self.group)
        worst = (len(cut.inputs) + groups * (PADDED_GROUP - 1)) // PADDED_GROUP * PADDED_GROUP
        return min(worst, groups * self.group)
