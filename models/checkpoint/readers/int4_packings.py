"""The three packings of 4-bit weights. Each gives the rows asked for in AWQ's packing, which is ours."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.nibbles import Words, pack_awq, to_awq, unpack, unpack_awq
from ..inventory import FLOATS, WORDS, Inventory
from ..quantization import Quantization
from ..stored_tensor import StoredTensor
from .base import Index

Shape = tuple[int, int, int]  # outputs, inputs and groups


class Packing(Protocol):
    scale_tensor: StoredTensor
    group_index: StoredTensor | None = None  # the group of each input

    def codes(self, rows: Index, inputs: range) -> Words:
        """[inputs][rows / 8]. The inputs start and stop at multiples of eight."""

    def zeros(self, rows: Index) -> Words:
        """[groups][rows / 8]"""

    def scales(self, rows: Index) -> NDArray[Any]:
        """[groups][rows]"""
        return self.scale_tensor.array()[:, rows]


class AwqPacking(Packing):
    def __init__(self, inventory: Inventory, name: str, shape: Shape, _: Quantization) -> None:
        outputs, inputs, groups = shape
        self._codes = inventory.take(f"{name}.qweight", WORDS, (inputs, outputs // 8))
        self._zeros = inventory.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        self.scale_tensor = inventory.take(f"{name}.scales", FLOATS, (groups, outputs))

    def codes(self, rows: Index, inputs: range) -> Words:
        return _columns(_words(self._codes)[inputs.start : inputs.stop], rows)

    def zeros(self, rows: Index) -> Words:
        return _columns(_words(self._zeros), rows)


class GptqPacking(Packing):
    """Codes are packed along the inputs and zeros along the outputs, both in natural order."""

    def __init__(self, inventory: Inventory, name: str, shape: Shape, how: Quantization) -> None:
        outputs, inputs, groups = shape
        self._codes = inventory.take(f"{name}.qweight", WORDS, (inputs // 8, outputs))
        self._zeros = inventory.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        self.scale_tensor = inventory.take(f"{name}.scales", FLOATS, (groups, outputs))
        self.group_index = _take_group_index(inventory, f"{name}.g_idx", inputs, how)
        # Added to whole words: where a zero was 0, the writer borrowed from the next nibble.
        self._offset = np.uint32(0x11111111 * how.zeros_less_one)

    def codes(self, rows: Index, inputs: range) -> Words:
        return to_awq(_words(self._codes)[inputs.start // 8 : inputs.stop // 8, rows])

    def zeros(self, rows: Index) -> Words:
        return pack_awq(unpack(_words(self._zeros) + self._offset)[:, rows])


class CompressedTensorsPacking(Packing):
    """GPTQ's tensors, transposed. A symmetric matrix stores no zeros: they are all 8."""

    def __init__(self, inventory: Inventory, name: str, shape: Shape, how: Quantization) -> None:
        outputs, inputs, groups = shape
        self._codes = inventory.take(f"{name}.weight_packed", WORDS, (outputs, inputs // 8))
        self.scale_tensor = inventory.take(f"{name}.weight_scale", FLOATS, (outputs, groups))
        self.group_index = _take_group_index(inventory, f"{name}.weight_g_idx", inputs, how)
        zeros = f"{name}.weight_zero_point"
        self._zeros = None if how.symmetric else inventory.take(zeros, WORDS, (outputs // 8, groups))
        if f"{name}.weight_shape" in inventory:
            inventory.take(f"{name}.weight_shape", ("I64", "I32"), (2,))

    def codes(self, rows: Index, inputs: range) -> Words:
        return to_awq(_words(self._codes)[rows, inputs.start // 8 : inputs.stop // 8].T)

    def zeros(self, rows: Index) -> Words:
        if self._zeros is None:
            groups, outputs = self.scales(rows).shape
            return np.full((groups, outputs // 8), 0x88888888, np.uint32)
        return pack_awq(unpack(_words(self._zeros).T)[:, rows])

    def scales(self, rows: Index) -> NDArray[Any]:
        return self.scale_tensor.array()[rows].T


def _take_group_index(inventory: Inventory, name: str, inputs: int, how: Quantization) -> StoredTensor | None:
    return inventory.take(name, ("I32", "I64"), (inputs,)) if how.act_order or name in inventory else None


def _words(tensor: StoredTensor) -> Words:
    return tensor.array().view(np.uint32)


def _columns(words: Words, rows: Index) -> Words:
    """Whole words where the outputs come in runs of eight, as they do unless RoPE reorders them."""
    if isinstance(rows, slice):
        return words[:, rows.start // 8 : rows.stop // 8]
    runs = rows[::8] // 8
    if np.array_equal(rows.reshape(-1, 8), 8 * runs[:, None] + np.arange(8)):
        return words.take(runs, axis=1)
    first, stop = rows.min() // 8, rows.max() // 8 + 1
    return pack_awq(unpack_awq(words[:, first:stop]).take(rows - 8 * first, axis=1))
