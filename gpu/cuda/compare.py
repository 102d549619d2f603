"""Whether two kernels gave one result, but for rounding. Every value counts, so the card does the sums."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..selfcheck.error import rounding
from .array import Array, expect
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory

# In roundings of an activation: a row's error against its length, and its worst error against its largest
# value. Kernels that round at different places differ by one or two.
ROW_ROUNDINGS, VALUE_ROUNDINGS = 8, 16
FLOOR = 1e-6  # for subnormals
MIN_SPREAD = 100 * FLOOR  # a row that varies less would agree with a constant


def compare_source(dtype: np.dtype[Any]) -> Source:
    return source_of("common/compare", dtype)


def error_ratio(
    kernels: Kernels, memory: Memory, dtype: np.dtype[Any], got: Array, wanted: Array, offset: float = 0.0
) -> float | None:
    """At most 1 if they agree. None if `wanted` can prove nothing, being constant or not finite.

    `dtype` is that of the activations, and `offset` what both held before a result was added to them.
    """
    (rows, width), wide = wanted.shape, wanted.dtype == np.float32
    expect(got, (rows, width - width % 2), np.float32 if wide else dtype)
    with memory.scratch():
        sums = memory.zeros((rows, 5), np.float32)
        kernels[compare_source(dtype)].launch(
            (rows,), got=got, wanted=wanted, pairs=width // 2, wide=wide, offset=offset, sums=sums
        )
        errors, squares, worst, highest, lowest = memory.read(sums).T
    if not np.isfinite(squares).all() or np.median(highest + lowest) < MIN_SPREAD:
        return None
    unit = rounding(dtype)
    of_rows = np.sqrt(errors) / (ROW_ROUNDINGS * unit * np.sqrt(squares) + FLOOR * width**0.5)
    of_values = worst / (VALUE_ROUNDINGS * unit * np.maximum(highest, lowest) + FLOOR)
    return float(np.nan_to_num(np.maximum(of_rows, of_values), nan=np.inf, posinf=np.inf).max())
