"""Attention in two halves: what the device stores, and what it makes of the pages that it then holds.

A value that rounds the other way changes a code, so the two sides' own pages would differ by far more than
the rounding that a kernel is allowed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Flag, auto

import numpy as np
from numpy.typing import NDArray

from ..attention import AttentionOptions, AttentionShape
from ..batch import ROW, AttentionWork
from ..cpu import attention as reference
from ..cpu.matmul import Floats
from ..device import Device, Norm, upload, upload_batch, upload_format
from ..kv_cache import PLAIN, KvFormat, LayerCache, record_type, scales_for
from ..spans import Span, pages_for
from ..tables import Tables
from .error import activation_rounding, error_ratio, random_values
from .latent import latent_error_ratio, random_latent_format


class Feature(Flag):
    """What a layer's attention may have beside the usual. A check makes up its own values for each."""

    NONE = 0
    SCALE = auto()
    SCALE_BY_POSITION = auto()
    SINKS = auto()
    VALUE_NORM = auto()  # with QK norm
    K_IS_V = auto()
    SHARED_KV = auto()

    def __str__(self) -> str:
        return ", ".join(str(each.name).lower().replace("_", " ") for each in self)


def random_format(bits: int, kv_heads: int, head_size: int, slot_pages: int) -> KvFormat:
    """One that suits heads of normal values."""
    if bits == PLAIN:
        return KvFormat()
    rng, shape = np.random.default_rng(bits), (2, kv_heads, head_size)
    keys, values = rng.choice([-1, 1], shape) * rng.uniform(0.7, 1.4, shape) / head_size**0.5
    centres = rng.normal(0, 0.5, (kv_heads, 1 + slot_pages, head_size)).astype(np.float16)
    return KvFormat(bits, scales_for(keys, values), centres)


def random_format_for(shape: AttentionShape, bits: int, slot_pages: int) -> KvFormat:
    if shape.latent:
        return random_latent_format(bits)
    return random_format(bits, shape.kv_heads, shape.head_size, slot_pages)


def attention_error_ratio(
    device: Device,
    spans: Sequence[Span],
    work: AttentionWork,
    bits: int,
    window: int | None = None,
    normed: bool = False,
    shape: int = 0,
    features: Feature = Feature.NONE,
) -> float:
    """Spans take slots 0, 1, 2 and so on. Pages are shuffled, and hold NaN where nothing was written."""
    rng, capacity = np.random.default_rng(0), device.capacity
    own = capacity.attention[shape]
    if own.latent:  # it is always normed and has no window, so the cases differ in RoPE's pairs
        return latent_error_ratio(device, spans, work, bits, shape, adjacent=normed)
    heads, kv_heads, size = own.heads, own.kv_heads, own.head_size
    longest = max(span.stop for span in spans)
    pages = rng.permutation(len(spans) * pages_for(longest)).astype(np.int32).reshape(len(spans), -1)
    format = random_format(bits, kv_heads, size, pages.shape[1])
    record = record_type(bits, size, device.kv_dtype)
    angles = rng.uniform(0, 2 * np.pi, (longest, size // 2))
    rope = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    pool = np.full((pages.size, kv_heads, record.itemsize), 0xFF, np.uint8)
    records = pool.view(record)[..., 0]

    shares = Feature.SHARED_KV in features
    filled = [Span(span.slot, span.stop, span.stop, 0) for span in spans] if shares else spans
    earlier = np.array([(span.slot, position) for span in filled for position in range(span.start)], ROW)
    if len(earlier):
        history = rng.standard_normal((len(earlier), kv_heads, 2, size), np.float32)
        reference.store(records, format, earlier, pages, history)
    rows = np.array([(span.slot, at) for span in spans for at in range(span.start, span.stop)], ROW)
    beside = 0 if shares else kv_heads if Feature.K_IS_V in features else 2 * kv_heads
    qkv = random_values(
        rng, (len(rows), ((1 + capacity.gated_attention) * heads + beside) * size), device.dtype
    )
    gains = rng.uniform(0.5, 1.5, (2 + (Feature.VALUE_NORM in features), size)).astype(np.float32)
    norm, options = Norm(gains, 0.1) if normed or len(gains) > 2 else None, _options(own, shape, features)

    with device.scratch():
        batch = upload_batch(device, spans, work.with_waves(window=window), pages.shape[1])
        out = device.empty((len(rows), heads * size), device.dtype)
        cache = LayerCache(upload(device, pool), upload_format(device, format), window)
        tables: Tables = Tables(tokens=None, pages=upload(device, pages), settings=None)
        given = norm and Norm(upload(device, norm.gain), norm.epsilon)
        scoring = replace(options, sinks=None if options.sinks is None else upload(device, options.sinks))
        device.attend(batch, tables, upload(device, qkv), upload(device, rope), cache, out, given, scoring)
        got, stored = device.read(out), device.read(cache.pool).view(record)[..., 0]

    projected, gates = reference.whole_heads(own, qkv.astype(np.float32), norm)
    projected = reference.scale_queries(own, projected, rows["position"], options)
    queries, exact = reference.project(projected, rope[rows["position"]], format, heads, size)
    if exact is not None:
        reference.store(records, format, rows, pages, exact)
    wanted = np.empty(got.shape, np.float32)
    with np.errstate(all="ignore"):
        reference.attend_stored(stored, format, rows, pages, queries, wanted, window, options.sinks)
        if gates.size:
            wanted /= 1 + np.exp(-gates)
        kept, ours = _read_back(stored, format, filled, pages)
        history, theirs = _read_back(records, format, filled, pages)
    if not np.array_equal(kept, history):
        return np.inf

    unit, spread = activation_rounding(device), np.sqrt(np.square(wanted).mean(axis=1, keepdims=True))
    of_output = error_ratio(got, wanted, 32 * unit * spread)
    if exact is None:
        return of_output
    # Each stored head must be about as near to the exact one as the reference's own is.
    misses = [np.linalg.norm(each - exact, axis=-1) for each in (ours, theirs)]
    return max(error_ratio(misses[0], np.zeros(1), 1.4 * misses[1] + 1e-5), of_output)


def _options(shape: AttentionShape, index: int, features: Feature) -> AttentionOptions:
    """The sinks take from a tenth to a half of the weight among 200 keys."""
    return AttentionOptions(
        index,
        scale=0.6 / shape.head_size**0.5 if Feature.SCALE in features else None,
        sinks=np.linspace(6, 4, shape.heads, dtype=np.float32) if Feature.SINKS in features else None,
        position_beta=0.3 * (Feature.SCALE_BY_POSITION in features),
        position_span=63,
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
