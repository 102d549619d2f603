"""What FP8, FP4 and INT8 weights share: rows of codes, with scales for groups of inputs.

A checkpoint's scales may lie far outside float16's range. So each is loaded as two factors. The output
channel's stays in float32 and multiplies the finished sum. The group's is relative to that, and is chosen so
that the channel's largest weights come near the top of float16.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from .base import STAGING_PADDING, STRIP, Cut, Floats, RecordPiece, Weight, WeightFormat
from .dense import as_dense

LARGEST_RELATIVE = 128  # of the scales of 8-bit codes: 448 times it is still finite in float16
CODE_BYTES = 1024  # with which every record of these formats begins


@dataclass(frozen=True, slots=True)
class ScaledWeight(Weight):
    """weight = the code's value * its group's scale"""

    codes: NDArray[Any]  # [outputs][inputs / CODES_PER_BYTE] bytes
    scales: NDArray[Any]  # [outputs][groups]
    group: int | None  # a multiple of SMALLEST_GROUP, or None for all the inputs. The last may be short.

    CODES_PER_BYTE: ClassVar[int] = 1
    SMALLEST_GROUP: ClassVar[int] = 32

    @property
    def data(self) -> NDArray[Any]:
        return self.codes

    @property
    def inputs(self) -> int:
        return int(self.codes.shape[1]) * self.CODES_PER_BYTE

    @abstractmethod
    def code_values(self) -> NDArray[Any]:
        """[outputs][inputs]"""

    def scale_values(self) -> Floats:
        return self.scales.astype(np.float32, copy=False)

    def channel_scales(self) -> Floats:
        """From a row's only scale, or else a power of two, by which the relative scales lose no bits."""
        scales = self.scale_values()
        if scales.shape[1] == 1:
            return scales[:, 0] / np.float32(LARGEST_RELATIVE)
        exponents = np.frexp(np.abs(scales).max(axis=1))[1]
        channels: Floats = np.ldexp(np.float32(1 / LARGEST_RELATIVE), np.maximum(exponents, -119))  # normal
        return channels

    def relative_scales(self) -> Floats:
        if self.scales.shape[1] == 1:  # it may be zero
            return np.full(self.scales.shape, LARGEST_RELATIVE, np.float32)
        return self.scale_values() / self.channel_scales()[:, None]

    def regrouped(self, values: NDArray[Any], group: int) -> NDArray[Any]:
        """From a value for each of its own groups to one for each smaller `group`."""
        groups = -(-self.inputs // group)
        if self.group is None:
            return np.broadcast_to(values, (len(values), groups))
        return values if self.group == group else values.repeat(self.group // group, axis=1)[:, :groups]

    def cut(self, cut: Cut) -> Weight:
        """Views, unless the cut begins within a group. That makes smaller groups, or else a dense matrix."""
        (rows, inputs), group = cut.slices, self.group
        groups: slice | NDArray[np.intp] = slice(None)
        if self.group and (group := math.gcd(self.group, inputs.start)) == self.group:
            groups = slice(inputs.start // group, -(-inputs.stop // group))
        elif self.group:
            groups = np.arange(inputs.start, inputs.stop, group) // self.group
        part = replace(
            self._of_groups(rows, groups),
            codes=self.codes[rows, inputs.start // self.CODES_PER_BYTE : inputs.stop // self.CODES_PER_BYTE],
            group=group,
            bias=self._bias_of(rows),
            order=None if self.order is None else self.order[inputs],
        )
        return as_dense(part) if group and group % self.SMALLEST_GROUP else part

    def _of_groups(self, rows: slice, groups: Any) -> Self:
        return replace(self, scales=self.scales[rows, groups])

    def dequantize(self) -> NDArray[Any]:
        values: Floats = self.code_values() * self.regrouped(self.scale_values(), 1)
        if self.order is not None:  # columns of zeros may pad it, so an input can come up more than once
            columns, values = values, np.zeros((self.outputs, int(self.order.max()) + 1), np.float32)
            np.add.at(values.T, self.order, columns.T)
        return values


class ScaledFormat(WeightFormat):
    """A record is CODE_BYTES of codes, which a kernel puts in order, and a tail, which is made here."""

    dequantizes = has_channel_scales = True
    repack_kernel = "gemm/formats/repack_scaled"

    @property
    def repack_macros(self) -> dict[str, int | str]:
        return self.macros

    def channel_scales(self, parts: Sequence[ScaledWeight]) -> Floats:
        return np.concatenate([part.channel_scales() for part in parts])

    @abstractmethod
    def record_rows(self, weight: Any, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
        """The codes, and then each array that `tails` takes. All have a row for each output."""

    @abstractmethod
    def tails(self, name: str, *arrays: NDArray[Any]) -> NDArray[np.uint8]:
        """[strips][records][bytes], of a matrix's rows in their final order."""

    def record_pieces(
        self, parts: Sequence[ScaledWeight], gated: bool, dtype: np.dtype[Any], staging_bytes: int
    ) -> Iterator[RecordPiece]:
        """Whole strips at a time."""
        records = -(-parts[0].inputs // self.record_inputs)
        step = (staging_bytes - STAGING_PADDING) // (records * self.record_bytes) * STRIP
        for start in range(0, sum(part.outputs for part in parts), step):
            rows = [self.record_rows(piece, dtype) for piece in _pieces(parts, gated, start, start + step)]
            codes, *others = zip(*rows, strict=True)
            tails = self.tails(parts[0].name, *(_joined(arrays, gated) for arrays in others))
            sides = codes if gated else [_joined(codes, gated)]  # side by side, they need no copy
            arrays = {
                "codes": [each.view(np.uint8) for each in sides],
                "tails": [tails.reshape(len(tails), -1)],
            }
            sizes = {"inputs": parts[0].inputs, "outputs": sum(map(len, codes))}
            yield RecordPiece((len(tails), records), arrays, sizes, start // STRIP)


def by_record(values: NDArray[Any], per_record: int, channels: int = STRIP) -> NDArray[np.uint8]:
    """From [strips * channels][records * per_record] to the bytes of [strips][records][per_record][channels].

    Either side may be short, and is padded with zeros.
    """
    strips, records = -(-len(values) // channels), -(-values.shape[1] // per_record)
    padded = np.zeros((strips * channels, records * per_record), values.dtype)
    padded[: len(values), : values.shape[1]] = values
    turned = np.ascontiguousarray(padded.reshape(strips, channels, -1).swapaxes(1, 2))
    return turned.reshape(strips, records, -1).view(np.uint8)


def _pieces(parts: Sequence[Weight], gated: bool, start: int, stop: int) -> Iterator[Weight]:
    """What each part has of rows [start, stop) of the whole."""
    for part in parts:
        own = slice(start // 2, stop // 2) if gated else slice(max(start, 0), max(stop, 0))
        if rows := range(part.outputs)[own]:
            yield part.cut(Cut(rows, range(part.inputs)))
        if not gated:
            start, stop = start - part.outputs, stop - part.outputs


def _joined(arrays: Sequence[NDArray[Any]], gated: bool) -> NDArray[Any]:
    """A gate's row comes just before its up's."""
    if gated:
        return np.stack(arrays, axis=1).reshape(-1, arrays[0].shape[1])
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
