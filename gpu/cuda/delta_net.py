"""Launchers for the gated delta net: one fused kernel for short spans, and three for chunked ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..batch import CHUNK_TOKENS, Batch
from ..delta_net import CONV_TAPS, DELTA_HEAD, DeltaNetWeights, pool_shape
from ..device import Capacity
from ..driver import Card, DeviceError
from .array import Array, expect
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory

OLDEST_ARCH = 80
KEY_ROW_BYTES, VALUE_ROW_BYTES = 512, 448  # KeyRow and ValueRow in chunks.cuh
RECURRENT_BLOCKS = 2  # that share an SM
SCAN_BLOCKS = 2  # for each value head
SCAN_SHARED_BYTES = 3 * CHUNK_TOKENS * (528 + 272)  # a ring of three `Stage`

SCAN = source_of("delta_net/delta_scan", np.dtype(np.float16))  # it never sees activations


def delta_net_sources(dtype: np.dtype[Any]) -> list[Source]:
    return [
        *(source_of(f"delta_net/delta_{name}", dtype) for name in ("recurrent", "prepare", "finish")),
        SCAN,
    ]


class DeltaNetLauncher:
    def __init__(
        self, kernels: Kernels, memory: Memory, card: Card, dtype: np.dtype[Any], capacity: Capacity
    ) -> None:
        if card.arch < OLDEST_ARCH:
            raise DeviceError(
                f"the model has a gated delta net, whose kernels need sm_{OLDEST_ARCH}, and this card is "
                f"sm_{card.arch}: use another card, or --device cpu"
            )
        self._kernels, self._dtype = kernels, dtype
        self._key_heads, self._heads = capacity.delta_key_heads, capacity.delta_value_heads
        self._recurrent, self._prepare, self._finish, _ = delta_net_sources(dtype)
        self._wave = max(1, RECURRENT_BLOCKS * card.sms // self._heads)  # the items that fill the card
        self._room = room = 1 if capacity.batch_invariant else capacity.rows  # that flag chunks nothing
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
        expect(weights.conv, ((2 * key_heads + heads) * DELTA_HEAD, CONV_TAPS), np.float32)
        for each, length in (
            (weights.rates, heads),
            (weights.dt_bias, heads),
            (weights.norm.gain, DELTA_HEAD),
        ):
            expect(each, (length,), np.float32)
        common: dict[str, Any] = {
            "counts": batch.counts,
            "key_heads": key_heads,
            "heads": heads,
            "pool": pool,
        }
        inputs = {"ab": ab, "conv": weights.conv, "rates": weights.rates, "dt_bias": weights.dt_bias}
        outputs: dict[str, Any] = {"gain": weights.norm.gain, "epsilon": weights.norm.epsilon, "out": out}
        if chunks := batch.chunks:
            if rows > self._room:
                raise ValueError(f"the delta net has room to chunk {self._room} rows, and was given {rows}")
            items, keys = batch.chunked_items, self._key_rows
            chunked = {**common, "items": items, "room": self._room, "value_rows": self._value_rows}
            self._kernels[self._prepare].launch(
                (key_heads, len(chunks)), chunks=chunks, qkvz=qkvz, key_rows=keys, **inputs, **chunked
            )
            self._kernels[SCAN].launch(
                (SCAN_BLOCKS * heads, len(items)), SCAN_SHARED_BYTES, key_rows=keys, **chunked
            )
            self._kernels[self._finish].launch(
                (heads, len(chunks)), chunks=chunks, qkvz=qkvz, **outputs, **chunked
            )
        if items := batch.recurrent_items:
            # A prefill's graph has an item for every slot, and few may be live. Each wave of idle blocks
            # would wait on memory for its count, so one wave takes all the items.
            at_once = min(len(items), self._wave) if chunks else len(items)
            self._kernels[self._recurrent].launch(
                (heads, at_once), items=items, qkvz=qkvz, **inputs, **outputs, **common
            )
