"""From floats to codes: round to nearest (RTN), or GPTQ's error compensation (Frantar et al., 2022)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Weight
from ...gpu.formats.dense import DenseWeight
from ...gpu.formats.int4 import Int4Weight
from ...gpu.formats.int8 import Int8Weight
from ...gpu.formats.nibbles import pack_awq
from ...models.blocks.block import BlockWeights
from .arrays import Arrays, Floats, Tensor
from .grid import MAX_STEP, Grid, search_grid, spanning_grid
from .hessian import Hessian
from .precision import Precision

RUN = 64  # inputs that are rounded between two matrix products


def transposed(arrays: Arrays, weight: DenseWeight) -> Tensor:
    """float32 [inputs][outputs]."""
    return arrays.xp.ascontiguousarray(arrays.floats(weight.values).T)


def round_block(arrays: Arrays, weights: BlockWeights, group: int) -> BlockWeights:
    def rounded(matrices: Mapping[str, Any]) -> dict[str, Weight]:
        return {
            role: round_to_nearest(arrays, matrix, Precision(4, group)) for role, matrix in matrices.items()
        }

    own = {role: weights.matrices[role] for role, each in weights.config.matrices.items() if not each.dense}
    return replace(weights.updated(None, **rounded(own)), experts=list(map(rounded, weights.experts)))


def round_to_nearest(arrays: Arrays, weight: DenseWeight, precision: Precision) -> Weight:
    groups = transposed(arrays, weight).reshape(-1, precision.group or weight.inputs, weight.outputs)
    grid = spanning_grid(arrays, groups, precision)
    codes = (arrays.xp.rint(groups / grid.steps[:, None]) + grid.zeros[:, None]).clip(0, precision.top)
    return _packed(arrays, weight, codes.astype(np.uint8).reshape(weight.inputs, -1), grid, precision)


def round_gptq(
    arrays: Arrays,
    weight: DenseWeight,
    values: Tensor,
    scales: Floats,
    hessian: Hessian,
    precision: Precision,
) -> Weight:
    """Round `values`, [inputs][outputs], times each input's scale. `weight` gives the name and the bias.

    With E the errors and H = L·Lᵀ, the loss is |LᵀE|². Row j of LᵀE holds only errors from j on, so going
    from last to first, each weight can be rounded to whatever leaves its row least. The groups' levels are
    fixed beforehand, so the order need not be stored.
    """
    xp, order, group = arrays.xp, hessian.order, precision.group or weight.inputs
    values = values * arrays.floats(scales)[:, None]
    grid = search_grid(
        arrays, values.reshape(-1, group, weight.outputs), hessian.costs / scales**2, precision
    )
    values = values.take(xp.asarray(order), axis=0)
    groups, ordered_scales = xp.asarray((order // group).astype(np.int32)), arrays.floats(scales[order])
    codes, errors = xp.empty(values.shape, np.uint8), xp.empty(values.shape, np.float32)
    for start in reversed(range(0, weight.inputs, RUN)):
        run = slice(start, start + RUN)
        column = hessian.lower[start:, run] / ordered_scales[start:, None]
        feedback = xp.ascontiguousarray(column / column.diagonal())
        arrays.round_run(
            weights=values[run],
            pushed=feedback[RUN:].T @ errors[run.stop :],
            feedback=feedback[:RUN],
            groups=groups[run],
            steps=grid.steps,
            zeros=grid.zeros,
            top=precision.top,
            codes=codes[run],
            errors=errors[run],
        )
    return _packed(arrays, weight, codes.take(xp.asarray(hessian.inverse_order), axis=0), grid, precision)


def _packed(arrays: Arrays, weight: DenseWeight, codes: Tensor, grid: Grid, precision: Precision) -> Weight:
    steps, zeros = arrays.host(grid.steps), arrays.host(grid.zeros).astype(np.uint8)
    if not steps.max() < MAX_STEP:
        raise NybbleError(f"{weight.name} is too large for AWQ's float16 scales: use --method smooth")
    if precision.symmetric:
        signed, scales = (arrays.host(codes).T ^ 128).view(np.int8), steps.T.astype(np.float16, order="C")
        rows, none = np.ascontiguousarray(signed), np.zeros(scales.shape, np.int8)
        return Int8Weight(weight.name, rows, scales, precision.group, none, bias=weight.bias)
    words = pack_awq(arrays.host(codes))
    return Int4Weight(weight.name, words, pack_awq(zeros), steps.astype(np.float16), bias=weight.bias)
