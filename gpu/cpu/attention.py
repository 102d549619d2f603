"""QK norm, and paged causal attention, which reads the step's rows and not the kernels' work items."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter

import numpy as np

from ..device import Capacity, Norm
from ..kv_cache import KEY, PLAIN, QUERY, VALUE, KvFormat, LayerCache, record_type
from ..spans import PAGE_TOKENS, pages_for
from ..tables import Tables
from . import packed_kv
from .matmul import Floats, rms_norm
from .packed_kv import Array

Records = Array  # [pages][kv_heads]

SINE_SIGNS = np.array([[-1], [1]], np.float32)  # for the two halves of a head


def split_gates(capacity: Capacity, qkv: Floats) -> tuple[Floats, Floats]:
    """The queries, keys and values, and then the gates, of which there may be none."""
    width = (capacity.heads + 2 * capacity.kv_heads) * capacity.head_size
    return qkv[:, :width], qkv[:, width:]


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


def rotate(x: Floats, cos_sin: Floats) -> Floats:
    """`x` is [rows][heads][head_size], and `cos_sin` each row's cosines and sines."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    rotated: Floats = halves * cos_sin[:, None, None, :, 0]
    rotated += halves[:, :, ::-1] * (cos_sin[:, None, None, :, 1] * SINE_SIGNS)
    return rotated.reshape(x.shape)


def attend(rows: Array, tables: Tables, qkv: Floats, rope: Floats, cache: LayerCache, out: Floats) -> None:
    pages, rope_starts = tables.pages, tables.rope_starts
    format, head_size = cache.format, 2 * rope.shape[1]
    records = cache.pool.view(record_type(format.bits, head_size, qkv.dtype))[..., 0]
    cos_sin = rope[rows["position"] + (0 if rope_starts is None else rope_starts[rows["slot"]])]
    queries, heads = project(qkv[: len(rows)], cos_sin, format, records.shape[1], head_size)
    store(records, format, rows, pages, heads)
    attend_stored(records, format, rows, pages, queries, out[: len(rows)], cache.window)


def project(
    qkv: Floats, cos_sin: Floats, format: KvFormat, kv_heads: int, head_size: int
) -> tuple[Floats, Floats]:
    """The queries, and [rows][kv_heads][2][head_size] keys and values: after RoPE, in the cache's basis."""
    projected = qkv.reshape(len(qkv), -1, head_size)
    rotated = rotate(projected[:, :-kv_heads], cos_sin)
    roles = {QUERY: rotated[:, :-kv_heads], KEY: rotated[:, -kv_heads:], VALUE: projected[:, -kv_heads:]}
    if format.bits != PLAIN:
        roles = {role: packed_kv.to_cache_basis(heads, format, role) for role, heads in roles.items()}
    paired = np.concatenate([roles[KEY], roles[VALUE]], axis=2)
    return roles[QUERY], paired.reshape(len(qkv), kv_heads, 2, head_size)


def store(records: Records, format: KvFormat, rows: Array, pages: Array, heads: Floats) -> None:
    positions = rows["position"]
    own_pages = pages[rows["slot"], positions // PAGE_TOKENS]
    if format.bits == PLAIN:
        records["heads"][own_pages, :, :, positions % PAGE_TOKENS] = heads
    else:
        packed_kv.store(records, format, own_pages, positions, heads)


def load(records: Records, format: KvFormat, pages: Array, stop: int, start: int = 0) -> Floats:
    """One request's keys and values from `start` to `stop`, as [2][kv_heads][tokens][head_size]."""
    own_pages, skipped = pages[start // PAGE_TOKENS : pages_for(stop)], start % PAGE_TOKENS
    if format.bits != PLAIN:
        return packed_kv.load(records[own_pages], format, range(start - skipped, stop))[:, :, skipped:]
    held: Floats = records["heads"][own_pages].astype(np.float32, copy=False).transpose(2, 1, 0, 3, 4)
    held = held.reshape(2, records.shape[1], len(own_pages) * PAGE_TOKENS, -1)
    return held[:, :, skipped : skipped + stop - start]


def attend_stored(
    records: Records,
    format: KvFormat,
    rows: Array,
    pages: Array,
    queries: Floats,
    out: Floats,
    window: int | None = None,
) -> None:
    scaled = queries * queries.shape[2] ** -0.5
    start = 0
    for slot, span in groupby(rows.tolist(), itemgetter(0)):
        positions = [position for _, position in span]
        stop, length = start + len(positions), positions[-1] + 1
        behind = max(positions[0] + 1 - window, 0) if window else 0
        keys, values = load(records, format, pages[slot], length, behind)
        out[start:stop] = _attend_span(scaled[start:stop], keys, values, window)
        start = stop
    if format.bits != PLAIN:
        out[:] = packed_kv.from_cache_basis(out.reshape(queries.shape), format).reshape(out.shape)


def _attend_span(queries: Floats, keys: Floats, values: Floats, window: int | None) -> Floats:
    """The queries, [tokens][heads][head_size], are those of the last keys, [kv_heads][length][head_size]."""
    tokens = len(queries)
    kv_heads, length, head_size = keys.shape
    grouped = queries.transpose(1, 0, 2).reshape(kv_heads, -1, head_size)
    scores = (grouped @ keys.transpose(0, 2, 1)).reshape(kv_heads, -1, tokens, length)
    if tokens > 1:
        np.copyto(scores[..., -tokens:], -np.inf, where=~np.tri(tokens, dtype=bool))
    if window and length > window:
        np.copyto(scores, -np.inf, where=np.tri(tokens, length, length - tokens - window, dtype=bool))
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores).reshape(kv_heads, -1, length)
    mixed: Floats = weights @ values / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, tokens, head_size).transpose(1, 0, 2).reshape(tokens, -1)
