"""W8A16: 8-bit integer weights, with a scale and a zero point for each group of inputs or for each output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .base import blank, overlapping_rows
from .int4 import Int4Format
from .scaled import CODE_BYTES, ScaledFormat, ScaledWeight, by_record
from .w8a8 import CODE_DEVIATION


@dataclass(frozen=True, slots=True)
class Int8Weight(ScaledWeight):
    """weight = (code - zero) * scale. Codes and zeros are int8, and scales are floats of any sign."""

    zeros: NDArray[np.int8]  # [outputs][groups]

    @property
    def format(self) -> Int8Format:
        if self.group is None and self.inputs % self.SMALLEST_GROUP == 0:
            return CHANNEL_INT8
        return Int8Format(math.gcd(self.group or 0, 128))

    def code_values(self) -> NDArray[np.int16]:
        values: NDArray[np.int16] = np.subtract(self.codes, self.regrouped(self.zeros, 1), dtype=np.int16)
        return values

    def _of_groups(self, rows: slice, groups: Any) -> Self:
        return replace(self, scales=self.scales[rows, groups], zeros=self.zeros[rows, groups])


@dataclass(frozen=True)
class Int8Format(ScaledFormat):
    group_size: int = 128  # 32, 64 or 128. On CUDA, each record of a larger group has a copy of its scale.

    name, scales_sums = "int8", True
    record_inputs, input_bytes = 64, 128

    def __str__(self) -> str:
        return f"8-bit weights in groups of {self.group_size}"

    def blank(self, name: str, outputs: int, inputs: int) -> Int8Weight:
        groups = outputs, -(-inputs // self.group_size)
        codes, scales = blank((outputs, inputs), np.int8), blank(groups, np.float16)
        return Int8Weight(name, codes, scales, self.group_size, blank(groups, np.int8))

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int8Weight:
        groups = outputs, -(-inputs // self.group_size)
        codes, zeros = (rng.integers(-128, 128, shape, np.int8) for shape in ((outputs, inputs), groups))
        scales = (rng.uniform(0.003, 0.015, groups) / inputs**0.5).astype(np.float16)
        return Int8Weight(name, codes, scales, self.group_size, zeros)

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int8Weight:
        groups = -(-inputs // self.group_size)
        codes = overlapping_rows(rng.integers(-127, 128, outputs + inputs, np.int8), inputs)
        run = rng.uniform(0.8, 1.2, outputs + groups) / (CODE_DEVIATION * inputs**0.5)
        scales = overlapping_rows(run.astype(np.float16), groups)
        return Int8Weight(name, codes, scales, self.group_size, blank(scales.shape, np.int8))

    @property
    def on_cuda(self) -> Int8Format:
        return Int8Format(min(self.group_size, self.record_inputs))

    @property
    def record_bytes(self) -> int:
        """32 bytes of scales and 16 of zeros for each group."""
        return CODE_BYTES + 48 * (self.record_inputs // self.on_cuda.group_size)

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/int8.cuh", "GROUP_SIZE": self.on_cuda.group_size}

    def record_rows(self, weight: Int8Weight, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        terms = weight.relative_scales().astype(np.float16), weight.zeros
        return [weight.codes, *(weight.regrouped(each, self.group_size) for each in terms)]

    def tails(self, name: str, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        return np.concatenate([by_record(each, self.record_inputs // self.group_size) for each in arrays], 2)

    def strip_bytes(self, inputs: int) -> float:
        return -(-inputs // self.group_size) * (self.group_size + 5)

    def strip_sources(self, weight: Int8Weight) -> list[NDArray[Any]]:
        terms = weight.scale_values(), weight.zeros
        return [weight.codes, *(weight.regrouped(each, self.group_size) for each in terms)]


@dataclass(frozen=True)
class ChannelInt8Format(Int8Format):
    """One scale and zero for each output. The CPU can then multiply integers. To CUDA it is any other."""

    name = "channel_int8"

    def __str__(self) -> str:
        return "8-bit weights per channel"

    def blank(self, name: str, outputs: int, inputs: int) -> Int8Weight:
        return _per_channel(super().blank(name, outputs, inputs))

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int8Weight:
        return _per_channel(super().random(rng, name, outputs, inputs))

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int8Weight:
        return _per_channel(super().random_compact(rng, name, outputs, inputs))

    def product_error(self, activation_error: float, *, cpu_kernels: bool) -> float:
        """The CPU's kernels round the inputs as they do for 4-bit weights."""
        return Int4Format().product_error(activation_error, cpu_kernels=cpu_kernels)

    def strip_bytes(self, inputs: int) -> float:
        return inputs + 8

    def strip_sources(self, weight: Int8Weight) -> list[NDArray[Any]]:
        return [weight.codes, weight.scale_values(), weight.zeros]


CHANNEL_INT8 = ChannelInt8Format()


def _per_channel(weight: Int8Weight) -> Int8Weight:
    return replace(weight, scales=weight.scales[:, :1], zeros=weight.zeros[:, :1], group=None)
