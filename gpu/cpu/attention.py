"""Paged causal attention. It reads the step's rows, so it shares no planning with the kernels."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..spans import PAGE_TOKENS, pages_for
from .matmul import Floats


def rotate(x: Floats, turns: Floats) -> Floats:
    """`x` is [rows][heads][head_size], and `turns` each row's cosines and sines."""
    cos, sin = turns[:, None, :, 0], turns[:, None, :, 1]
    low, high = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def attend(
    rows: NDArray[Any], pages: NDArray[np.int32], qkv: Floats, rope: Floats, cache: Floats, out: Floats
) -> None:
    _, kv_heads, _, _, head_size = cache.shape
    slots, positions = rows["slot"], rows["position"]
    projected = qkv[: len(rows)].reshape(len(rows), -1, head_size)
    rotated = rotate(projected[:, :-kv_heads], rope[positions])
    own_pages, offsets = pages[slots, positions // PAGE_TOKENS], positions % PAGE_TOKENS
    cache[own_pages, :, 0, offsets] = rotated[:, -kv_heads:]
    cache[own_pages, :, 1, offsets] = projected[:, -kv_heads:]

    queries = rotated[:, :-kv_heads] * np.float32(head_size**-0.5)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(slots)) + 1), len(rows)]):
        length = int(positions[stop - 1]) + 1
        held = cache[pages[slots[start], : pages_for(length)]].transpose(2, 1, 0, 3, 4)
        keys, values = held.reshape(2, kv_heads, -1, head_size)[:, :, :length]
        out[start:stop] = _attend_span(queries[start:stop], keys, values)


def _attend_span(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """The queries, [tokens][heads][head_size], are those of the last keys, [kv_heads][length][head_size]."""
    tokens = len(queries)
    kv_heads, length, head_size = keys.shape
    grouped = queries.transpose(1, 0, 2).reshape(kv_heads, -1, head_size)
    scores = (grouped @ keys.transpose(0, 2, 1)).reshape(kv_heads, -1, tokens, length)
    if tokens > 1:
        np.copyto(scores[..., -tokens:], -np.inf, where=~np.tri(tokens, dtype=bool))
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores).reshape(kv_heads, -1, length)
    mixed: Floats = weights @ values / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, tokens, head_size).transpose(1, 0, 2).reshape(tokens, -1)
