"""An unquantized matrix."""

from __future__ import annotations

from ....gpu.formats.base import Cut
from ....gpu.formats.dense import DenseFormat, DenseWeight
from ..inventory import FLOATS, Inventory
from ..stored_matrix import StoredMatrix
from ..stored_tensor import DTYPES
from .base import Index, MatrixReader


class DenseReader(MatrixReader):
    def __init__(self, inventory: Inventory, name: str, outputs: int, inputs: int, biased: bool) -> None:
        self._name, self._values = name, inventory.take(f"{name}.weight", FLOATS, (outputs, inputs))
        self.stored = StoredMatrix(DenseFormat(DTYPES[self._values.dtype].name), inputs, biased)

    def read(self, rows: Index, cut: Cut) -> DenseWeight:
        return DenseWeight(self._name, self._values.array()[rows, cut.inputs.start : cut.inputs.stop])
