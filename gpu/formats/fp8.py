"""FP8 E4M3 weights (Micikevicius et al., 2022), with a scale for each block, each output or the tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from .base import STRIP, Cut, Floats, Weight, blank, overlapping_rows
from .dense import as_dense
from .scaled import CODE_BYTES, ScaledFormat, ScaledWeight, by_record

E4M3: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
FINITE_CODES = np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8)
CODE_DEVIATION = 100.0  # of a uniform code's value
RECORD_GROUP = 32  # the inputs that share a scale on CUDA, whatever the block


@dataclass(frozen=True, slots=True)
class Fp8Weight(ScaledWeight):
    """Codes are uint8, and never NaN. With several groups, each run of eight outputs shares its scales."""

    @property
    def format(self) -> Fp8Format:
        return Fp8Format(math.gcd(self.group or 0, 128))

    def cut(self, cut: Cut) -> Weight:
        """The last rank's share of an odd vocabulary may begin within a run of eight."""
        part = ScaledWeight.cut(self, cut)
        return as_dense(part) if self.group and cut.outputs.start % 8 else part

    def code_values(self) -> Floats:
        values: Floats = E4M3[self.codes]
        return values


@dataclass(frozen=True)
class Fp8Format(ScaledFormat):
    group_size: int = 128  # 32, 64 or 128. Only the CPU's strips differ by it.

    name = "fp8"
    record_inputs, input_bytes, record_bytes = 64, 128, CODE_BYTES + 16

    def __str__(self) -> str:
        return "FP8 weights"

    def blank(self, name: str, outputs: int, inputs: int) -> Fp8Weight:
        scales = blank((outputs, -(-inputs // self.group_size)), np.float32)
        return Fp8Weight(name, blank((outputs, inputs), np.uint8), scales, self.group_size)

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Fp8Weight:
        blocks = rng.uniform(0.3, 1.5, (-(-outputs // 8), -(-inputs // self.group_size)))
        scales = (blocks / (CODE_DEVIATION * inputs**0.5)).astype(np.float32).repeat(8, axis=0)[:outputs]
        return Fp8Weight(name, rng.choice(FINITE_CODES, (outputs, inputs)), scales, self.group_size)

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Fp8Weight:
        codes = overlapping_rows(rng.choice(FINITE_CODES, outputs + inputs), inputs)
        scale = np.float32(1 / (CODE_DEVIATION * inputs**0.5))
        scales = np.broadcast_to(scale, (outputs, -(-inputs // self.group_size)))
        return Fp8Weight(name, codes, scales, self.group_size)

    @property
    def on_cuda(self) -> Fp8Format:
        return FP8

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/fp8.cuh"}

    def record_rows(self, weight: Fp8Weight, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """A scale also makes up for the exponent's bias, which is 7 in a code and more in `dtype`."""
        rebias = np.float32(2.0 ** ((15 if dtype == np.float16 else 127) - 7))
        scales = (weight.relative_scales() * rebias).astype(dtype).view(np.uint16)
        return [weight.codes, weight.regrouped(scales, RECORD_GROUP)]

    def tails(self, name: str, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        """A run of eight channels has a scale for its even ones, and one for its odd ones."""
        (scales,), channels = arrays, np.arange(len(arrays[0]))
        if not np.array_equal(scales, scales[channels // 8 * 8 + channels % 2]):
            raise NybbleError(f"{name} has FP8 blocks that do not begin at multiples of 8 outputs")
        return by_record(scales[channels % 8 < 2], self.record_inputs // RECORD_GROUP, STRIP // 4)

    def strip_bytes(self, inputs: int) -> float:
        return -(-inputs // self.group_size) * (self.group_size + 4)

    def strip_sources(self, weight: Fp8Weight) -> list[NDArray[Any]]:
        return [weight.codes, weight.regrouped(weight.scale_values(), self.group_size)]


FP8 = Fp8Format()
