"""Allocates what blocks keep of each request. It is sized last, from the memory that is left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...gpu.attention import AttentionShape
from ...gpu.device import Array, Device, upload, upload_format
from ...gpu.kv_cache import KvFormat, LayerCache, record_type
from ...gpu.latent_cache import latent_record_type
from ..rope import Rope


@dataclass(slots=True)
class StateAllocator:
    device: Device
    pages: int
    kv_formats: Iterator[KvFormat[NDArray[Any]]]  # one for each block with a KV cache, in order
    rope_table: Callable[[Rope, int], NDArray[np.float32]]  # given the size of a head
    entries: int = 1  # in each pool of recurrent states: one for each slot, and then the snapshots
    window_pages: int = 0  # if not 0, a sliding-window layer has so many in place of `pages`
    latest: dict[AttentionShape, LayerCache[Array]] = field(default_factory=dict)  # for layers that share one
    _ropes: dict[tuple[Rope, int], Array] = field(default_factory=dict)

    def kv_cache(self, kv_heads: int, head_size: int, window: int | None) -> LayerCache[Array]:
        format = next(self.kv_formats, KvFormat())
        record = record_type(format.bits, head_size, self.device.kv_dtype)
        pages = self.window_pages if window and self.window_pages else self.pages
        pool = self.device.empty((pages, kv_heads, record.itemsize), np.uint8)
        return LayerCache(pool, upload_format(self.device, format), window)

    def latent_cache(self) -> LayerCache[Array]:
        format = next(self.kv_formats, KvFormat())
        record = latent_record_type(format.bits, self.device.kv_dtype)
        pool = self.device.empty((self.pages, 1, record.itemsize), np.uint8)
        return LayerCache(pool, upload_format(self.device, format))

    def state_pool(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """[entries][*shape]. It is not cleared, since a span that starts at position 0 reads no entry."""
        return self.device.empty((self.entries, *shape), dtype)

    def rope(self, rope: Rope, head_size: int) -> Array:
        """Blocks with the same settings share a table."""
        if (rope, head_size) not in self._ropes:
            self._ropes[rope, head_size] = upload(self.device, self.rope_table(rope, head_size))
        return self._ropes[rope, head_size]
