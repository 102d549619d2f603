"""Launchers for the gated delta net: one fused kernel for short spans, and three for chunked ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..batch import Batch
from ..delta_net import DELTA_HEAD, DeltaNetWeights, pool_shape
from ..device import Capacity
from .array import Array, expect
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory

KEY_ROW_BYTES, VALUE_ROW_BYTES = 512, 448  # KeyRow and ValueRow in chunks.cuh
SCAN_BLOCKS = 4  # for each value head
SCAN_SHARED_BYTES = 3 * 32 * (528 + 208)  # its ring

SCAN = source_of("delta_net/delta_scan", np.dtype(np.float16))  # it never sees activations


def delta_net_sources(dtype: np.dtype[Any]) -> list[Source]:
    return [
        *(source_of(f"delta_net/delta_{name}", dtype) for name in ("recurrent", "prepare", "finish")),
        SCAN,
    ]


class DeltaNet:
    def __init__(self, kernels: Kernels, memory: Memory, dtype: np.dtype[Any], capacity: Capacity) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._key_heads, self._heads = capacity.delta_key_heads, capacity.delta_value_heads
        self._recurrent, self._prepare, self._finish, _ = delta_net_sources(dtype)
        self._room = room = 1 if capacity.batch_invariant else capacity.rows  # which chunks nothing
        self._key_rows = memory.empty((self._key_heads, room, KEY_ROW_BYTES), np.uint8)
        self._value_rows = memory.empty((self._heads, room, VALUE_ROW_BYTES), np.uint8)

    def run(
        self, batch: Batch, qkvz: Array, ab: Array, weights: DeltaNetWeights, pool: Array, out: Array
    ) -> None:
        rows, heads, key_heads = len(batch.rows), self._heads, self._key_heads
        expect(qkvz, (rows, 2 * (key_heads + heads) * DELTA_HEAD), self._dtype)
        expect(ab, (rows, 2 * heads), np.float32)
        expect(pool, pool_shape(len(pool), heads, self._dtype), np.uint8)
        expect(out, (rows, heads * DELTA_HEAD), self._dtype)
        raise NotImplementedError("the delta net has no CUDA kernels yet")
