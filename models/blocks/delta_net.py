"""The gated delta net: linear attention, with a state of fixed size in place of a KV cache.

gpu/delta_net.py has its equations.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...gpu.delta_net import CONV_TAPS, DELTA_HEAD, DeltaNetWeights, state_type
from ...gpu.device import Array, Device, Epilogue, Norm, upload
from ...gpu.formats.base import Cut
from .block import Block, BlockConfig, BlockWeights, MatrixConfig, split_heads
from .linear import Partial
from .state import StateAllocator
from .step import Input, Step


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(BlockConfig):
    key_heads: range  # those that this rank holds
    value_heads: range

    @property
    def gains(self) -> dict[str, int]:
        return {"attention_norm": self.hidden, "delta_norm": DELTA_HEAD}

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """a and b have a matmul of their own, since checkpoints leave their few rows unquantized."""
        hidden, keys, values = range(self.hidden), _channels(self.key_heads), _channels(self.value_heads)
        key, value = MatrixConfig(Cut(keys, hidden)), MatrixConfig(Cut(values, hidden))
        gate = MatrixConfig(Cut(self.value_heads, hidden), dense=True)
        return {
            "qkvz": {"delta_q": key, "delta_k": key, "delta_v": value, "delta_z": value},
            "ab": {"delta_a": gate, "delta_b": gate},
            "delta_out": {"delta_out": MatrixConfig(Cut(hidden, values))},
        }

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        keys, values = len(self.key_heads), len(self.value_heads)
        channels = (2 * keys + values) * DELTA_HEAD
        return {"convolution": (channels, 1, CONV_TAPS), "a_log": (values,), "dt_bias": (values,)}

    def parameter_rows(self, role: str, part: Self) -> NDArray[np.intp]:
        if role != "convolution":
            return np.array(part.value_heads)
        keys, values = (np.array(_channels(heads)) for heads in (part.key_heads, part.value_heads))
        width = len(self.key_heads) * DELTA_HEAD  # all of q, and then all of k, come before v
        return np.concatenate([keys, width + keys, 2 * width + values])

    def state_bytes(self, dtype: DTypeLike) -> int:
        return len(self.value_heads) * state_type(dtype).itemsize

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        parts = split_heads(len(self.value_heads), len(self.key_heads), ranks, "linear-attention")
        return [replace(self, value_heads=values, key_heads=keys) for values, keys in parts]

    def load(self, device: Device, weights: BlockWeights) -> DeltaNet:
        return DeltaNet(device, self, weights)


class DeltaNet(Block):
    def __init__(self, device: Device, config: DeltaNetConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        self.config, own = config, weights.parameters
        self.qkvz = self.load_column_parallel(device, weights, "qkvz")
        self.ab = self.load_column_parallel(device, weights, "ab", Epilogue.FLOAT)
        self.out = self.load_row_parallel(device, weights, "delta_out")
        self.attended = self.declare("attended", (len(config.value_heads) * DELTA_HEAD,), device.dtype)
        self.weights = DeltaNetWeights(
            conv=upload(device, own["convolution"][:, 0]),
            rates=upload(device, np.exp(own["a_log"])),
            dt_bias=upload(device, own["dt_bias"]),
            norm=Norm(upload(device, weights.gains["delta_norm"]), config.norm_eps),
        )

    def new_state(self, allocator: StateAllocator) -> Array:
        head_bytes = state_type(allocator.device.dtype).itemsize
        return allocator.state_pool((len(self.config.value_heads), head_bytes), np.uint8)

    def forward(self, x: Input, step: Step, state: Array) -> Partial:
        """out(delta_net(q x, k x, v x, z x, a x, b x))"""
        qkvz, ab, out = self.qkvz(x, step), self.ab(x, step), step[self.attended]
        step.device.delta_net(step.batch, qkvz, ab, self.weights, state, out)
        return self.out(out, step)


def _channels(heads: range) -> range:
    return range(DELTA_HEAD * heads.start, DELTA_HEAD * heads.stop)
