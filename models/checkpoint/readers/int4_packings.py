"""The three packings of 4-bit weights. Each gives the rows asked for in AWQ's packing, which is ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.nibbles import Words, pack_awq, to_awq, unpack, unpack_awq
from ..inventory import FLOATS, WORDS, Inventory
from ..scheme import Scheme
from ..stored_tensor import StoredTensor
from .act_order import take_group_index
from .base import Index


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
    def __init__(self, inventory: Inventory, name: str, codes: StoredTensor, _: Scheme, groups: int) -> None:
        self._codes, outputs = codes, 8 * codes.shape[1]
        self._zeros = inventory.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        self.scale_tensor = inventory.take(f"{name}.scales", FLOATS, (groups, outputs))

    def codes(self, rows: Index, inputs: range) -> Words:
        return _columns(_words(self._codes)[inputs.start : inputs.stop], rows)

    def zeros(self, rows: Index) -> Words:
        return _columns(_words(self._zeros), rows)


class GptqPacking(Packing):
    """Codes are packed along the inputs and zeros along the outputs, both in natural order."""

    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, groups: int
    ) -> None:
        self._codes, (words, outputs) = codes, codes.shape
        self._zeros = inventory.take(f"{name}.qzeros", WORDS, (groups, outputs // 8))
        self.scale_tensor = inventory.take(f"{name}.scales", FLOATS, (groups, outputs))
        self.group_index = take_group_index(inventory, name, 8 * words, how)
        self._how = how

    def codes(self, rows: Index, inputs: range) -> Words:
        return to_awq(_words(self._codes)[inputs.start // 8 : inputs.stop // 8, rows])

    def zeros(self, rows: Index) -> Words:
        return pack_awq(unpack(gptq_zeros(self._zeros, self._how))[:, rows])


class CompressedTensorsPacking(Packing):
    """GPTQ's tensors, transposed. A symmetric matrix stores no zeros: they are all 8."""

    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, groups: int
    ) -> None:
        self._codes, (outputs, words) = codes, codes.shape
        self.scale_tensor = inventory.take(f"{name}.weight_scale", FLOATS, (outputs, groups))
        self.group_index = take_group_index(inventory, name, 8 * words, how)
        zeros = f"{name}.weight_zero_point"
        self._zeros = None if how.symmetric else inventory.take(zeros, WORDS, (outputs // 8, groups))

    def codes(self, rows: Index, inputs: range) -> Words:
        return to_awq(_words(self._codes)[rows, inputs.start // 8 : inputs.stop // 8].T)

    def zeros(self, rows: Index) -> Words:
        if self._zeros is None:
            groups, outputs = self.scales(rows).shape
            return np.full((groups, outputs // 8), 0x88888888, np.uint32)
        return pack_awq(unpack(_words(self._zeros).T)[:, rows])

    def scales(self, rows: Index) -> NDArray[Any]:
        return self.scale_tensor.array()[rows].T


PACKINGS: dict[str, Callable[[Inventory, str, StoredTensor, Scheme, int], Packing]] = {
    "awq": AwqPacking,
    "gptq": GptqPacking,
    "compressed-tensors": CompressedTensorsPacking,
}


def gptq_zeros(tensor: StoredTensor, how: Scheme) -> Words:
    """[groups][words]. Symmetric ones show whether they are stored less one, which configs can misstate.

    The one is added to whole words: where a zero was 0, the writer borrowed from the next.
    """
    words, ones = _words(tensor), np.uint32(0xFFFFFFFF // (2**how.bits - 1))
    middle = ones << np.uint32(how.bits - 1)
    if how.symmetric and words[0, 0] in (middle, middle - ones) and (words == words[0, 0]).all():
        return np.full_like(words, middle)
    return words + ones if how.zeros_less_one else words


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
