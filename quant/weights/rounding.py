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
from .grid import MAX_STEP, Grid, candidate_grids, spanning_grid
from .hessian import Hessian
from .precision import Precision

RUN = 64  # inputs that are rounded between two matrix products, where there are no groups
SHARES, HEAD_DAMPING = 8, 0.03  # of a head's outputs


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
    heads: Floats | None = None,
) -> Weight:
    """Round `values`, [inputs][outputs], times each input's scale. `weight` gives the name and the bias.

    `heads` has a Hessian for the outputs of each head, if their errors can make up for each other.
    """
    values = values * arrays.floats(scales)[:, None]
    if heads is None or precision.bits == 8:
        codes, grid = _round(arrays, values, scales, hessian, precision)
    else:
        codes, grid = _round_by_shares(arrays, values, scales, hessian, precision, heads)
    return _packed(arrays, weight, codes, grid, precision)


def _round_by_shares(
    arrays: Arrays, values: Tensor, scales: Floats, hessian: Hessian, precision: Precision, heads: Floats
) -> tuple[Tensor, Grid]:
    """A share of each head's outputs at a time, the costliest first. The rest then move to offset its errors.

    With G a head's Hessian the loss is trace(EᵀH·E·G), so the best move depends on G alone.
    """
    xp, (count, size, _), inputs = arrays.xp, heads.shape, len(values)
    order = np.argsort(-heads.diagonal(axis1=1, axis2=2), kind="stable")
    costs = np.take_along_axis(np.take_along_axis(heads, order[:, :, None], 1), order[:, None], 2)
    power = costs.diagonal(axis1=1, axis2=2).astype(np.float64)
    added = HEAD_DAMPING * (power + power.mean(axis=1, keepdims=True)) / 2 + 1e-30
    damped = costs + added[:, None] * np.eye(size)
    outputs = order + size * np.arange(count)[:, None]
    left = xp.ascontiguousarray(values.T).take(xp.asarray(outputs), axis=0)  # [heads][size][inputs]
    codes, groups = xp.empty(left.shape, np.uint8), inputs // (precision.group or inputs)
    steps, zeros = (xp.empty((count, size, groups), np.float32) for _ in range(2))
    for start in range(0, size, width := size // SHARES):
        own, rest = slice(start, start + width), slice(start + width, size)
        wanted = xp.ascontiguousarray(left[:, own].reshape(-1, inputs).T)
        found, grid = _round(arrays, wanted, scales, hessian, precision)
        for whole, part in ((codes, found), (steps, grid.steps), (zeros, grid.zeros)):
            whole[:, own] = part.T.reshape(count, width, -1)
        if rest.start < size:
            levels = (found.reshape(groups, -1, count * width) - grid.zeros[:, None]) * grid.steps[:, None]
            errors = (wanted - levels.reshape(inputs, -1)).T.reshape(count, width, inputs)
            moves = np.linalg.solve(damped[:, rest, rest], damped[:, rest, own])
            left[:, rest] += arrays.floats(moves) @ xp.ascontiguousarray(errors)
    back = xp.asarray(np.argsort(outputs.ravel()))
    codes, steps, zeros = (
        xp.ascontiguousarray(each.reshape(count * size, -1).take(back, axis=0).T)
        for each in (codes, steps, zeros)
    )
    return codes, Grid(steps, zeros)


def _round(
    arrays: Arrays, values: Tensor, scales: Floats, hessian: Hessian, precision: Precision
) -> tuple[Tensor, Grid]:
    """The codes and their grid, for `values` that have been scaled.

    With E the errors and H = L·Lᵀ, the loss is |LᵀE|². Row j of LᵀE holds only errors from j on, so going
    from last to first, each weight can be rounded to whatever leaves its row least. A group's grid is chosen
    only once its weights have moved to offset the errors so far.
    """
    xp, (inputs, outputs), order, group = arrays.xp, values.shape, hessian.order, precision.group
    if group:
        assert group in hessian.groups
        grid = Grid(*(xp.empty((inputs // group, outputs), np.float32) for _ in range(2)))
    else:
        grid = spanning_grid(arrays, values[None], precision)
    values, ordered_scales = values.take(xp.asarray(order), axis=0), arrays.floats(scales[order, None])
    codes, errors = xp.empty(values.shape, np.uint8), xp.empty(values.shape, np.float32)  # errors: unscaled
    for start in reversed(range(0, inputs, group or RUN)):
        run = slice(start, start + (group or RUN))
        wanted = values[run] + hessian.compensation(run, errors) * ordered_scales[run]
        grids = candidate_grids(arrays, wanted, precision) if group else grid
        lower = hessian.lower[run, run] / ordered_scales[run]
        found, steps, zeros = _best_rounding(arrays, wanted, lower, grids, precision.top)
        number = int(order[start]) // (group or inputs)
        codes[run], grid.steps[number], grid.zeros[number] = found.astype(np.uint8), steps, zeros
        errors[run] = (values[run] - (found - zeros) * steps) / ordered_scales[run]
    return codes.take(xp.asarray(hessian.inverse_order), axis=0), grid


def _best_rounding(
    arrays: Arrays, wanted: Tensor, lower: Tensor, grids: Grid, top: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a run on each of the grids. Returns the codes, step and zero of each output's least loss."""
    xp, (inputs, outputs) = arrays.xp, wanted.shape
    errors = xp.ascontiguousarray(wanted[:, None] / grids.steps)
    errors += grids.zeros
    errors = errors.reshape(inputs, -1)  # [inputs][grids · outputs], in steps
    codes, feedback = xp.empty(errors.shape, np.float32), xp.ascontiguousarray((lower / lower.diagonal()).T)
    arrays.round_run(feedback=feedback, top=top, codes=codes, errors=errors)
    rows = lower.T @ errors
    rows *= rows
    losses = rows.sum(axis=0).reshape(-1, outputs) * grids.steps * grids.steps
    best = losses.argmin(axis=0) * outputs + xp.arange(outputs)
    return codes.take(best, axis=1), grids.steps.take(best), grids.zeros.take(best)


def _packed(arrays: Arrays, weight: DenseWeight, codes: Tensor, grid: Grid, precision: Precision) -> Weight:
    steps, zeros = arrays.host(grid.steps), arrays.host(grid.zeros).astype(np.uint8)
    if not steps.max() < MAX_STEP:
        raise NybbleError(f"{weight.name} is too large for AWQ's float16 scales: use --method smooth")
    if precision.symmetric:
        signed, scales = (arrays.host(codes).T ^ 128).view(np.int8), steps.T.astype(np.float16, order="C")
        rows, none = np.ascontiguousarray(signed), np.zeros(scales.shape, np.int8)
        return Int8Weight(weight.name, rows, scales, None, none, bias=weight.bias)
    words = pack_awq(arrays.host(codes))
    return Int4Weight(weight.name, words, pack_awq(zeros), steps.astype(np.float16), bias=weight.bias)
