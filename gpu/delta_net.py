"""The gated delta net (Yang et al., Gated Delta Networks, arXiv:2412.06464), as every device sees it.

For each token, q, k and v pass through a causal convolution and SiLU, and q and k become unit vectors. Then
each value head, with the q and k of its key head, updates its state S, a matrix [value][key]:

    S = exp(-rate * softplus(a + dt_bias)) * S
    S = S + sigmoid(b) * (v - S k) kᵀ
    out = RMSNorm(S q / √128) * silu(z)

Mirrored in cuda_src/delta_net/delta_net.cuh.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import DTypeLike

from .batch import A
from .norm import Norm

DELTA_HEAD = 128  # the size of a key head, and of a value head
CONV_TAPS = 4
UNIT_EPSILON = 1e-6  # under the root of q's and k's lengths


@dataclass(frozen=True, slots=True)
class DeltaNetWeights(Generic[A]):
    """All are float32."""

    conv: A  # [the channels of q, k and v][CONV_TAPS]. The last tap is on the current token.
    rates: A  # [value heads]: exp(A_log)
    dt_bias: A  # [value heads]
    norm: Norm[A]  # its gain is [DELTA_HEAD]


def state_type(dtype: DTypeLike) -> np.dtype[Any]:
    """What one value head keeps of one request, given the type of activations.

    `history` is the convolution's last inputs, oldest first, for q, k and v. Value heads that share a key
    head each have a copy of its history, so that none reads what another writes.
    """
    matrix, history = (DELTA_HEAD, DELTA_HEAD), (CONV_TAPS - 1, 3, DELTA_HEAD)
    return np.dtype([("matrix", np.float32, matrix), ("history", dtype, history)])


def pool_shape(entries: int, value_heads: int, dtype: DTypeLike) -> tuple[int, int, int]:
    """Of one block's states, as uint8. An entry is written before it is read, so a pool needs no clearing."""
    return entries, value_heads, state_type(dtype).itemsize
