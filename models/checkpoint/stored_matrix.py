"""How a checkpoint holds a matrix, and so the shape and format that a part of it has once it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...gpu.formats.base import Cut, Weight, WeightFormat
from ...gpu.formats.dense import FLOAT32
from ...gpu.formats.int4 import GROUP_SIZES, Int4Format, group_within
from ...gpu.formats.scaled import ScaledFormat, ScaledWeight

PADDED_GROUP = min(GROUP_SIZES)  # a rank's share of a scattered group is padded to a multiple of this


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    format: WeightFormat  # its groups may have any size, and the last may be short
    inputs: int
    biased: bool
    ordered: bool = False  # its groups are scattered, so it is read with an `order`
    per_channel: bool = False  # one group has all the inputs

    @property
    def group(self) -> int:
        return self.format.group_size or self.inputs

    def splits_scattered_groups(self, cut: Cut) -> bool:
        return self.ordered and len(cut.inputs) < self.inputs

    def format_of(self, cut: Cut) -> WeightFormat:
        if isinstance(self.format, Int4Format):
            return Int4Format(group) if (group := self.group_of(cut)) else FLOAT32
        if not isinstance(self.format, ScaledFormat):
            return self.format
        row = self.in_own_groups(self.format.blank("", 1, self.inputs)).cut(Cut(range(1), cut.inputs))
        return FLOAT32 if self.splits_scattered_groups(cut) else row.format

    def in_own_groups(self, weight: Weight) -> Weight:
        """One that `format` has made, as a reader would give it. A channel's group can be cut anywhere."""
        return (
            replace(weight, group=None) if self.per_channel and isinstance(weight, ScaledWeight) else weight
        )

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
