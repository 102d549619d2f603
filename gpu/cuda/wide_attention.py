"""The launcher for attention over heads of 512, and over the latent: see cuda_src/attention/wide.cuh."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from ..attention import AttentionOptions, AttentionShape
from ..batch import Batch, ShapeWork
from ..device import Norm
from ..driver import Card, DeviceError
from ..kv_cache import KV_BITS, LayerCache, record_type
from ..latent_cache import LATENT, TURNED, latent_record_type
from ..splits import most_splits
from ..tables import Tables
from .array import Array, expect
from .attention_splits import PARTIAL_TAIL, shape_works
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory
from .tuning import Tuning

WIDE_HEAD = 512
QUERIES, WARPS = 64, 8  # of an item, and of a block
WIDE_SHARED_BYTES = 99 << 10  # SHARED_BYTES in wide_attention.cu


def is_wide(shape: AttentionShape) -> bool:
    return bool(shape.latent) or shape.head_size == WIDE_HEAD


def wide_record_type(shape: AttentionShape, bits: int, dtype: np.dtype[Any]) -> np.dtype[np.void]:
    return latent_record_type(bits, dtype) if shape.latent else record_type(bits, WIDE_HEAD, dtype)


def wide_sources(
    dtype: np.dtype[Any], kv_bits: Iterable[int] = KV_BITS, latents: Iterable[bool] = (False, True)
) -> list[Source]:
    own = (
        source_of(f"attention/wide_{name}", dtype, HEAD=WIDE_HEAD, KV_BITS=bits, LATENT=latent)
        for bits, latent, name in product(kv_bits, latents, ("prepare", "attention"))
    )
    return [*own, source_of("attention/wide_merge", dtype, HEAD=WIDE_HEAD)]


class WideAttention:
    """One shape's three launches: prepare, attend and merge. Prefill items take the last two again."""

    def __init__(
        self,
        kernels: Kernels,
        memory: Memory,
        card: Card,
        dtype: np.dtype[Any],
        shape: AttentionShape,
        invariant: bool,
        tuning: Tuning,
    ) -> None:
        self._kernels, self._dtype, self._shape = kernels, dtype, shape
        self._sources = {bits: self.sources(dtype, shape, bits, card.shared_bytes) for bits in KV_BITS}
        whole = ShapeWork(shape.group, 1, decode_queries=QUERIES, prefill_queries=QUERIES)
        blocks = 1, shape.kv_heads  # one fills an SM's registers
        self.works = shape_works(card, whole, invariant, blocks, blocks)
        queries = max(most_splits(self.works[0].wave) * shape.kv_heads * QUERIES, 1)
        self._partials = memory.empty((queries, WIDE_HEAD + PARTIAL_TAIL), np.float32)

    @staticmethod
    def sources(dtype: np.dtype[Any], shape: AttentionShape, bits: int, shared_bytes: int) -> list[Source]:
        subject = "latent attention" if shape.latent else f"attention over heads of {WIDE_HEAD}"
        if shared_bytes < WIDE_SHARED_BYTES:
            raise DeviceError(
                f"the model's {subject} needs {WIDE_SHARED_BYTES >> 10} KiB of shared memory, and this card "
                f"has {shared_bytes >> 10}: use a card from sm_80 on, or --device cpu"
            )
        if shape.window:
            raise DeviceError(f"the GPU's {subject} has no sliding window: use --device cpu")
        if shape.latent and (shape.latent, shape.head_size) != (LATENT, LATENT + TURNED):
            raise DeviceError(f"the GPU takes only latents of {LATENT} and {TURNED}: use --device cpu")
        return wide_sources(dtype, [bits], [bool(shape.latent)])

    def attend(
        self,
        batch: Batch,
        tables: Tables,
        qkv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm | None,
        options: AttentionOptions,
    ) -> None:
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        parts = (qkv.shape[1] // WIDE_HEAD - heads) // kv_heads  # none, keys, or keys and values
        if parts > 2:
            raise DeviceError(f"the GPU's attention over heads of {WIDE_HEAD} has no gates: use --device cpu")
        expect(qkv, (len(batch.rows), (heads + parts * kv_heads) * WIDE_HEAD), self._dtype)
        expect(rope, (len(rope), min(rope.shape[1] // 8 * 8, WIDE_HEAD // 2), 2), np.float32)
        if (centres := cache.format.centres) is not None:
            expect(centres, (kv_heads, 1 + tables.pages.shape[1], WIDE_HEAD), np.float16)
        if norm:
            expect(norm.gain, (len(norm.gain), WIDE_HEAD), np.float32)
        inputs = {
            "queries": qkv,
            "projected": qkv,
            "first_key": heads * WIDE_HEAD,
            "first_value": qkv.shape[1] - kv_heads * WIDE_HEAD,
            "stored": 2 * kv_heads if parts else 0,
            "normed": len(norm.gain) if norm else 0,
        }
        self._launch(batch, tables, inputs, None, False, rope, cache, out, norm, options)

    def attend_latent(
        self,
        batch: Batch,
        tables: Tables,
        absorbed: Array,
        q: Array,
        kv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm,
        options: AttentionOptions,
        adjacent: bool = True,
    ) -> None:
        rows, heads = len(batch.rows), self._shape.heads
        expect(absorbed, (rows, heads * LATENT), self._dtype)
        expect(q, (rows, heads * max(q.shape[1] // heads, TURNED)), self._dtype)
        expect(kv, (rows, max(kv.shape[1] // 8 * 8, LATENT + TURNED)), self._dtype)
        expect(rope, (len(rope), TURNED // 2, 2), np.float32)
        expect(norm.gain, (LATENT,), np.float32)
        first = kv.shape[1] - LATENT - TURNED
        inputs = {"queries": absorbed, "projected": kv, "first_key": first, "first_value": first}
        inputs |= {"stored": 1, "normed": 1}
        self._launch(batch, tables, inputs, q, adjacent, rope, cache, out, norm, options)

    def _launch(
        self,
        batch: Batch,
        tables: Tables,
        inputs: dict[str, Any],
        q: Array | None,
        adjacent: bool,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm | None,
        options: AttentionOptions,
    ) -> None:
        """`inputs` are wide_prepare's own arguments."""
        shape, format, rows = self._shape, cache.format, len(batch.rows)
        if cache.window or options.sinks is not None or options.position_beta:
            raise DeviceError(
                f"the GPU's attention for {shape} has no window, sinks or scale by position: use --device cpu"
            )
        record_bytes = wide_record_type(shape, format.bits, self._dtype).itemsize
        expect(cache.pool, (len(cache.pool), shape.kv_heads, record_bytes), np.uint8)
        expect(out, (rows, shape.heads * WIDE_HEAD), self._dtype)
        prepare, attend, merge = (self._kernels[source] for source in self._sources[format.bits])
        common: dict[str, Any] = {"counts": batch.counts[options.shape :], "heads": shape.heads, "out": out}
        paged: dict[str, Any] = {
            "pages": tables.pages,
            "slot_pages": tables.pages.shape[1],
            "pool": cache.pool,
            "centres": format.centres,
            "rope": rope,
            "rope_starts": tables.rope_starts,
            "adjacent": adjacent,
        }
        prepare.launch(
            (rows, -(-(shape.heads + inputs["stored"]) // WARPS)),
            rows=batch.rows,
            query_width=inputs["queries"].shape[1],
            width=inputs["projected"].shape[1],
            gains=norm.gain if norm else None,
            epsilon=norm.epsilon if norm else 0.0,
            pairs=rope.shape[1],
            kv_heads=shape.kv_heads,
            scales=format.scales,
            **inputs,
            **paged,
            **common,
        )
        scale = float(shape.head_size**-0.5 if options.scale is None else options.scale)
        turning: dict[str, Any] = {"q": q, "q_width": q.shape[1] // shape.heads if q else 0}
        common |= {"group": shape.group, "partials": self._partials}
        for name, table in (("prefill_items", batch.prefill_items), ("decode_items", batch.decode_items)):
            if items := table[options.shape]:
                grid = (shape.kv_heads, len(items))
                own = {"prefill_items": None, "decode_items": None, name: items, **common}
                attend.launch(grid, WIDE_SHARED_BYTES, scale=scale, **turning, **paged, **own)
                merge.launch(grid, scales=format.scales, **own)
