"""Noise for Gumbel-max sampling: a hash of the seed, the position and the token.

Mirrored in cuda_src/sampling/sample_draw.cu.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from .matmul import Floats

GOLDEN = 0x9E3779B97F4A7C15
RUN_TOKENS = 8192  # hashed at a time, so that the many passes stay in the cache


class Noise:
    """A token's uniform number is the high half of splitmix64(stream + token * GOLDEN)."""

    def __init__(self, seed: int, position: int) -> None:
        stream = np.array([seed], np.uint64)
        for offset in (GOLDEN, position + GOLDEN):
            stream = _mixed(stream + np.uint64(offset))
        self._offset = stream + np.uint64(GOLDEN)

    def gumbel(self, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
        bits = _mixed(self._inputs(tokens)) >> np.uint64(32)
        uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
        noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform))
        return noise

    def candidates(self, distances: Floats, best: int) -> NDArray[np.intp]:
        """The few tokens that noise might lift as high as it does the best one, found with no logarithms.

        Noise is at most -log(uniform), so a token needs uniform <= exp(-distance - the best one's noise).
        """
        scale = math.log(1.01 * 2**31) - float(self.gumbel(np.array([best]))[0])  # 1% more, for rounding
        inputs, found = self._inputs(np.arange(min(RUN_TOKENS, len(distances)))), []
        for first in range(0, len(distances), RUN_TOKENS):
            bounds = np.exp(scale - distances[first : first + RUN_TOKENS])
            bits = _multiplied(inputs[: len(bounds)] + np.uint64(first * GOLDEN % 2**64))
            bits >>= np.uint64(33)
            found.append(first + np.flatnonzero(bits.astype(np.int32).astype(np.float32) <= bounds))
        return np.concatenate(found)

    def _inputs(self, tokens: NDArray[np.intp]) -> NDArray[np.uint64]:
        return tokens.astype(np.uint64) * np.uint64(GOLDEN) + self._offset


def _mixed(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """splitmix64 after its addition of GOLDEN. It overwrites `x`."""
    x = _multiplied(x)
    return x ^ x >> np.uint64(31)


def _multiplied(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """All of `_mixed` that bears on its top 31 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x
