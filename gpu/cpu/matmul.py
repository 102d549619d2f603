"""Matrix products and the norms around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..device import Epilogue, Norm, Normed
from ..formats.base import Weight, WeightFormat, joined_bias
from ..formats.dense import FLOAT32, common_format
from ..norm import Sandwich

Floats = NDArray[np.float32]

LOAD_OUTPUTS = 256  # converted at a time, which bounds the temporaries and keeps a transpose in the cache
PANEL_WEIGHTS, PANEL_INPUTS = 1 << 17, 16  # a panel has about what L2 holds, and at least so many inputs


@dataclass(frozen=True, slots=True)
class FloatMatrix:
    """Every format is expanded to float32."""

    values: Floats  # [outputs][inputs], in column order: OpenBLAS reads that faster for a few tokens
    bias: Floats | None
    format: WeightFormat = FLOAT32  # before it was expanded: its input may still be quantized
    experts: Sequence[FloatMatrix] = ()  # of a stack
    by_rows: bool = False  # whether a row's bits must not depend on the rows beside it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def outputs(self) -> int:
        return int(self.values.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1])

    def rows(self, outputs: NDArray[Any]) -> Floats:
        rows: Floats = self.values[outputs]
        return rows


def load_matrix(parts: Sequence[Weight], by_rows: bool = False) -> FloatMatrix:
    values = np.empty((sum(part.outputs for part in parts), parts[0].inputs), np.float32, order="F")
    start = 0
    for part in parts:
        for first in range(0, part.outputs, LOAD_OUTPUTS):
            piece = part.dequantize_rows(first, first + LOAD_OUTPUTS)
            values[start : start + len(piece)] = piece
            start += len(piece)
    return FloatMatrix(values, joined_bias(parts), common_format(parts), by_rows=by_rows)


def rms_norm(x: Floats, norm: Norm) -> Floats:
    normed: Floats = x / np.sqrt(np.vecdot(x, x)[:, None] / x.shape[1] + norm.epsilon)
    normed *= norm.gain
    return normed


def matmul(x: Floats | Normed, matrix: FloatMatrix, out: Floats, epilogue: Epilogue) -> None:
    if isinstance(x, Normed):
        x = rms_norm(x.residual if x.row_indices is None else x.residual[x.row_indices], x.norm)
    x = matrix.format.quantized_input(x)
    direct = not (epilogue.gated or epilogue is Epilogue.RESIDUAL)
    product = _product_by_rows if matrix.by_rows else np.matmul
    sums = product(x, matrix.values.T, out=out[:, : matrix.outputs] if direct else None)
    if matrix.bias is not None and epilogue is not Epilogue.PARTIAL:
        sums += matrix.bias
    if epilogue.gated:
        gated_unit(epilogue, sums[:, : matrix.outputs // 2], sums[:, matrix.outputs // 2 :], out)
    elif epilogue is Epilogue.RESIDUAL:
        out += sums


def gated_unit(epilogue: Epilogue, gate: Floats, up: Floats, out: Floats) -> None:
    """Each activation is gate * sigmoid(logit)."""
    logit = gate
    if epilogue is Epilogue.GEGLU:  # 1 + tanh(x) is 2 sigmoid(2x)
        logit = (8 / np.pi) ** 0.5 * gate * (1 + 0.044715 * gate * gate)
    elif epilogue is Epilogue.CLAMPED_SWIGLU:
        gate, up = np.minimum(gate, 7), np.clip(up, -7, 7) + 1
        logit = 1.702 * gate
    with np.errstate(over="ignore"):
        np.multiply(gate / (1 + np.exp(-logit)), up, out=out)


def _product_by_rows(x: Floats, weights: Floats, out: Floats | None) -> Floats:
    """A matrix-vector product for each row, with a panel of the weights at a time so that it is read once."""
    inputs = max(PANEL_WEIGHTS // weights.shape[1], PANEL_INPUTS)
    sums = np.empty((len(x), weights.shape[1]), np.float32) if out is None else out
    sums[:] = 0
    for first in range(0, len(weights), inputs):
        sums += (x[:, None, first : first + inputs] @ weights[first : first + inputs])[:, 0]
    return sums


def add_norm(partial: Floats, bias: Floats | None, residual: Floats, norm: Norm, out: Floats) -> None:
    residual += partial
    if bias is not None:
        residual += bias
    out[:] = rms_norm(residual, norm)


def sandwich_norm(
    partial: Floats,
    bias: Floats | None,
    sandwich: Sandwich,
    residual: Floats,
    norm: Norm | None,
    out: Floats | None,
) -> None:
    update, beside = np.split(partial, [len(residual)])
    update = update if bias is None else update + bias
    if sandwich.branch_gains:
        first, second = (Norm(gain, sandwich.norm.epsilon) for gain in sandwich.branch_gains)
        update = rms_norm(update, first) + rms_norm(beside, second)
    residual += rms_norm(update, sandwich.norm)
    residual *= sandwich.scale
    if norm and out is not None:
        out[:] = rms_norm(residual, norm)
