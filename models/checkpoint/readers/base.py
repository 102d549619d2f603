"""What the readers share. A reader claims its tensors when it is made, and touches no data until it reads."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ....gpu.formats.base import Cut, Weight
from ..stored_matrix import StoredMatrix
from ..stored_tensor import StoredTensor

Index = slice | NDArray[np.intp]  # a slice keeps the result a view of the file


class Codes(NamedTuple):
    """A quantized matrix's largest tensor, by which its scheme is recognised."""

    suffix: str
    dtypes: tuple[str, ...]
    shape: tuple[int, int]


class MatrixReader(Protocol):
    """The reader of one stored matrix, which may hold several roles fused."""

    stored: StoredMatrix

    def read(self, rows: Index, cut: Cut) -> Weight:
        """With no bias. `rows` are the module's rows that hold the cut's outputs."""

    def sorted_inputs(self) -> NDArray[np.intp] | None:
        """If its groups are scattered, the order of its inputs that brings each together."""
        return None


def as_index(numbers: NDArray[np.intp]) -> Index:
    first, stop = int(numbers[0]), int(numbers[0]) + len(numbers)
    return slice(first, stop) if np.array_equal(numbers, np.arange(first, stop)) else numbers


def with_inputs(weight: Weight, cut: Cut) -> Weight:
    """Of a weight that already has only the cut's outputs."""
    return weight.cut(Cut(range(weight.outputs), cut.inputs))


def finite(tensor: StoredTensor, part: NDArray[Any] | None = None) -> NDArray[np.float32]:
    values = (tensor.array() if part is None else part).astype(np.float32)
    if not (good := np.isfinite(values)).all():
        raise NybbleError(f"{tensor.path}: {tensor.name} holds {values[~good][0]}, expected finite numbers")
    return values
