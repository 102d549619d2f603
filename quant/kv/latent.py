"""The packed formats of latent attention, where one vector is both key and value, and has no centre."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.kv_cache import KvFormat, scales_for
from ...gpu.latent_cache import LATENT
from .statistics import Channels, KvStatistics, floored


def latent_spread(own: KvStatistics) -> float:
    """The error of an unscaled score, if the stored values had errors as large as themselves."""
    powers, queries, scales = _balanced(own)
    return float(np.sqrt((powers * scales**2).mean() * (queries / scales**2).sum()))


def latent_format(own: KvStatistics, bits: int, signs: NDArray[Any]) -> KvFormat[NDArray[Any]]:
    scales = signs * _balanced(own)[2]
    return KvFormat(bits, scales_for(scales, scales))


def _balanced(own: KvStatistics) -> tuple[Channels, Channels, Channels]:
    """The powers of the latents and of the absorbed queries, and scales that make a latent a unit vector.

    A channel counts for its part in the scores, and since it is a value too, for the average part as well.
    """
    powers, queries = floored(own.value_power[:, :LATENT]), floored(own.query_power[:, :LATENT])
    shares = np.sqrt(powers * queries + (powers * queries).mean())
    return powers, queries, np.sqrt(shares / shares.sum() / powers)
