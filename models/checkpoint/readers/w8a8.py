"""A W8A8 matrix: 8-bit integers, with a scale for each output or one for all."""

from __future__ import annotations

import numpy as np

from ....gpu.formats.base import Cut
from ....gpu.formats.w8a8 import W8A8Weight
from ..inventory import FLOATS, Inventory
from ..scheme import Scheme
from ..stored_matrix import StoredMatrix
from ..stored_tensor import StoredTensor
from .base import Codes, Index, MatrixReader, finite

SCALES = {"compressed-tensors": "weight_scale", "smooth_quant": "scale"}  # the tools differ in nothing else


class W8A8Reader(MatrixReader):
    def __init__(
        self, inventory: Inventory, name: str, codes: StoredTensor, how: Scheme, stored: StoredMatrix
    ) -> None:
        self.stored, self._name, self._codes, outputs = stored, name, codes, codes.shape[0]
        self._scales = inventory.take(
            f"{name}.{SCALES[how.packing]}", FLOATS, (outputs, 1), (outputs,), (1,), ()
        )

    @staticmethod
    def codes_of(how: Scheme, outputs: int, inputs: int) -> Codes:
        return Codes("weight", ("I8",), (outputs, inputs))

    def read(self, rows: Index, cut: Cut) -> W8A8Weight:
        codes = self._codes.array()
        scales = np.broadcast_to(self._scales.array().ravel(), len(codes))[rows]
        return W8A8Weight(self._name, codes[rows, cut.slices[1]], finite(self._scales, scales))
