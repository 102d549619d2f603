"""QK norm, and paged causal attention, which reads the step's rows and not the kernels' work items."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter

import numpy as np

from ..attention import AttentionOptions, AttentionShape
from ..device import Norm
from ..kv_cache import KEY, PLAIN, QUERY, VALUE, KvFormat, LayerCache, record_type
from ..spans import PAGE_TOKENS, pages_for
from ..tables import Tables
from . import packed_kv
from .matmul import Floats, rms_norm
from .packed_kv import Array

Records = Array  # [pages][kv_heads]

SINE_SIGNS = np.array([[-1], [1]], np.float32)  # for the two halves of a head
QUERIES = 128  # at a time, so that most of the masked scores are never computed


def whole_heads(shape: AttentionShape, qkv: Floats, norm: Norm | None) -> tuple[Floats, Floats]:
    """From any row that `Device.attend` takes: q, k and v, or q alone, after their norms; and any gates."""
    size, width = shape.head_size, shape.qkv_heads * shape.head_size
    qkv, gates = qkv[:, :width], qkv[:, width:]
    if qkv.shape[1] == width - shape.kv_heads * size:
        qkv = np.hstack([qkv, qkv[:, shape.heads * size :]])
    if norm:
        qkv = qkv.copy()
        parts = np.hsplit(qkv, [shape.heads * size, (shape.heads + shape.kv_heads) * size])
        for part, gain in zip(parts, norm.gain, strict=False):
            part[:] = rms_norm(part.reshape(-1, size), Norm(gain, norm.epsilon)).reshape(part.shape)
    return qkv, gates


def scale_queries(shape: AttentionShape, qkv: Floats, positions: Array, options: AttentionOptions) -> Floats:
    """So that scores which are divided by sqrt(head_size) are those that `options` ask for."""
    if options.scale is None and not options.position_beta:
        return qkv
    factors = 1 + options.position_beta * np.log1p(positions // options.position_span)
    scaled = qkv[: len(positions)].copy()
    scaled[:, : shape.heads * shape.head_size] *= factors[:, None] * options.query_factor(shape.head_size)
    return scaled


def rotate(x: Floats, cos_sin: Floats) -> Floats:
    """`x` is [rows][heads][head_size], and `cos_sin` each row's cosines and sines."""
    halves = x.reshape(*x.shape[:2], 2, -1)
    rotated: Floats = halves * cos_sin[:, None, None, :, 0]
    rotated += halves[:, :, ::-1] * (cos_sin[:, None, None, :, 1] * SINE_SIGNS)
    return rotated.reshape(x.shape)


def attend(
    rows: Array,
    tables: Tables,
    qkv: Floats,
    rope: Floats,
    cache: LayerCache,
    out: Floats,
    sinks: Floats | None = None,
) -> None:
    """`qkv` is as `whole_heads` leaves it."""
    pages, rope_starts = tables.pages, tables.rope_starts
    format, head_size = cache.format, 2 * rope.shape[1]
    records = cache.pool.view(record_type(format.bits, head_size, qkv.dtype))[..., 0]
    cos_sin = rope[rows["position"] + (0 if rope_starts is None else rope_starts[rows["slot"]])]
    queries, heads = project(qkv[: len(rows)], cos_sin, format, out.shape[1] // head_size, head_size)
    if heads is not None:
        store(records, format, rows, pages, heads)
    attend_stored(records, format, rows, pages, queries, out[: len(rows)], cache.window, sinks)


def project(
    qkv: Floats, cos_sin: Floats, format: KvFormat, heads: int, head_size: int
) -> tuple[Floats, Floats | None]:
    """Queries, and any [rows][kv_heads][2][head_size] keys and values: after RoPE, in the cache's basis."""

    def in_basis(x: Floats, role: int) -> Floats:
        return x if format.bits == PLAIN else packed_kv.to_cache_basis(x, format, role)

    projected = qkv.reshape(len(qkv), -1, head_size)
    kv_heads = (projected.shape[1] - heads) // 2
    rotated = rotate(projected[:, : heads + kv_heads], cos_sin)
    queries = in_basis(rotated[:, :heads], QUERY)
    if not kv_heads:
        return queries, None
    paired = [in_basis(rotated[:, heads:], KEY), in_basis(projected[:, -kv_heads:], VALUE)]
    return queries, np.concatenate(paired, axis=2).reshape(len(qkv), kv_heads, 2, head_size)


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
    sinks: Floats | None = None,
) -> None:
    scaled = queries * queries.shape[2] ** -0.5
    start = 0
    for slot, span in groupby(rows.tolist(), itemgetter(0)):
        positions = [position for _, position in span]
        stop, length = start + len(positions), positions[-1] + 1
        behind = max(positions[0] + 1 - window, 0) if window else 0
        keys, values = load(records, format, pages[slot], length, behind)
        for first in range(start, stop, QUERIES):
            own = slice(first, min(first + QUERIES, stop))
            seen = keys.shape[1] - (stop - own.stop)
            out[own] = _attend_span(scaled[own], keys[:, :seen], values[:, :seen], window, sinks)
        start = stop
    if format.bits != PLAIN:
        out[:] = packed_kv.from_cache_basis(out.reshape(queries.shape), format).reshape(out.shape)


def _attend_span(
    queries: Floats, keys: Floats, values: Floats, window: int | None, sinks: Floats | None
) -> Floats:
    """The queries, [tokens][heads][head_size], are those of the last keys, [kv_heads][length][head_size]."""
    tokens = len(queries)
    kv_heads, length, head_size = keys.shape
    grouped = queries.transpose(1, 0, 2).reshape(kv_heads, -1, head_size)
    scores = (grouped @ keys.transpose(0, 2, 1)).reshape(kv_heads, -1, tokens, length)
    if tokens > 1:
        np.copyto(scores[..., -tokens:], -np.inf, where=~np.tri(tokens, dtype=bool))
    if window and length > window:
        np.copyto(scores, -np.inf, where=np.tri(tokens, length, length - tokens - window, dtype=bool))
    top = scores.max(axis=-1, keepdims=True)
    scores -= top
    weights = np.exp(scores, out=scores).reshape(kv_heads, -1, length)
    totals = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(np.minimum(sinks.reshape(kv_heads, -1, 1, 1) - top, 80)).reshape(totals.shape)
    mixed: Floats = weights @ values / totals
    return mixed.reshape(-1, tokens, head_size).transpose(1, 0, 2).reshape(tokens, -1)
