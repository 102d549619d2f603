"""The embedding and the head, which have a row for each token of the vocabulary."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...gpu.formats.base import Weight, release_pages
from ...gpu.formats.dense import DenseWeight
from .arrays import Arrays, Floats
from .hessian import Hessian
from .precision import Precision
from .rounding import round_gptq, transposed
from .stepper import Stepper, require_finite

ROWS = 4096  # that are rounded at a time


def head_hessian(stepper: Stepper, gain: Floats, residuals: Floats, precision: Precision) -> Hessian:
    """From the final norm's gain, and the residuals after the last layer."""
    sums = stepper.arrays.xp.zeros((len(gain), len(gain)), np.float32)
    for some in stepper.batches(residuals):
        x = stepper.normed(some, gain)
        sums += x.T @ x
    require_finite("the head", float(sums.diagonal().sum()))
    return Hessian(stepper.arrays, sums, residuals[..., 0].size, groups=[precision.group])


def fit_table(arrays: Arrays, table: DenseWeight, precision: Precision, hessian: Hessian | None) -> Weight:
    """A head, tied or not, takes its `head_hessian`. In a mere embedding every channel counts alike.

    There are no channel scales, which a tied table could not fold. 4 bits need a multiple of 8 rows.
    """
    ones, pieces = np.ones(table.inputs, np.float32), list[Any]()
    hessian = hessian or Hessian(arrays, arrays.floats(np.diag(ones)), 1)
    for first in range(0, table.outputs, ROWS):
        some = DenseWeight(table.name, table.values[first : first + ROWS])
        pieces.append(round_gptq(arrays, some, transposed(arrays, some), ones, hessian, precision))
    release_pages(table.values)
    axis = 1 if precision.bits == 4 else 0  # of the outputs
    names = ("codes", "zeros", "scales")
    joined = {name: np.concatenate([getattr(piece, name) for piece in pieces], axis) for name in names}
    weight: Weight = replace(pieces[0], bias=table.bias, **joined)
    return weight
