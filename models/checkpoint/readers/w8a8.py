"""A W8A8 matrix: 8-bit integers, with a scale for each output or one for all."""

from __future__ import annotations

import numpy as np

from ....gpu.formats.base import Cut
from ....gpu.formats.w8a8 import W8A8Weight
from ..inventory import FLOATS, Inventory
from ..stored_matrix import StoredMatrix
from .base import Index, MatrixReader, finite

SCALES = {"compressed-tensors": "weight_scale", "smooth_quant": "scale"}  # the tools differ in nothing else


class W8A8Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, outputs: int, stored: StoredMatrix, method: str
    ) -> None:
        self.stored, self._name = stored, name
        self._codes = inventory.take(f"{name}.weight", ("I8",), (outputs, stored.inputs))
        self._scales = inventory.take(f"{name}.{SCALES[method]}", FLOATS, (outputs, 1), (outputs,), (1,), ())

    def read(self, rows: Index, cut: Cut) -> W8A8Weight:
        codes = self._codes.array()
        scales = np.broadcast_to(self._scales.array().ravel(), len(codes))[rows]
        return W8A8Weight(self._name, codes[rows, cut.slices[1]], finite(self._scales, scales))
