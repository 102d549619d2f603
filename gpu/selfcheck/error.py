"""The measure that every comparison uses: the error as a ratio to what rounding can explain."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..device import Device


def rounding(dtype: np.dtype[Any]) -> float:
    """The greatest relative error of one rounding to this type."""
    return 2.0 ** -{"bfloat16": 8, "float16": 11, "float32": 24}[dtype.name]


def activation_rounding(device: Device) -> float:
    """In float32, the many roundings of a long sum outweigh the one of its result."""
    return max(rounding(device.dtype), 2.0**-16)


def error_ratio(got: NDArray[Any], wanted: NDArray[Any], allowed: ArrayLike) -> float:
    """At most 1 if the two agree. A NaN in `got` is an infinite error."""
    ratios = np.abs(got.astype(np.float64) - wanted) / allowed
    return float(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf).max(initial=0))


def random_values(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32).astype(dtype)
