"""Launchers for paged attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batch import MAX_DECODE_GROUP, PREFILL_QUERIES, AttentionWork, Batch
from ..device import Capacity
from ..driver import Card
from ..spans import PAGE_TOKENS
from ..tables import Tables
from .array import DeviceArray, expect
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory


@dataclass(frozen=True, slots=True)
class AttentionBuild:
    """The three kernels, for one head size on one kind of card."""

    append: Source
    decode: Source
    decode_shared_bytes: int
    prefill: Source
    prefill_shared_bytes: int


def attention_build(dtype: np.dtype[Any], head_size: int, shared_bytes: int) -> AttentionBuild:
    head_bytes = 2 * head_size
    page_bytes, query_bytes = 2 * PAGE_TOKENS * head_bytes, MAX_DECODE_GROUP * head_bytes
    stages = 3 if 2 * (query_bytes + 3 * page_bytes) < shared_bytes else 2  # two blocks to an SM come first
    # Two tiles to a warp halve the reads of shared memory, which is what holds back a data-centre card's
    # tensor cores. The other cards fit one block to an SM, and do better with twice the warps.
    tiles = 2 if shared_bytes > 100 << 10 else 1
    return AttentionBuild(
        append=source_of("kv_append", dtype, HEAD=head_size),
        decode=source_of("attention_decode", dtype, HEAD=head_size, STAGES=stages),
        decode_shared_bytes=query_bytes + stages * page_bytes,
        prefill=source_of("attention_prefill", dtype, HEAD=head_size, WARP_TILES=tiles),
        prefill_shared_bytes=PREFILL_QUERIES * head_bytes + 2 * page_bytes,
    )


class Attention:
    def __init__(
        self, kernels: Kernels, memory: Memory, card: Card, dtype: np.dtype[Any], capacity: Capacity
    ) -> None:
        self._kernels, self._dtype, self._capacity = kernels, dtype, capacity
        self.build = attention_build(dtype, capacity.head_size, card.shared_bytes)
        blocks = card.sms * min(2, card.shared_bytes // self.build.decode_shared_bytes)
        self.work = AttentionWork(
            capacity.heads // capacity.kv_heads, wave=max(1, blocks // capacity.kv_heads)
        )
        items = self.work.most(capacity.rows, capacity.slots, 0).decode_items
        self._partials = memory.empty((items, capacity.heads, capacity.head_size + 8), np.float32)
        self._counters = memory.zeros((items, capacity.kv_heads), np.uint32)

    def attend(
        self,
        batch: Batch[DeviceArray],
        tables: Tables[DeviceArray],
        qkv: DeviceArray,
        rope: DeviceArray,
        cache: DeviceArray,
        out: DeviceArray,
    ) -> None:
        heads, kv_heads, head_size = self._capacity.heads, self._capacity.kv_heads, self._capacity.head_size
        rows, build = len(batch.rows), self.build
        expect(qkv, (rows, (heads + 2 * kv_heads) * head_size), self._dtype)
        expect(out, (rows, heads * head_size), self._dtype)
        expect(cache, (len(cache), kv_heads, 2, PAGE_TOKENS, head_size), self._dtype)
        common: dict[str, Any] = {
            "counts": batch.counts,
            "pages": tables.pages,
            "slot_pages": tables.pages.shape[1],
            "qkv": qkv,
            "rope": rope,
            "heads": heads,
            "kv_heads": kv_heads,
            "cache": cache,
        }
        if items := batch.prefill_items:
            self._kernels[build.append].launch((rows,), rows=batch.rows, **common)
            self._kernels[build.prefill].launch(
                (kv_heads, len(items)), build.prefill_shared_bytes, items=items, out=out, **common
            )
        if items := batch.decode_items:
            self._kernels[build.decode].launch(
                (kv_heads, len(items)),
                build.decode_shared_bytes,
                items=items,
                out=out,
                partials=self._partials,
                counters=self._counters,
                **common,
            )
