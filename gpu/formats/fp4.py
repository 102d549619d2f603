"""FP4 E2M1 weights: NVFP4, and MXFP4 (Rouhani et al., 2023). They differ in their groups and their scales.

The kernels take both kinds of scale as E5M3, a byte that is the top of a float16 with no sign:

    weight = code * 2^-14 * float16(byte << 7) * the channel's scale
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .base import Floats, blank, overlapping_rows
from .fp8 import E4M3
from .scaled import CODE_BYTES, ScaledFormat, ScaledWeight, by_record

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
CODE_PAIRS = np.concatenate([E2M1, -E2M1])[np.arange(256)[:, None] >> [0, 4] & 15]  # the two values of a byte
CODE_DEVIATION = 2.93  # of a uniform code's value
E4M3_AS_E5M3 = ((np.abs(E4M3) * 2**7).astype(np.float16).view(np.uint16) >> 7).astype(np.uint8)  # times 2^7
E5M3_TOP = 30  # the exponent of 2^15
CPU_BLOCK = 32  # a strip's inputs are padded to a multiple of this

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Fp4Weight(ScaledWeight):
    """Codes and scales are uint8. A byte's low nibble comes first, and a nibble's top bit is its sign."""

    CODES_PER_BYTE: ClassVar[int] = 2
    SMALLEST_GROUP: ClassVar[int] = 16

    @property
    def format(self) -> Fp4Format:
        return MXFP4 if self.group == MXFP4.group_size else NVFP4

    def code_values(self) -> Floats:
        values: Floats = CODE_PAIRS.take(self.codes, axis=0).reshape(self.outputs, self.inputs)
        return values

    @abstractmethod
    def e5m3_scales(self) -> Bytes: ...


@dataclass(frozen=True, slots=True)
class Nvfp4Weight(Fp4Weight):
    """Groups of 16. A scale is an E4M3 code, neither negative nor NaN, times `global_scale`."""

    global_scale: float

    def scale_values(self) -> Floats:
        scales: Floats = E4M3[self.scales] * np.float32(self.global_scale)
        return scales

    def channel_scales(self) -> Floats:
        return np.full(self.outputs, self.global_scale * 2**7, np.float32)

    def e5m3_scales(self) -> Bytes:
        return E4M3_AS_E5M3.take(self.scales)


@dataclass(frozen=True, slots=True)
class Mxfp4Weight(Fp4Weight):
    """Groups of 32. A scale is an E8M0 code, 2^(code - 127), and never 255, which is NaN."""

    def scale_values(self) -> Floats:
        return _power_of_two(self.scales, -127)

    def channel_scales(self) -> Floats:
        return _power_of_two(self.scales.max(axis=1), -127 - 1)

    def e5m3_scales(self) -> Bytes:
        """A group under 2^-29 of its row's largest becomes zeros. A sum in float32 would lose it too."""
        below = self.scales.max(axis=1, keepdims=True) - self.scales
        scales: Bytes = (E5M3_TOP - np.minimum(below, E5M3_TOP)) << 3
        return scales


@dataclass(frozen=True)
class Fp4Format(ScaledFormat):
    group_size: int = 16  # MXFP4 that is cut within a group has NVFP4's layout

    name = "fp4"
    record_inputs, input_bytes = 128, 256

    def __str__(self) -> str:
        return "NVFP4 weights" if self == NVFP4 else "MXFP4 weights"

    def _weight(self, name: str, codes: Bytes, steps: Bytes) -> Fp4Weight:
        """Scales rise with `steps`, from 0 to 15, and about preserve the variance of the input."""
        scale = 1 / (CODE_DEVIATION * (2 * codes.shape[1]) ** 0.5)
        if self == NVFP4:
            return Nvfp4Weight(name, codes, steps + np.uint8(0x68), self.group_size, scale / 145)
        return Mxfp4Weight(name, codes, steps // 8 + np.uint8(round(126.3 + np.log2(scale))), self.group_size)

    def blank(self, name: str, outputs: int, inputs: int) -> Fp4Weight:
        codes, scales = (blank((outputs, -(-inputs // size)), np.uint8) for size in (2, self.group_size))
        return Mxfp4Weight(name, codes, scales, self.group_size)

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Fp4Weight:
        steps = rng.integers(16, size=(outputs, -(-inputs // self.group_size)), dtype=np.uint8)
        return self._weight(name, rng.integers(256, size=(outputs, inputs // 2), dtype=np.uint8), steps)

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Fp4Weight:
        codes = overlapping_rows(rng.integers(256, size=outputs + inputs // 2, dtype=np.uint8), inputs // 2)
        row = self._weight(name, codes, rng.integers(16, size=-(-inputs // self.group_size), dtype=np.uint8))
        return replace(row, scales=np.broadcast_to(row.scales, (outputs, len(row.scales))))

    @property
    def record_bytes(self) -> int:
        """16 bytes of scales for each group."""
        return CODE_BYTES + 16 * (self.record_inputs // self.group_size)

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/fp4.cuh", "GROUP_SIZE": self.group_size}

    def record_rows(self, weight: Fp4Weight, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """In bfloat16 no byte stands for zero, so a group with that scale gets codes of zero too."""
        codes, scales = weight.codes, weight.e5m3_scales()
        return [codes if scales.all() else codes * weight.regrouped(scales > 0, 2), scales]

    def tails(self, name: str, *arrays: NDArray[Any]) -> Bytes:
        """A word has four groups of one channel."""
        (scales,) = arrays
        words = np.zeros((len(scales), -(-scales.shape[1] // 4)), np.uint32)
        words.view(np.uint8)[:, : scales.shape[1]] = scales
        return by_record(words, self.record_inputs // self.group_size // 4)

    def strip_bytes(self, inputs: int) -> float:
        return 4 + -(-inputs // CPU_BLOCK) * (CPU_BLOCK // 2 + CPU_BLOCK // self.group_size)

    def strip_sources(self, weight: Fp4Weight) -> list[NDArray[Any]]:
        return [weight.codes, weight.e5m3_scales(), weight.channel_scales()[:, None]]


NVFP4, MXFP4 = Fp4Format(16), Fp4Format(32)


def _power_of_two(exponents: Bytes, offset: int) -> Floats:
    powers: Floats = np.ldexp(np.float32(1), exponents.astype(np.int32) + offset)
    return powers
