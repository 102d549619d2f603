"""Multi-head latent attention (MLA; DeepSeek-AI, 2024, arXiv:2405.04434), in its absorbed form.

A token has one normed latent c, and one short key that RoPE turns. Head h's plain key is K[h] c, and its
value V[h] c; `kv_b` holds both matrices. Neither is ever computed, since

    q · K[h] c = (K[h]ᵀ q) · c        and        Σ p V[h] c = V[h] Σ p c

So all heads attend over the latents themselves, as over one KV head, and the cache holds nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.attention import AttentionOptions, AttentionShape
from ...gpu.device import Array, Device, Epilogue, Norm, Normed, upload
from ...gpu.formats.base import Cut, Weight
from ...gpu.latent_cache import LATENT, TURNED, latent_record_type
from .attention import AttentionConfig, AttentionState
from .block import Block, BlockWeights, MatrixConfig
from .linear import Partial
from .state import StateAllocator
from .step import Input, Step

LATENT_NORM_EPS = 1e-6  # of both inner norms, whatever the config's


@dataclass(frozen=True, kw_only=True)
class LatentAttentionConfig(AttentionConfig):
    """Every rank makes and caches the whole latent, and has some of the heads."""

    kv_heads: range = range(1)
    head_size: int = LATENT + TURNED
    query_rank: int | None  # queries too may be made from a normed latent, of this size
    plain_size: int  # of a query or a key, before the TURNED elements
    value_size: int
    adjacent_pairs: bool  # RoPE turns elements 2i and 2i + 1

    @property
    def shape(self) -> AttentionShape:
        return AttentionShape(len(self.heads), 1, self.head_size, latent=LATENT)

    @property
    def gains(self) -> dict[str, int]:
        of_queries = {"q_a_norm": self.query_rank} if self.query_rank else {}
        return {"attention_norm": self.hidden, "kv_a_norm": LATENT} | of_queries

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """`q_a` and `kv_a` run apart: a matmul norms only whole rows, and many tools leave `kv_a` in floats.

        `kv_b` is dense. Its keys are summed over its outputs, along which no format's scales are constant.
        """
        hidden, rank = range(self.hidden), range(self.query_rank or 0)
        queries, expanded, values = (
            range(size * self.heads.start, size * self.heads.stop)
            for size in (self.plain_size + TURNED, self.plain_size + self.value_size, self.value_size)
        )
        cuts = (
            {"q_a": Cut(rank, hidden), "q_b": Cut(queries, rank)} if rank else {"q_ab": Cut(queries, hidden)}
        )
        cuts |= {"kv_a": Cut(range(self.head_size), hidden), "kv_b": Cut(expanded, range(LATENT))}
        cuts |= {"o": Cut(hidden, values)}
        return {
            role: {role: MatrixConfig(cut, role in self.biases, dense=role == "kv_b")}
            for role, cut in cuts.items()
        }

    def page_bytes(self, kv_bits: int, kv_dtype: np.dtype[Any]) -> int:
        return latent_record_type(kv_bits, kv_dtype).itemsize

    def load(self, device: Device, weights: BlockWeights) -> LatentAttention:
        return LatentAttention(device, self, weights)


class LatentAttention(Block):
    def __init__(self, device: Device, config: LatentAttentionConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        self.config, heads = config, len(config.heads)
        self.options = AttentionOptions(device.capacity.attention.index(config.shape), config.score_scale)
        self.q_a = None
        if config.query_rank:
            q_a = self.load_column_parallel(device, weights, "q_a", Epilogue.FLOAT)
            self.q_a = q_a, Norm(upload(device, weights.gains["q_a_norm"]), LATENT_NORM_EPS)
        self.q = self.load_column_parallel(device, weights, "q_b" if config.query_rank else "q_ab")
        self.kv_a = self.load_column_parallel(device, weights, "kv_a")
        self.kv_norm = Norm(upload(device, weights.gains["kv_a_norm"]), LATENT_NORM_EPS)
        self.keys, self.values = _load_kv_b(device, config, weights.matrices["kv_b"])
        self.o = self.load_row_parallel(device, weights, "o")
        self.absorbed = self.declare("absorbed", (heads * LATENT,), device.dtype)
        self.mixed = self.declare("mixed", (heads * LATENT,), device.dtype)
        self.attended = self.declare(
            "absorbed", (heads * config.value_size,), device.dtype
        )  # it is free by then

    def new_state(self, allocator: StateAllocator) -> AttentionState:
        return AttentionState(allocator.latent_cache(), allocator.rope(self.config.rope, TURNED))

    def forward(self, x: Input, step: Step, state: AttentionState) -> Partial:
        """o(V softmax(scale [Kᵀq, rope q] [c, rope k]ᵀ) c), where c is normed"""
        device, absorbed, mixed, out = step.device, step[self.absorbed], step[self.mixed], step[self.attended]
        kv = self.kv_a(x, step)
        if self.q_a:
            q_a, norm = self.q_a
            x = Normed(q_a(x, step), norm)
        q = self.q(x, step)
        device.matmul_heads(q, self.keys, absorbed)
        given = (step.batch, step.tables, absorbed, q, kv, state.rope, state.cache, mixed)
        device.attend_latent(
            *given, norm=self.kv_norm, options=self.options, adjacent=self.config.adjacent_pairs
        )
        device.matmul_heads(mixed, self.values, out)
        return self.o(out, step)


def _load_kv_b(device: Device, config: LatentAttentionConfig, weight: Weight) -> tuple[Array, Array]:
    """Kᵀ and V, each [heads][outputs][inputs]."""
    if weight.bias is not None:
        raise NybbleError(f"{weight.name} has a bias, and latent attention has no place for one")

    def load(values: NDArray[Any]) -> Array:
        array = device.empty(values.shape, device.kv_dtype)
        if any(weight.data.strides):  # the memory plan's is a blank
            with np.errstate(over="ignore"):
                narrow = values.astype(device.kv_dtype, order="C")
            if device.kv_dtype == np.float16 and np.isinf(narrow).any():
                raise NybbleError(f"{weight.name} holds a value past float16's 65504: use a wider --dtype")
            device.write(array, narrow)
        return array

    by_head = weight.dequantize().reshape(len(config.heads), -1, LATENT)
    return load(by_head[:, : config.plain_size].swapaxes(1, 2)), load(by_head[:, config.plain_size :])
