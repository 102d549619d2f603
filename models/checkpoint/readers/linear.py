"""A linear layer of a checkpoint: the reader that its tensors call for, and its bias."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ....gpu.formats.base import Cut, Weight
from ....gpu.formats.int4 import GROUP_SIZES, Int4Format
from ....gpu.formats.w8a8 import W8A8
from ..inventory import FLOATS, Inventory
from ..quantization import Quantization, count_groups
from ..stored_matrix import StoredMatrix
from .base import MatrixReader, as_index, finite
from .dense import DenseReader
from .int4 import Int4Reader
from .int4_packings import AwqPacking, CompressedTensorsPacking, GptqPacking, Packing
from .w8a8 import W8A8Reader

log = logging.getLogger(__name__)

PACKINGS: dict[str, Callable[[Inventory, str, tuple[int, int, int], Quantization], Packing]] = {
    "awq": AwqPacking,
    "gptq": GptqPacking,
    "compressed-tensors": CompressedTensorsPacking,
}
MATRICES = ("weight", "qweight", "weight_packed")  # a linear layer has one of these


class LinearReader:
    """Its own tensors say whether a layer is quantized: tools leave some as they were.

    If it is `fed_in_order`, what feeds it follows `sorted_inputs`, and a cut's inputs count in that order.
    """

    def __init__(
        self,
        inventory: Inventory,
        name: str,
        shape: tuple[int, int],
        how: Quantization | None,
        *,
        biased: bool = False,
        fed_in_order: bool = False,
    ) -> None:
        (outputs, inputs), has_bias = shape, biased or f"{name}.bias" in inventory
        self._declared, self._outputs = biased, outputs
        self._bias = inventory.take(f"{name}.bias", FLOATS, (outputs,)) if has_bias else None
        packed = any(f"{name}.{matrix}" in inventory for matrix in MATRICES[1:])
        in_bytes = inventory.dtype_of(f"{name}.weight") == "I8"
        if how is None and (packed or in_bytes):
            raise NybbleError(
                f"{inventory.folder}: {name} is quantized, but config.json has no quantization_config"
            )

        self.module: MatrixReader
        if how and how.format == W8A8 and in_bytes:
            stored = StoredMatrix(W8A8, inputs, has_bias)
            self.module = W8A8Reader(inventory, name, outputs, stored, how.method)
        elif how and how.format.group_size and f"{name}.weight" not in inventory:
            group = how.group or -(-inputs // max(GROUP_SIZES)) * max(GROUP_SIZES)
            count_groups(name, outputs, inputs, group if how.method == "awq" and how.group else 8)
            packing = PACKINGS[how.method](inventory, name, (outputs, inputs, -(-inputs // group)), how)
            stored = StoredMatrix(Int4Format(group), inputs, has_bias, how.act_order and not fed_in_order)
            self.module = Int4Reader(name, packing, stored, how.act_order)
        else:
            self.module = DenseReader(inventory, name, outputs, inputs, has_bias)

    def read(self, cut: Cut, rows: NDArray[np.intp] | None = None) -> Weight:
        """`rows` has the stored row of each output, if they are not the same."""
        own = (np.arange(self._outputs) if rows is None else rows)[cut.outputs.start : cut.outputs.stop]
        bias = self._read_bias()
        return replace(self.module.read(as_index(own), cut), bias=None if bias is None else bias[own])

    def _read_bias(self) -> NDArray[np.float32] | None:
        """Some quantizers write a bias of zeros for a layer that has none."""
        if self._bias is None:
            return None
        bias = finite(self._bias)
        if self._declared:
            return bias
        if not bias.any():
            return None
        log.warning("applying %s, although config.json declares no such bias", self._bias.name)
        return bias
