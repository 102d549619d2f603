"""W4A16: 4-bit weights with a scale and a zero point for each group of inputs, as AWQ and GPTQ make them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import STAGING_PADDING, STRIP, Cut, RecordPiece, Weight, WeightFormat, blank, overlapping_rows
from .dense import as_dense
from .nibbles import unpack_awq

GROUP_SIZES = (32, 64, 128)  # that the kernels take
CODE_DEVIATION = 4.64  # of a uniform code less a zero of 7 or 8


@dataclass(frozen=True, slots=True)
class Int4Weight(Weight):
    """weight = (code - zero) * scale, in AWQ's GEMM packing.

    Nibbles 0 to 7 of a word hold outputs 0, 2, 4, 6, 1, 3, 5, 7 of a run of eight.
    """

    codes: NDArray[np.uint32]  # [inputs][outputs / 8]
    zeros: NDArray[np.uint32]  # [inputs / group][outputs / 8]
    scales: NDArray[np.float16]  # [inputs / group][outputs]

    @property
    def format(self) -> Int4Format:
        return Int4Format(self.group)

    @property
    def data(self) -> NDArray[Any]:
        return self.codes

    @property
    def outputs(self) -> int:
        return int(self.scales.shape[1])

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[0])

    @property
    def group(self) -> int:
        return self.inputs // len(self.scales)

    def cut(self, cut: Cut) -> Weight:
        """Views, unless the cut splits a group: each piece of that gets a copy of its zeros and scales."""
        (outputs, inputs), group = cut.slices, group_within(cut, self.group)
        words = slice(outputs.start // 8, outputs.stop // 8)
        groups = (
            slice(inputs.start // group, inputs.stop // group)
            if group == self.group
            else np.arange(inputs.start, inputs.stop, group or 8) // self.group
        )
        arrays = self.codes[inputs, words], self.zeros[groups, words], self.scales[groups, outputs]
        order = None if self.order is None else self.order[inputs]
        part = Int4Weight(self.name, *arrays, bias=self._bias_of(outputs), order=order)
        return part if group else as_dense(part)

    def dequantize(self) -> NDArray[Any]:
        codes = unpack_awq(self.codes).reshape(len(self.scales), self.group, self.outputs)
        zeros, scales = unpack_awq(self.zeros)[:, None], self.scales[:, None].astype(np.float32)
        values: NDArray[Any] = ((codes.view(np.int8) - zeros.view(np.int8)) * scales).reshape(
            self.inputs, self.outputs
        )
        if self.order is not None:  # rows of zeros may pad it, so an input can come up more than once
            rows, values = values, np.zeros((int(self.order.max()) + 1, self.outputs), np.float32)
            np.add.at(values, self.order, rows)
        return values.T


@dataclass(frozen=True)
class Int4Format(WeightFormat):
    group_size: int = 128

    name = "int4"
    dequantizes = scales_sums = has_wgmma = True
    record_inputs, input_bytes = 128, 256
    repack_kernel = "gemm/formats/repack_int4"

    def __str__(self) -> str:
        return f"4-bit weights in groups of {self.group_size}"

    def blank(self, name: str, outputs: int, inputs: int) -> Int4Weight:
        groups = inputs // self.group_size
        codes, zeros = (blank((rows, outputs // 8), np.uint32) for rows in (inputs, groups))
        return Int4Weight(name, codes, zeros, blank((groups, outputs), np.float16))

    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int4Weight:
        groups = inputs // self.group_size
        codes, zeros = (_random_words(rng, rows, outputs // 8) for rows in (inputs, groups))
        scales = rng.uniform(0.05, 0.25, (groups, outputs)) / inputs**0.5
        return Int4Weight(name, codes, zeros, scales.astype(np.float16))

    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Int4Weight:
        groups, words = inputs // self.group_size, outputs // 8
        codes = overlapping_rows(_random_words(rng, inputs + words), words)
        zeros = overlapping_rows(0x77777777 + (_random_words(rng, groups + words) & 0x11111111), words)
        scales = rng.uniform(0.8, 1.2, groups + outputs) / (CODE_DEVIATION * inputs**0.5)
        return Int4Weight(name, codes, zeros, overlapping_rows(scales.astype(np.float16), outputs))

    def product_error(self, activation_error: float, *, cpu_kernels: bool) -> float:
        """The CPU's kernels take inputs in 8 bits with a scale for each 32, which is about like bfloat16."""
        return 2.0**-8 if cpu_kernels else activation_error

    @property
    def record_bytes(self) -> int:
        """1,024 bytes of codes, then 32 of scales and 8 of zeros for each group, padded to 16."""
        return 1024 + -(-40 * (self.record_inputs // self.group_size) // 16) * 16

    @property
    def macros(self) -> dict[str, int | str]:
        return {"FORMAT": "gemm/formats/int4.cuh", **self.repack_macros}

    @property
    def repack_macros(self) -> dict[str, int | str]:
        return {"GROUP_SIZE": self.group_size}

    def min_piece_records(self, strips: int, records: int) -> int:
        return strips

    def record_pieces(
        self, parts: Sequence[Int4Weight], gated: bool, dtype: np.dtype[Any], staging_bytes: int
    ) -> Iterator[RecordPiece]:
        """Some records of every strip at a time, as AWQ's rows are inputs."""
        outputs, size = sum(part.outputs for part in parts), self.record_inputs
        strips, records = -(-outputs // STRIP), -(-parts[0].inputs // size)
        step = (staging_bytes - STAGING_PADDING) // (strips * self.record_bytes)
        for first in range(0, records, step):
            start, stop = first * size, min((first + step) * size, parts[0].inputs)
            groups = slice(start // self.group_size, stop // self.group_size)
            arrays: dict[str, list[NDArray[Any]]] = {
                "codes": [part.codes[start:stop] for part in parts],
                "zeros": [part.zeros[groups] for part in parts],
                "scales": [part.scales[groups] for part in parts],
            }
            sizes = {"inputs": stop - start, "outputs": outputs, "first_record": first, "records": records}
            yield RecordPiece((strips, -(-(stop - start) // size)), arrays, {**sizes, "gated": gated})

    def strip_bytes(self, inputs: int) -> float:
        return inputs // self.group_size * (self.group_size / 2 + 2.5)

    def strip_sources(self, weight: Int4Weight) -> list[NDArray[Any]]:
        return [weight.codes, weight.scales, weight.zeros]


def group_within(cut: Cut, group: int | None) -> int | None:
    """A cut through groups makes smaller ones. None if they would be too small to stay in 4 bits."""
    smaller = math.gcd(group, cut.inputs.start, cut.inputs.stop) if group else None
    return smaller if smaller in GROUP_SIZES else None


def _random_words(rng: np.random.Generator, *shape: int) -> NDArray[np.uint32]:
    return rng.integers(1 << 32, size=shape, dtype=np.uint32)
