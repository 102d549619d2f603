"""Matrices of one number to an element: floats, and the 8-bit integers of W8A8."""

from __future__ import annotations

import numpy as np

from ....gpu.formats.base import Cut
from ....gpu.formats.dense import DenseFormat, DenseWeight
from ....gpu.formats.w8a8 import W8A8Weight
from ..inventory import FLOATS, Inventory
from ..stored import Stored
from ..stored_tensor import DTYPES
from .module import Index, finite


class Floats:
    def __init__(self, stock: Inventory, name: str, outputs: int, inputs: int, biased: bool) -> None:
        self._name, self._values = name, stock.take(f"{name}.weight", FLOATS, (outputs, inputs))
        self.stored = Stored(DenseFormat(DTYPES[self._values.dtype].name), inputs, biased)

    def read(self, rows: Index, cut: Cut) -> DenseWeight:
        return DenseWeight(self._name, self._values.array()[rows, cut.inputs.start : cut.inputs.stop])

    def sorted_inputs(self) -> None:
        return None


class W8A8Module:
    """compressed-tensors and LMDeploy differ only in what they call the scales."""

    def __init__(self, stock: Inventory, name: str, outputs: int, stored: Stored, scales: str) -> None:
        self.stored, self._name = stored, name
        self._codes = stock.take(f"{name}.weight", ("I8",), (outputs, stored.inputs))
        self._scales = stock.take(f"{name}.{scales}", FLOATS, (outputs, 1), (outputs,), (1,), ())

    def read(self, rows: Index, cut: Cut) -> W8A8Weight:
        codes = self._codes.array()
        scales = np.broadcast_to(self._scales.array().ravel(), len(codes))[rows]
        return W8A8Weight(
            self._name, codes[rows, cut.inputs.start : cut.inputs.stop], finite(self._scales, scales)
        )

    def sorted_inputs(self) -> None:
        return None
