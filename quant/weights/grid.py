"""Each group's quantization grid. Matrices are [inputs][outputs] here, as AWQ stores them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .arrays import Arrays, Tensor
from .precision import Precision

MIN_STEP, MAX_STEP = 2.0**-24, 65504.0  # float16's range
# Of a group's range, by its size. The fewer its weights, the more the best grid beats the others by chance.
SHRINKS = {32: np.linspace(0.88, 1.1, 12), 64: np.linspace(0.86, 1.04, 10), 128: np.linspace(0.88, 1, 5)}
# The loss with the best of those, over that with a grid fixed beforehand. Measured on SmolLM2's layers.
CHOSEN_LOSS = {32: 0.94, 64: 0.97, 128: 1.0, None: 1.0}


@dataclass(frozen=True, slots=True)
class Grid:
    """weight = (code - zero) * step. Both are float32 [groups][outputs], and the steps exact in float16."""

    steps: Tensor
    zeros: Tensor


def spanning_grid(arrays: Arrays, groups: Tensor, precision: Precision) -> Grid:
    """From each group's least weight to its greatest. `groups` is [groups][group][outputs]."""
    return _shrunk(arrays, *_ends(arrays, groups), 1.0, precision)


def candidate_grids(arrays: Arrays, group: Tensor, precision: Precision) -> Grid:
    """[candidates][outputs], for one [inputs][outputs] group.

    As in AWQ's clip search, a narrower range loses the extremes, and has finer steps for all the rest.
    """
    shrinks = arrays.floats(SHRINKS[len(group)][:, None])
    return _shrunk(arrays, *_ends(arrays, group[None]), shrinks, precision)


def _ends(arrays: Arrays, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Zero is always a level, so the range must reach it."""
    return arrays.xp.minimum(groups.min(axis=1), 0), arrays.xp.maximum(groups.max(axis=1), 0)


def _shrunk(arrays: Arrays, low: Tensor, high: Tensor, shrink: Tensor | float, precision: Precision) -> Grid:
    top = precision.top
    if precision.symmetric:  # about a zero of 128, with code 0 to spare
        high = arrays.xp.maximum(high, -low)
        low = high * (-(top + 1) / (top - 1))
    steps = ((high - low) * (shrink / top)).clip(MIN_STEP, MAX_STEP).astype(np.float16).astype(np.float32)
    if precision.symmetric:
        return Grid(steps, steps * 0 + (top + 1) // 2)
    return Grid(steps, arrays.xp.rint(top / 2 - (low + high) / (2 * steps)).clip(0, top))
