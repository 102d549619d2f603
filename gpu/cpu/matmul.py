"""Matrix products and the norms around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device import Epilogue, Norm, Normed
from ..weights import Weight, as_dense, joined_bias

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class FloatMatrix:
    values: Floats  # [outputs][inputs]. 4-bit weights are expanded, since BLAS is what makes a CPU usable.
    bias: Floats | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1])


def load_matrix(parts: Sequence[Weight]) -> FloatMatrix:
    values = np.empty((sum(part.outputs for part in parts), parts[0].inputs), np.float32)
    start = 0
    for part in parts:
        values[start : start + part.outputs] = as_dense(part).values
        start += part.outputs
    return FloatMatrix(values, joined_bias(parts))


def rms_norm(x: Floats, norm: Norm[Floats]) -> Floats:
    mean_square = np.vecdot(x, x)[:, None] / np.float32(x.shape[1])
    normed: Floats = x / np.sqrt(mean_square + np.float32(norm.epsilon)) * norm.gain
    return normed


def matmul(x: Floats | Normed[NDArray[Any]], matrix: FloatMatrix, out: Floats, epilogue: Epilogue) -> None:
    if isinstance(x, Normed):
        x = rms_norm(x.residual if x.picked is None else x.residual[x.picked], x.norm)
    sums = x @ matrix.values.T
    if matrix.bias is not None and epilogue is not Epilogue.PARTIAL:
        sums += matrix.bias
    if epilogue is Epilogue.SWIGLU:
        gate, up = sums[:, : matrix.outputs // 2], sums[:, matrix.outputs // 2 :]
        np.multiply(gate / (1 + np.exp(-gate)), up, out=out)
    elif epilogue is Epilogue.RESIDUAL:
        out += sums
    else:
        out[:, : matrix.outputs] = sums


def add_norm(partial: Floats, bias: Floats | None, residual: Floats, norm: Norm[Floats], out: Floats) -> None:
    residual += partial
    if bias is not None:
        residual += bias
    out[:] = rms_norm(residual, norm)
