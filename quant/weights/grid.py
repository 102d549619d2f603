"""Each group's quantization grid. Matrices are [inputs][outputs] here, as AWQ stores them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .arrays import Arrays, Floats, Tensor
from .precision import Precision

MIN_STEP, MAX_STEP = 2.0**-24, 65504.0  # float16's range
SHRINKS = (1.0, 0.975, 0.95, 0.925, 0.9)


@dataclass(frozen=True, slots=True)
class Grid:
    """weight = (code - zero) * step. Both are float32 [groups][outputs], and the steps exact in float16."""

    steps: Tensor
    zeros: Tensor


def spanning_grid(arrays: Arrays, groups: Tensor, precision: Precision) -> Grid:
    """From each group's least weight to its greatest. `groups` is [groups][group][outputs]."""
    return _shrunk(arrays, *_ends(arrays, groups), 1.0, precision)


def search_grid(arrays: Arrays, groups: Tensor, costs: Floats, precision: Precision) -> Grid:
    """AWQ's clip search: a narrower range loses the extremes, and has finer steps for all the rest."""
    if precision.symmetric:  # so fine a grid gains nothing by it
        return spanning_grid(arrays, groups, precision)
    xp, (count, group, outputs) = arrays.xp, groups.shape
    found = Grid(xp.empty((count, outputs), np.float32), xp.empty((count, outputs), np.float32))
    weights = arrays.floats(costs.reshape(count, 1, group))
    together = max(1, arrays.piece // (group * outputs))
    for some in (slice(first, first + together) for first in range(0, count, together)):
        ends, least = _ends(arrays, groups[some]), None
        for shrink in SHRINKS:
            grid = _shrunk(arrays, *ends, shrink, precision)
            exact = groups[some] / grid.steps[:, None]
            exact += grid.zeros[:, None]
            exact -= xp.rint(exact).clip(0, precision.top)
            exact *= exact
            loss = (weights[some] @ exact)[:, 0] * grid.steps * grid.steps
            if least is None:
                least, found.steps[some], found.zeros[some] = loss, grid.steps, grid.zeros
                continue
            found.steps[some] = xp.where(loss < least, grid.steps, found.steps[some])
            found.zeros[some] = xp.where(loss < least, grid.zeros, found.zeros[some])
            least = xp.minimum(loss, least)
    return found


def _ends(arrays: Arrays, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Zero is always a level, so the range must reach it."""
    return arrays.xp.minimum(groups.min(axis=1), 0), arrays.xp.maximum(groups.max(axis=1), 0)


def _shrunk(arrays: Arrays, low: Tensor, high: Tensor, shrink: float, precision: Precision) -> Grid:
    top = precision.top
    if precision.symmetric:  # about a zero of 128, with code 0 to spare
        high = arrays.xp.maximum(high, -low)
        low = high * (-(top + 1) / (top - 1))
    steps = ((high - low) * (shrink / top)).clip(MIN_STEP, MAX_STEP).astype(np.float16).astype(np.float32)
    if precision.symmetric:
        return Grid(steps, steps * 0 + (top + 1) // 2)
    return Grid(steps, arrays.xp.rint(top / 2 - (low + high) / (2 * steps)).clip(0, top))
