"""QK norm, and the padding of heads, which some families need before attention."""

from __future__ import annotations

import numpy as np

from ..device import Capacity, Norm
from .matmul import Floats, rms_norm


def prepare_heads(capacity: Capacity, qkv: Floats, norm: Norm | None, out: Floats) -> None:
    queries, keys = capacity.heads, capacity.kv_heads
    heads = qkv.reshape(len(qkv), queries + 2 * keys, -1).copy()
    size = heads.shape[2]
    if norm:
        for part, gain in zip((heads[:, :queries], heads[:, queries:-keys]), norm.gain, strict=True):
            part[:] = rms_norm(part.reshape(-1, size), Norm(gain, norm.epsilon)).reshape(part.shape)
    heads[:, :queries] *= np.float32((capacity.head_size / size) ** 0.5)
    halves = out.reshape(-1, capacity.head_size // 2)
    halves[:, : size // 2] = heads.reshape(-1, size // 2)
    halves[:, size // 2 :] = 0
