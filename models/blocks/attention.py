"""Causal self-attention, with grouped queries (GQA; Ainslie et al., 2023), RoPE and a paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, Device, Norm, upload
from ...gpu.formats.base import Cut
from ...gpu.kv_cache import LayerCache, record_type
from ..rope import Rope
from .block import Block, BlockConfig, BlockWeights, MatrixConfig, split_heads
from .linear import Partial
from .state import StateAllocator
from .step import Input, Step

HEAD_SIZES = (64, 80, 96, 128, 256)
STORED_HEAD_SIZES = (64, 128)  # those that every card runs; 256 needs sm_80


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(BlockConfig):
    heads: range  # those that this rank holds
    kv_heads: range
    head_size: int
    rope: Rope
    window: int | None = None  # a token sees itself and the window - 1 before it
    qk_norm: bool = False  # each query and key head is normed before RoPE
    gated: bool = False  # the output is multiplied by sigmoid(q_gate x) (Qiu et al., 2025). Not if padded.
    biases: frozenset[str] = frozenset()  # by role

    @property
    def stored_head_size(self) -> int:
        """In the kernels and the KV cache, a head is padded to a power of two."""
        return max(1 << (self.head_size - 1).bit_length(), 64)

    @property
    def gains(self) -> dict[str, int]:
        of_heads = {"q_norm": self.head_size, "k_norm": self.head_size} if self.qk_norm else {}
        return {"attention_norm": self.hidden} | of_heads

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        size, hidden = self.head_size, range(self.hidden)
        queries, keys = (range(size * each.start, size * each.stop) for each in (self.heads, self.kv_heads))
        gate = {"q_gate": Cut(queries, hidden)} if self.gated else {}
        cuts = {
            "qkv": {"q": Cut(queries, hidden), "k": Cut(keys, hidden), "v": Cut(keys, hidden), **gate},
            "o": {"o": Cut(hidden, queries)},
        }
        return {
            name: {role: MatrixConfig(cut, role in self.biases) for role, cut in parts.items()}
            for name, parts in cuts.items()
        }

    def page_bytes(self, kv_bits: int, kv_dtype: np.dtype[Any]) -> int:
        return len(self.kv_heads) * record_type(kv_bits, self.stored_head_size, kv_dtype).itemsize

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        parts = split_heads(len(self.heads), len(self.kv_heads), ranks, "query")
        return [replace(self, heads=heads, kv_heads=kv_heads) for heads, kv_heads in parts]

    def load(self, device: Device, weights: BlockWeights) -> Attention:
        return Attention(device, self, weights)


class AttentionState(NamedTuple):
    cache: LayerCache[Array]
    rope: Array  # see `rope_table`


class Attention(Block):
    def __init__(self, device: Device, config: AttentionConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        self.config, size = config, config.stored_head_size
        padded = config.head_size < size
        self.qkv = self.load_column_parallel(device, weights, "qkv")
        self.o = self.load_row_parallel(device, weights, "o", _unpadded_columns(config) if padded else None)
        self.attended = self.declare("attended", (len(config.heads) * size,), device.dtype)
        self.qk_norm = self.prepared = None
        if config.qk_norm:
            gains = np.stack([weights.gains["q_norm"], weights.gains["k_norm"]])
            self.qk_norm = Norm(upload(device, gains), config.norm_eps)
        if padded:
            width = (len(config.heads) + 2 * len(config.kv_heads)) * size
            self.prepared = self.declare("prepared", (width,), device.dtype)

    def new_state(self, allocator: StateAllocator) -> AttentionState:
        config, size = self.config, self.config.stored_head_size
        cache = allocator.kv_cache(len(config.kv_heads), size, config.window)
        return AttentionState(cache, allocator.rope(config.rope, size))

    def forward(self, x: Input, step: Step, state: AttentionState) -> Partial:
        """o(softmax(rope(norm q) rope(norm k)ᵀ / √d) v), with sigmoid(q_gate x) before o if it is gated"""
        qkv, norm, out = self.qkv(x, step), self.qk_norm, step[self.attended]
        if self.prepared:
            step.device.prepare_heads(qkv, norm, step[self.prepared])
            qkv, norm = step[self.prepared], None
        tables = step.tables.for_layer(state.cache.window)
        step.device.attend(step.batch, tables, qkv, state.rope, state.cache, out, norm=norm)
        return self.o(out, step)


def _unpadded_columns(config: AttentionConfig) -> NDArray[np.int32]:
    """Each half of a head is padded at its end."""
    columns = np.arange(len(config.heads) * config.stored_head_size, dtype=np.int32)
    return columns.reshape(2 * len(config.heads), -1)[:, : config.head_size // 2].ravel()
