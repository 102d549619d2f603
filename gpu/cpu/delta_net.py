"""The gated delta net, token by token. gpu/delta_net.py has its equations."""

from __future__ import annotations

from functools import reduce

import numpy as np

from ..batch import Batch
from ..delta_net import CONV_TAPS, DELTA_HEAD, UNIT_EPSILON, DeltaNetWeights, state_type
from .matmul import Floats
from .packed_kv import Array


def delta_net(
    batch: Batch, qkvz: Floats, ab: Floats, weights: DeltaNetWeights, pool: Array, out: Floats
) -> None:
    states = pool.view(state_type(qkvz.dtype))[..., 0]
    heads, channels = states.shape[1], _channels(states.shape[1], qkvz.shape[1])
    taps = weights.conv[channels]
    for item in batch.recurrent_items[: batch.counts[0]["recurrent_items"]].tolist():
        row, _, tokens, kept, source, slot, snapshot, snapshot_tokens = item
        rows = slice(row, row + tokens)
        first = states[source] if source >= 0 else np.zeros(heads, states.dtype)
        matrix = first["matrix"].copy()
        inputs = np.concatenate([first["history"].swapaxes(0, 1), qkvz[rows][:, channels]])
        mixed = _silu(
            reduce(np.add, (inputs[tap : tap + tokens] * taps[..., tap] for tap in range(CONV_TAPS)))
        )
        q, k, v = _unit(mixed[:, :, 0]) * DELTA_HEAD**-0.5, _unit(mixed[:, :, 1]), mixed[:, :, 2]
        alpha = np.exp(-weights.rates * np.logaddexp(0, ab[rows, :heads] + weights.dt_bias))
        beta = 1 / (1 + np.exp(-ab[rows, heads:]))
        read = np.empty_like(v)
        for t in range(tokens):
            matrix *= alpha[t, :, None, None]
            delta = beta[t, :, None, None] * (v[t, :, :, None] - matrix @ k[t, :, :, None])
            matrix += delta * k[t, :, None, :]
            read[t] = (matrix @ q[t, :, :, None])[..., 0]
            for entry, done in ((slot, kept), (snapshot, snapshot_tokens)):
                if t + 1 == done:
                    states["matrix"][entry] = matrix
                    states["history"][entry] = inputs[done : done + CONV_TAPS - 1].swapaxes(0, 1)
        read *= weights.norm.gain / np.sqrt((read * read).mean(-1, keepdims=True) + weights.norm.epsilon)
        out[rows] = read.reshape(tokens, -1) * _silu(qkvz[rows, -heads * DELTA_HEAD :])


def _channels(heads: int, width: int) -> Array:
    """The columns of each value head's q, k and v, as [heads][3][DELTA_HEAD]."""
    key_heads, own = width // (2 * DELTA_HEAD) - heads, np.arange(heads)
    shared = own // (heads // key_heads)
    first = np.stack([shared, key_heads + shared, 2 * key_heads + own], axis=1)
    return first[..., None] * DELTA_HEAD + np.arange(DELTA_HEAD)


def _silu(x: Floats) -> Floats:
    gated: Floats = x / (1 + np.exp(-x))
    return gated


def _unit(x: Floats) -> Floats:
    unit: Floats = x / np.sqrt((x * x).sum(-1, keepdims=True) + UNIT_EPSILON)
    return unit
