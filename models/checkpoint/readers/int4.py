"""A matrix of 4-bit integers in any packing, read into groups that the kernels take."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ....gpu.formats.base import Cut, Weight, release_pages
from ....gpu.formats.dense import as_dense
from ....gpu.formats.int4 import Int4Weight
from ..inventory import WORDS, Inventory
from ..scheme import Scheme
from ..stored_matrix import PADDED_GROUP, StoredMatrix
from ..stored_tensor import StoredTensor
from .act_order import sorted_inputs
from .base import Codes, Index, MatrixReader, finite
from .int4_packings import PACKINGS
from .int8 import Int8Reader


class Int4Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, stored: StoredMatrix
    ) -> None:
        self.stored, self._name, self._act_order = stored, name, how.act_order
        self._packing = PACKINGS[how.packing](inventory, name, codes, how, -(-stored.inputs // stored.group))

    @staticmethod
    def codes_of(how: Scheme, outputs: int, inputs: int) -> Codes:
        awq = Codes("qweight", WORDS, (inputs, outputs // 8))
        return awq if how.packing == "awq" else Int8Reader.codes_of(how, outputs, inputs)

    def read(self, rows: Index, cut: Cut) -> Weight:
        stored, order = self.stored, self.sorted_inputs()
        if order is not None and stored.splits_scattered_groups(cut):
            return self._read_scattered(rows, cut, np.argsort(order) // stored.group)

        first, stop, group = cut.inputs.start, cut.inputs.stop, stored.group_of(cut)
        if order is None:
            codes = self._packing.codes(rows, cut.inputs)
        else:
            codes = self._packing.codes(rows, range(stored.inputs))[order[first:stop]]
        groups: Index = np.arange(first, stop, group or 8) // stored.group
        if group == stored.group:
            groups = slice(first // group, stop // group)
        weight = self._weight(codes, rows, groups)
        if order is not None and stored.ordered:
            weight = replace(weight, order=order.astype(np.int32))
        return weight if group else as_dense(weight)

    def sorted_inputs(self) -> NDArray[np.intp] | None:
        return sorted_inputs(self._packing.group_index, self.stored, self._act_order)

    def _read_scattered(self, rows: Index, cut: Cut, group_of_input: NDArray[np.intp]) -> Weight:
        """A rank's slice of the inputs, which holds an uneven share of every group.

        They are sorted by group, and each share is padded to whole blocks that repeat its scale and zero.
        """
        codes, own = self._packing.codes(rows, cut.inputs), group_of_input[cut.inputs.start : cut.inputs.stop]
        if not self.stored.group_of(cut):
            return as_dense(self._weight(codes, rows, own))

        shares = np.bincount(own)
        blocks = -(-shares // PADDED_GROUP)
        groups = np.zeros(self.stored.rows_of(cut) // PADDED_GROUP, np.intp)
        groups[: blocks.sum()] = np.arange(len(blocks)).repeat(blocks)
        padding = blocks * PADDED_GROUP - shares
        inputs = np.argsort(own, kind="stable")
        padded_rows = np.arange(len(own)) + (padding.cumsum() - padding)[own[inputs]]

        weight = self._weight(codes, rows, groups)
        padded = weight.zeros.repeat(PADDED_GROUP, axis=0)  # a code that equals its zero weighs nothing
        order = np.zeros(len(padded), np.int32)
        padded[padded_rows], order[padded_rows] = codes[inputs], inputs
        return replace(weight, codes=padded, order=order)

    def _weight(self, codes: NDArray[np.uint32], rows: Index, groups: Index) -> Int4Weight:
        packing = self._packing
        scales = _narrowed(packing.scale_tensor, packing.scales(rows)[groups])
        weight = Int4Weight(self._name, codes, packing.zeros(rows)[groups], scales)
        release_pages(packing.scale_tensor.data)  # the file: unless it is AWQ's, the codes are now a copy
        return weight


def _narrowed(tensor: StoredTensor, part: NDArray[Any]) -> NDArray[np.float16]:
    """Wider scales are narrowed, if that moves none by more than bfloat16 would move the largest."""
    exact = finite(tensor, part)
    with np.errstate(over="ignore"):
        scales = part.astype(np.float16, copy=False)
    if tensor.dtype != "F16":
        error = np.abs(scales.astype(np.float32) - exact)
        if error.max() > np.abs(exact).max() / 256:
            worst = error.argmax()
            raise NybbleError(
                f"{tensor.path}: {tensor.name} holds {exact.flat[worst]:g}, which is {scales.flat[worst]:g} "
                "in float16, the type of 4-bit weights' scales"
            )
    return scales if scales.strides[1] == scales.itemsize else np.ascontiguousarray(scales)
