"""Attention in two halves: what the device stores, and what it makes of the pages that it then holds.

A value that rounds the other way changes a code, so the two sides' own pages would differ by far more than
the rounding that a kernel is allowed.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..attention import AttentionOptions
from ..batch import ROW, AttentionWork
from ..cpu import attention as reference
from ..cpu.matmul import Floats
from ..device import Device, Norm, upload, upload_batch, upload_format
from ..kv_cache import PLAIN, KvFormat, LayerCache, record_type, scales_for
from ..spans import Span, pages_for
from ..tables import Tables
from .error import activation_rounding, error_ratio, random_values


def random_format(bits: int, kv_heads: int, head_size: int, slot_pages: int) -> KvFormat:
    """One that suits heads of normal values."""
    if bits == PLAIN:
        return KvFormat()
    rng, shape = np.random.default_rng(bits), (2, kv_heads, head_size)
    keys, values = rng.choice([-1, 1], shape) * rng.uniform(0.7, 1.4, shape) / head_size**0.5
    centres = rng.normal(0, 0.5, (kv_heads, 1 + slot_pages, head_size)).astype(np.float16)
    return KvFormat(bits, scales_for(keys, values), centres)


def attention_error_ratio(
    device: Device,
    spans: Sequence[Span],
    work: AttentionWork,
    bits: int,
    window: int | None = None,
    normed: bool = False,
    shape: int = 0,
) -> float:
    """Spans take slots 0, 1, 2 and so on. Pages are shuffled, and hold NaN where nothing was written."""
    rng, capacity = np.random.default_rng(0), device.capacity
    own = capacity.attention[shape]
    heads, kv_heads, size = own.heads, own.kv_heads, own.head_size
    longest = max(span.stop for span in spans)
    pages = rng.permutation(len(spans) * pages_for(longest)).astype(np.int32).reshape(len(spans), -1)
    format = random_format(bits, kv_heads, size, pages.shape[1])
    record = record_type(bits, size, device.kv_dtype)
    angles = rng.uniform(0, 2 * np.pi, (longest, size // 2))
    rope = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    pool = np.full((pages.size, kv_heads, record.itemsize), 0xFF, np.uint8)
    records = pool.view(record)[..., 0]

    earlier = np.array([(span.slot, position) for span in spans for position in range(span.start)], ROW)
    if len(earlier):
        history = rng.standard_normal((len(earlier), kv_heads, 2, size), np.float32)
        reference.store(records, format, earlier, pages, history)
    rows = np.array([(span.slot, at) for span in spans for at in range(span.start, span.stop)], ROW)
    qkv = random_values(
        rng, (len(rows), ((1 + capacity.gated_attention) * heads + 2 * kv_heads) * size), device.dtype
    )
    norm = Norm(rng.uniform(0.5, 1.5, (2, size)).astype(np.float32), 0.1)

    with device.scratch():
        batch = upload_batch(device, spans, work, pages.shape[1])
        out = device.empty((len(rows), heads * size), device.dtype)
        cache = LayerCache(upload(device, pool), upload_format(device, format), window)
        tables: Tables = Tables(tokens=None, pages=upload(device, pages), settings=None)
        given = Norm(upload(device, norm.gain), norm.epsilon) if normed else None
        device.attend(
            batch,
            tables,
            upload(device, qkv),
            upload(device, rope),
            cache,
            out,
            given,
            AttentionOptions(shape),
        )
        got, stored = device.read(out), device.read(cache.pool).view(record)[..., 0]

    projected, gates = reference.whole_heads(own, qkv.astype(np.float32), norm if normed else None)
    queries, exact = reference.project(projected, rope[rows["position"]], format, heads, size)
    assert exact is not None
    reference.store(records, format, rows, pages, exact)
    wanted = np.empty(got.shape, np.float32)
    with np.errstate(all="ignore"):
        reference.attend_stored(stored, format, rows, pages, queries, wanted, window)
        if gates.size:
            wanted /= 1 + np.exp(-gates)
        kept, ours = _read_back(stored, format, spans, pages)
        history, theirs = _read_back(records, format, spans, pages)
    if not np.array_equal(kept, history):
        return np.inf

    unit, spread = activation_rounding(device), np.sqrt(np.square(wanted).mean(axis=1, keepdims=True))
    # Each stored head must be about as near to the exact one as the reference's own is.
    misses = [np.linalg.norm(each - exact, axis=-1) for each in (ours, theirs)]
    return max(
        error_ratio(misses[0], np.zeros(1), 1.4 * misses[1] + 1e-5),
        error_ratio(got, wanted, 32 * unit * spread),
    )


def _read_back(
    records: NDArray[np.void], format: KvFormat, spans: Sequence[Span], pages: NDArray[np.int32]
) -> list[Floats]:
    """The heads from before the step, and the step's own, each as [tokens][kv_heads][2][head_size]."""
    loaded = (
        reference.load(records, format, pages[span.slot], span.stop).transpose(2, 1, 0, 3) for span in spans
    )
    parts = [np.split(heads, [span.start]) for heads, span in zip(loaded, spans, strict=True)]
    return [np.concatenate(each) for each in zip(*parts, strict=True)]
