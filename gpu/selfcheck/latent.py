"""Latent attention, in the same two halves as attention.py has."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..attention import AttentionOptions
from ..batch import ROW, AttentionWork
from ..cpu import latent as reference
from ..cpu import packed_kv
from ..cpu.matmul import Floats, rms_norm
from ..device import Device, Norm, upload, upload_batch, upload_format
from ..kv_cache import PLAIN, VALUE, KvFormat, LayerCache, scales_for
from ..latent_cache import LATENT, TURNED, latent_record_type
from ..spans import Span, pages_for
from ..tables import Tables
from .error import activation_rounding, error_ratio, random_values

SCALE = 0.03
UNREAD = 8  # channels before those that attention takes, in each head of q and in a row of kv


def random_latent_format(bits: int) -> KvFormat:
    """One that suits latents of normal values."""
    rng, shape = np.random.default_rng(bits), (1, LATENT)
    factors = rng.choice([-1, 1], shape) * rng.uniform(0.7, 1.4, shape) / LATENT**0.5
    return KvFormat() if bits == PLAIN else KvFormat(bits, scales_for(factors, factors))


def latent_error_ratio(
    device: Device, spans: Sequence[Span], work: AttentionWork, bits: int, shape: int, adjacent: bool
) -> float:
    """Spans take slots 0, 1, 2 and so on. Pages are shuffled, and hold NaN where nothing was written."""
    rng, heads = np.random.default_rng(0), device.capacity.attention[shape].heads
    longest = max(span.stop for span in spans)
    pages = rng.permutation(len(spans) * pages_for(longest)).astype(np.int32).reshape(len(spans), -1)
    format, record = random_latent_format(bits), latent_record_type(bits, device.kv_dtype)
    angles = rng.uniform(0, 2 * np.pi, (longest, TURNED // 2))
    rope = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    pool = np.full((pages.size, 1, record.itemsize), 0xFF, np.uint8)
    records = pool.view(record)[..., 0]

    earlier = np.array([(span.slot, position) for span in spans for position in range(span.start)], ROW)
    if len(earlier):
        history = rng.standard_normal((len(earlier), LATENT + TURNED), np.float32)
        reference.store(records, format, earlier, pages, history[:, :LATENT], history[:, None, LATENT:])
    rows = np.array([(span.slot, at) for span in spans for at in range(span.start, span.stop)], ROW)
    widths = heads * LATENT, heads * (UNREAD + TURNED), UNREAD + LATENT + TURNED
    inputs = [random_values(rng, (len(rows), width), device.dtype) for width in widths]
    norm = Norm(rng.uniform(0.5, 1.5, LATENT).astype(np.float32), 0.1)

    with device.scratch():
        batch = upload_batch(device, spans, work, pages.shape[1])
        out = device.empty((len(rows), heads * LATENT), device.dtype)
        cache = LayerCache(upload(device, pool), upload_format(device, format))
        tables: Tables = Tables(tokens=None, pages=upload(device, pages), settings=None)
        absorbed, q, kv, turns, gain = (upload(device, each) for each in (*inputs, rope, norm.gain))
        given, options = Norm(gain, norm.epsilon), AttentionOptions(shape, SCALE)
        device.attend_latent(batch, tables, absorbed, q, kv, turns, cache, out, given, options, adjacent)
        got, stored = device.read(out), device.read(cache.pool).view(record)[..., 0]

    (absorbed, q, kv), cos_sin = (each.astype(np.float32) for each in inputs), rope[rows["position"]]
    latents = rms_norm(kv[:, UNREAD:-TURNED], norm)
    keys = reference.turn(kv[:, None, -TURNED:], cos_sin, adjacent)
    reference.store(records, format, rows, pages, latents, keys)
    wanted = np.empty(got.shape, np.float32)
    with np.errstate(all="ignore"):
        queries = reference.make_queries(absorbed, q, cos_sin, format, adjacent) * np.float32(SCALE)
        reference.attend_stored(stored, format, rows, pages, queries, wanted)
        (kept, ours), (history, theirs) = (
            _read_back(each, format, spans, pages) for each in (stored, records)
        )
    if not np.array_equal(kept, history):
        return np.inf

    if bits != PLAIN:
        latents = packed_kv.to_cache_basis(latents[:, None], format, VALUE)[:, 0]
    exact, spread = np.hstack([latents, keys[:, 0]]), np.sqrt(np.square(wanted).mean(axis=1, keepdims=True))
    ratios = [error_ratio(got, wanted, 32 * activation_rounding(device) * spread)]
    for part in (slice(LATENT), slice(LATENT, None)):  # about as near to the exact one as the reference's own
        misses = [np.linalg.norm((each - exact)[:, part], axis=1) for each in (ours, theirs)]
        ratios.append(error_ratio(misses[0], np.zeros(1), 1.4 * misses[1] + 2e-5))
    return max(ratios)


def _read_back(
    records: NDArray[np.void], format: KvFormat, spans: Sequence[Span], pages: NDArray[np.int32]
) -> list[Floats]:
    """The tokens from before the step, and the step's own."""
    parts = [np.split(reference.load(records, format, pages[it.slot], it.stop), [it.start]) for it in spans]
    return [np.concatenate(each) for each in zip(*parts, strict=True)]
