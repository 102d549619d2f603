"""Latent attention in its absorbed form, and the matmul for each head on either side of it."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter

import numpy as np

from ..kv_cache import PLAIN, QUERY, VALUE, KvFormat, LayerCache
from ..latent_cache import LATENT, TURNED, latent_record_type
from ..norm import Norm
from ..spans import PAGE_TOKENS, pages_for
from ..tables import Tables
from . import packed_kv
from .matmul import Floats, rms_norm
from .packed_kv import Array


def matmul_heads(x: Floats, weights: Floats, out: Floats) -> None:
    heads, _, inputs = weights.shape
    by_head = x.reshape(len(x), heads, -1)[..., :inputs].transpose(1, 2, 0)
    out[:] = (weights @ by_head).transpose(2, 0, 1).reshape(out.shape)


def turn(x: Floats, cos_sin: Floats, adjacent: bool) -> Floats:
    """RoPE on [rows][heads][TURNED], which leaves each pair side by side."""
    first, second = (x[..., 0::2], x[..., 1::2]) if adjacent else np.split(x, 2, axis=2)
    cos, sin = cos_sin[:, None, :, 0], cos_sin[:, None, :, 1]
    return np.stack([first * cos - second * sin, second * cos + first * sin], axis=3).reshape(x.shape)


def attend_latent(
    rows: Array,
    tables: Tables,
    absorbed: Floats,
    q: Floats,
    kv: Floats,
    rope: Floats,
    cache: LayerCache,
    out: Floats,
    norm: Norm,
    scale: float,
    adjacent: bool,
) -> None:
    format, starts = cache.format, tables.rope_starts
    records = cache.pool.view(latent_record_type(format.bits, kv.dtype))[..., 0]
    cos_sin = rope[rows["position"] + (0 if starts is None else starts[rows["slot"]])]
    latents = rms_norm(kv[:, -LATENT - TURNED : -TURNED], norm)
    store(records, format, rows, tables.pages, latents, turn(kv[:, None, -TURNED:], cos_sin, adjacent))
    queries = make_queries(absorbed, q, cos_sin, format, adjacent) * np.float32(scale)
    attend_stored(records, format, rows, tables.pages, queries, out)


def make_queries(absorbed: Floats, q: Floats, cos_sin: Floats, format: KvFormat, adjacent: bool) -> Floats:
    """[rows][heads][LATENT + TURNED], in the cache's basis."""
    plain = absorbed.reshape(len(absorbed), -1, LATENT)
    if format.bits != PLAIN:
        plain = packed_kv.to_cache_basis(plain, format, QUERY)
    turned = turn(q.reshape(*plain.shape[:2], -1)[..., -TURNED:], cos_sin, adjacent)
    return np.concatenate([plain, turned], axis=2)


def attend_stored(
    records: Array, format: KvFormat, rows: Array, pages: Array, queries: Floats, out: Floats
) -> None:
    start = 0
    for slot, span in groupby(rows.tolist(), itemgetter(0)):
        positions = [position for _, position in span]
        own, start = slice(start, start + len(positions)), start + len(positions)
        mixed = _attend_span(queries[own], load(records, format, pages[slot], positions[-1] + 1))
        mixed = mixed if format.bits == PLAIN else packed_kv.from_cache_basis(mixed, format)
        out[own] = mixed.reshape(len(mixed), -1)


def store(records: Array, format: KvFormat, rows: Array, pages: Array, latents: Floats, keys: Floats) -> None:
    """`latents` is [rows][LATENT], and `keys` is [rows][1][TURNED]."""
    positions = rows["position"]
    own_pages, tokens = pages[rows["slot"], positions // PAGE_TOKENS], positions % PAGE_TOKENS
    records["turned"][own_pages, :, tokens] = keys
    if format.bits == PLAIN:
        records["heads"][own_pages, 0, 0, tokens] = latents
    else:
        heads = packed_kv.to_cache_basis(latents[:, None], format, VALUE)[:, None]
        packed_kv.store(records, format, own_pages, positions, heads)


def load(records: Array, format: KvFormat, pages: Array, stop: int) -> Floats:
    """One request's [stop][LATENT + TURNED], with the latents in the cache's basis."""
    own = records[pages[: pages_for(stop)]]
    latents = own["heads"] if format.bits == PLAIN else packed_kv.load(own, format, range(stop))
    parts = [latents.reshape(-1, LATENT)[:stop], own["turned"].reshape(-1, TURNED)[:stop]]
    return np.concatenate([part.astype(np.float32, copy=False) for part in parts], axis=1)


def _attend_span(queries: Floats, keys: Floats) -> Floats:
    """The queries, [tokens][heads][LATENT + TURNED], are those of the last keys."""
    tokens, heads, size = queries.shape
    scores = (queries.reshape(-1, size) @ keys.T).reshape(tokens, heads, -1)
    np.copyto(scores[..., -tokens:], -np.inf, where=~np.tri(tokens, dtype=bool)[:, None])
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores).reshape(tokens * heads, -1)
    mixed: Floats = weights @ keys[:, :LATENT] / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(tokens, heads, LATENT)
