"""How one matrix of a checkpoint is quantized."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from ...gpu.formats.base import WeightFormat
from ...gpu.formats.dense import FLOAT32
from ...gpu.formats.fp4 import MXFP4, NVFP4
from ...gpu.formats.fp8 import RECORD_GROUP, Fp8Format
from ...gpu.formats.int4 import GROUP_SIZES, Int4Format
from ...gpu.formats.int8 import Int8Format
from ...gpu.formats.w8a8 import W8A8
from .stored_matrix import StoredMatrix

Kind = Literal["int4", "int8", "w8a8", "fp8", "nvfp4", "mxfp4"]  # only w8a8 has its activations quantized

FP4_GROUPS = {"nvfp4": NVFP4.group_size, "mxfp4": MXFP4.group_size}
LARGEST_GROUP = max(GROUP_SIZES)


@dataclass(frozen=True, slots=True)
class Scheme:
    kind: Kind
    packing: str  # the `quant_method` whose tensors it has
    group: int | None = None  # the inputs that share a scale; None if all do
    _: KW_ONLY
    rows: int | None = 1  # the outputs that share a scale; None if all do
    symmetric: bool = True
    act_order: bool = False  # a group's inputs are scattered
    zeros_less_one: bool = False  # as GPTQ's first version stores them

    def __str__(self) -> str:
        if self.kind in ("w8a8", *FP4_GROUPS):
            return self.kind.upper()
        name = "FP8" if self.kind == "fp8" else f"{self.bits}-bit"
        if self.rows != 1:
            return f"{name} in blocks of {self.rows} x {self.group}" if self.rows else f"{name} per tensor"
        groups = f"in groups of {self.group}" if self.group else "per channel"
        return f"{name} {groups}{' with act-order' * self.act_order}"

    @property
    def bits(self) -> int:
        return 4 if self.kind.endswith("4") else 8

    @property
    def format(self) -> WeightFormat:
        """A group that is too large for the kernels is read as several, each with a copy of its scale."""
        return self._in_groups_of(math.gcd(self.group or 0, LARGEST_GROUP))

    def stored(
        self, shape: tuple[int, int], biased: bool = False, *, fed_in_order: bool = False
    ) -> StoredMatrix:
        """Of a matrix of (outputs, inputs). If it is `fed_in_order`, its inputs come sorted by group."""
        outputs, inputs = shape
        group = self.group or -(-inputs // LARGEST_GROUP) * LARGEST_GROUP
        format, per_channel = self._in_groups_of(group), group >= inputs and self.kind not in FP4_GROUPS
        if self.kind == "int4" and self.packing == "compressed-tensors" and outputs % 8:
            format = Int8Format(group)  # our 4-bit words have eight outputs
        if self.kind == "fp8" and not per_channel and ((self.rows or 0) % 8 or group % RECORD_GROUP):
            format = FLOAT32  # the kernels' blocks have at least eight outputs
        return StoredMatrix(format, inputs, biased, self.act_order and not fed_in_order, per_channel)

    def _in_groups_of(self, group: int) -> WeightFormat:
        grouped = {"int4": Int4Format(group), "int8": Int8Format(group), "fp8": Fp8Format(group)}
        return {**grouped, "w8a8": W8A8, "nvfp4": NVFP4, "mxfp4": MXFP4}[self.kind]
