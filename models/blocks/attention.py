"""Causal self-attention, with grouped queries (GQA; Ainslie et al., 2023), RoPE and a paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ...gpu.attention import AttentionOptions, AttentionShape
from ...gpu.device import Array, Device, Norm, upload
from ...gpu.formats.base import Cut
from ...gpu.kv_cache import LayerCache, record_type
from ..rope import Rope
from .block import Block, BlockConfig, BlockWeights, MatrixConfig, split_heads
from .linear import Partial
from .state import StateAllocator
from .step import Input, Step

HEAD_SIZES = (64, 80, 96, 128, 256, 512)  # those over 128 need sm_80


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(BlockConfig):
    heads: range  # those that this rank holds
    kv_heads: range
    head_size: int
    rope: Rope
    window: int | None = None  # a token sees itself and the window - 1 before it
    qk_norm: bool = False  # each query and key head is normed before RoPE
    biases: frozenset[str] = frozenset()  # by role
    score_scale: float | None = None  # in place of 1 / sqrt(head_size)
    sinks: bool = False  # each head's softmax has one more logit, with no value (Xiao et al., 2023)
    position_beta: float = 0.0  # a query is multiplied by 1 + beta * ln(1 + position // span)
    position_span: int = 1
    gated: bool = False  # the output is multiplied by sigmoid(q_gate x) (Qiu et al., 2025)
    value_norm: bool = False  # with `qk_norm`: each value head is normed too, with no gain
    k_is_v: bool = False  # values are made from the keys' projection
    shares_kv: bool = False  # it attends over the cache of the latest earlier layer of its shape

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(len(self.heads), len(self.kv_heads), self.head_size, self.window)

    @property
    def gains(self) -> dict[str, int]:
        of_heads = ("q_norm",) if self.shares_kv else ("q_norm", "k_norm")
        return {"attention_norm": self.hidden} | dict.fromkeys(of_heads * self.qk_norm, self.head_size)

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        size, hidden = self.head_size, range(self.hidden)
        queries, keys = (range(size * each.start, size * each.stop) for each in (self.heads, self.kv_heads))
        cached = dict.fromkeys("" if self.shares_kv else "k" if self.k_is_v else "kv", Cut(keys, hidden))
        gate = {"q_gate": Cut(queries, hidden)} if self.gated else {}
        cuts = {"qkv": {"q": Cut(queries, hidden), **cached, **gate}, "o": {"o": Cut(hidden, queries)}}
        return {
            name: {role: MatrixConfig(cut, role in self.biases) for role, cut in parts.items()}
            for name, parts in cuts.items()
        }

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        return {"sinks": (len(self.heads),)} if self.sinks else {}

    def parameter_rows(self, role: str, part: Self) -> slice:
        return slice(part.heads.start, part.heads.stop)

    def page_bytes(self, kv_bits: int, kv_dtype: np.dtype[Any]) -> int:
        return len(self.kv_heads) * record_type(kv_bits, self.head_size, kv_dtype).itemsize

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        parts = split_heads(len(self.heads), len(self.kv_heads), ranks, "query")
        return [replace(self, heads=heads, kv_heads=kv_heads) for heads, kv_heads in parts]

    def load(self, device: Device, weights: BlockWeights) -> Block:
        return Attention(device, self, weights)


class AttentionState(NamedTuple):
    cache: LayerCache[Array]
    rope: Array  # see `rope_table`


class Attention(Block):
    def __init__(self, device: Device, config: AttentionConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        self.config, size = config, config.head_size
        self.qkv = self.load_column_parallel(device, weights, "qkv")
        self.o = self.load_row_parallel(device, weights, "o")
        self.attended = self.declare("attended", (len(config.heads) * size,), device.dtype)
        self.qk_norm = None
        if config.qk_norm:
            ones = np.ones(config.head_size, np.float32)
            gains = [weights.gains["q_norm"], weights.gains.get("k_norm", ones), *[ones] * config.value_norm]
            self.qk_norm = Norm(upload(device, np.stack(gains)), config.norm_eps)
        self.options = AttentionOptions(
            device.capacity.attention.index(config.shape),
            config.score_scale,
            upload(device, weights.parameters["sinks"]) if config.sinks else None,
            config.position_beta,
            config.position_span,
        )

    def new_state(self, allocator: StateAllocator) -> AttentionState:
        config, size = self.config, self.config.head_size
        if not config.shares_kv:
            allocator.latest[config.shape] = allocator.kv_cache(len(config.kv_heads), size, config.window)
        return AttentionState(allocator.latest[config.shape], allocator.rope(config.rope, size))

    def forward(self, x: Input, step: Step, state: AttentionState) -> Partial:
        """o(softmax(rope(norm q) rope(norm k)ᵀ / √d) v), with sigmoid(q_gate x) before o if it is gated"""
        qkv, norm, out = self.qkv(x, step), self.qk_norm, step[self.attended]
        cache, tables = state.cache, step.tables.for_layer(state.cache.window)
        step.device.attend(step.batch, tables, qkv, state.rope, cache, out, norm=norm, options=self.options)
        return self.o(out, step)
