"""A W8A16 matrix, from GPTQ or compressed-tensors. Both pack unsigned codes into words, the lowest first.

The tensors of one are those of the other, transposed. A 4-bit matrix is read here too, a code to a byte, if
its outputs do not fill the words of AWQ's packing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.base import Cut, Weight, blank, release_pages
from ....gpu.formats.dense import as_dense
from ....gpu.formats.int8 import Int8Weight
from ....gpu.formats.nibbles import unpack
from ..inventory import FLOATS, WORDS, Inventory
from ..scheme import Scheme
from ..stored_matrix import StoredMatrix
from ..stored_tensor import StoredTensor
from .act_order import sorted_inputs, take_group_index
from .base import Codes, Index, MatrixReader, finite, with_inputs
from .int4_packings import gptq_zeros


class Int8Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, stored: StoredMatrix
    ) -> None:
        self.stored, self._name, self._codes, self._how = stored, name, codes, how
        self._gptq = how.packing == "gptq"
        outputs, groups = codes.shape[self._gptq], -(-stored.inputs // stored.group)
        words = -(-outputs * how.bits // 32)
        self._zeros: StoredTensor | None = None
        if self._gptq:
            self._zeros = inventory.take(f"{name}.qzeros", WORDS, (groups, words))
            self._scales = inventory.take(f"{name}.scales", FLOATS, (groups, outputs))
        else:
            self._scales = inventory.take(f"{name}.weight_scale", FLOATS, (outputs, groups))
            if not how.symmetric:
                self._zeros = inventory.take(f"{name}.weight_zero_point", WORDS, (words, groups))
        self._group_index = take_group_index(inventory, name, stored.inputs, how)

    @staticmethod
    def codes_of(how: Scheme, outputs: int, inputs: int) -> Codes:
        words = -(-inputs * how.bits // 32)
        if how.packing == "gptq":
            return Codes("qweight", WORDS, (words, outputs))
        return Codes("weight_packed", WORDS, (outputs, words))

    def read(self, rows: Index, cut: Cut) -> Weight:
        stored, order = self.stored, self.sorted_inputs()
        codes = self._signed(self._by_output(self._codes)[rows])[:, : stored.inputs]
        scales = finite(self._scales, self._by_output(self._scales)[rows])
        zeros = blank(scales.shape, np.int8) if self._zeros is None else self._read_zeros(self._zeros)[rows]
        release_pages(self._codes.data)
        group = None if stored.per_channel else stored.group
        weight = Int8Weight(
            self._name, codes if order is None else codes.take(order, 1), scales, group, zeros
        )
        if order is not None and stored.ordered:
            weight = replace(weight, order=order.astype(np.int32))
        # A rank's slice of scattered inputs holds an uneven share of every group.
        return with_inputs(as_dense(weight) if stored.splits_scattered_groups(cut) else weight, cut)

    def sorted_inputs(self) -> NDArray[np.intp] | None:
        return sorted_inputs(self._group_index, self.stored, self._how.act_order)

    def _by_output(self, tensor: StoredTensor) -> NDArray[Any]:
        return tensor.array().T if self._gptq else tensor.array()

    def _read_zeros(self, tensor: StoredTensor) -> NDArray[np.int8]:
        words = gptq_zeros(tensor, self._how) if self._gptq else tensor.array().T
        return self._signed(words).T[: self._codes.shape[self._gptq]]

    def _signed(self, words: NDArray[Any]) -> NDArray[np.int8]:
        """Each row's codes, less the middle of their range."""
        packed = np.ascontiguousarray(words).view(np.uint32)
        codes = unpack(packed) if self._how.bits == 4 else packed.view(np.uint8)
        return (codes - np.uint8(1 << self._how.bits - 1)).view(np.int8)
