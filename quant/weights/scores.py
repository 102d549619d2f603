"""Which errors in a head's queries and keys change its attention.

Keys vary in few directions, and an error in a query matters only along those. The same holds the other way
round. So the outputs of `q` and `k` have a Hessian too, one for each head, as in BoA (Kim et al., 2024). It
is estimated here as the covariance of their gradients, for a random gradient at the head's output.
"""

from __future__ import annotations

import numpy as np

from ...gpu.cpu.attention import rotate
from ...models.blocks.attention import AttentionConfig
from ...models.blocks.block import BlockWeights
from ...models.rope import rope_rows
from .arrays import Floats
from .stepper import Stepper

TOKENS, LENGTH = 2048, 256  # that are sampled in all, and from the start of a window
MIN_TOKENS = 8  # for each channel of a head. With fewer, the rounding would follow chance correlations.
# Of the mean diagonal. No gradient shows what large errors in cheap channels do: a query's and a key's
# multiply, and they lengthen a normed head, which shrinks all of its scores.
DAMPING = 0.25


def score_hessians(stepper: Stepper, weights: BlockWeights, residuals: Floats) -> dict[str, Floats]:
    """[heads][head_size][head_size] for `q` and `k`, or nothing without q, k, v and enough tokens.

    They only steer the rounding, so sliding windows, learnt sinks and gates are left out.
    """
    block, arrays = weights.config, stepper.arrays
    if not isinstance(block, AttentionConfig) or "v" not in block.matrices:
        return {}
    length, size = min(residuals.shape[1], LENGTH), block.head_size
    sampled = residuals[:: -(-len(residuals) * length // TOKENS), :length]
    if len(sampled) * length < MIN_TOKENS * size:
        return {}
    x, rng = stepper.normed(sampled, weights.input_gain), np.random.default_rng(0)
    q, k, v = (
        arrays.host(arrays.linear(x, weights.matrices[role])).reshape(len(sampled), length, -1, size)
        for role in "qkv"
    )
    gains = {role: weights.gains[f"{role}_norm"] for role in "qk" if block.qk_norm}
    turn = rope_rows(block.rope, size, np.arange(length)[:, None])
    back, scale = turn * np.array([1, -1], np.float32), block.score_scale or size**-0.5
    outputs = {"q": q, "k": k}
    sums = {role: np.zeros((each.shape[2], size, size), np.float32) for role, each in outputs.items()}
    for n in range(len(sampled)):
        norms = {role: _HeadNorm(each[n], gains.get(role), block.norm_eps) for role, each in outputs.items()}
        queries, keys = (rotate(norm.output, turn) for norm in norms.values())
        for role, gradient in zip("qk", _gradients(queries * scale, keys, v[n], rng), strict=True):
            by_head = norms[role].backward(rotate(gradient, back)).transpose(1, 0, 2)
            sums[role] += by_head.mT @ by_head
    for role in sums:
        usual = sums[role].diagonal(axis1=1, axis2=2).mean(axis=1)
        sums[role] += DAMPING * usual[:, None, None] * np.eye(size, dtype=np.float32)
    return sums


class _HeadNorm:
    """RMSNorm of each of [tokens][heads][head_size]. With no gain, there is no norm."""

    def __init__(self, heads: Floats, gain: Floats | None, epsilon: float) -> None:
        self._gain, self.output = gain, heads
        if gain is not None:
            self._inverse_rms = ((heads * heads).mean(axis=-1, keepdims=True) + epsilon) ** -0.5
            self._unit = heads * self._inverse_rms
            self.output = self._unit * gain

    def backward(self, gradient: Floats) -> Floats:
        """A head's length does not count, but a channel with a small gain still changes all the others."""
        if self._gain is None:
            return gradient
        direct = gradient * self._gain * self._inverse_rms
        whole: Floats = direct - self._unit * (direct * self._unit).mean(axis=-1, keepdims=True)
        return whole


def _gradients(q: Floats, k: Floats, v: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Of causal attention, at its queries and keys. All are [tokens][heads][head_size]."""
    at_q, at_k, noise = np.empty_like(q), np.zeros_like(k), rng.standard_normal(q.shape, np.float32)
    causal = np.tri(len(q), dtype=np.float32)
    mask = (causal - 1) * 1e30
    for head in range(q.shape[1]):
        kv_head = head * k.shape[1] // q.shape[1]
        scores = q[:, head] @ k[:, kv_head].T + mask
        shares = np.exp((scores - scores.max(axis=1, keepdims=True)).clip(-20)) * causal  # no subnormals
        shares /= shares.sum(axis=1, keepdims=True)
        at_shares = noise[:, head] @ v[:, kv_head].T
        at_scores = shares * (at_shares - np.vecdot(shares, at_shares)[:, None])
        at_q[:, head] = at_scores @ k[:, kv_head]
        at_k[:, kv_head] += at_scores.T @ q[:, head]
    return at_q, at_k
