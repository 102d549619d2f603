"""What one rank would allocate, found by building it on a device that only counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....gpu.counting import CountingCpuDevice, CountingKernelDevice
from .....gpu.cuda import cublas
from .....gpu.cuda.records import min_staging_bytes
from .....gpu.cuda.tiling import CROSSOVER
from .....gpu.device import Capacity
from .....gpu.driver import Card
from .....gpu.formats.base import blank
from .....gpu.kv_cache import PLAIN, KvFormat
from .....gpu.spans import VERIFY_ROWS, Limits, pages_for
from .....models import layers
from .....models.decoder import Decoder, Loaded
from .....models.sharding import Shard
from .....models.tensor_parallel import Rank
from .....models.weights import ModelWeights
from ...runner import Runner, buckets
from .device_info import CUBLAS_BYTES, SPARE_BYTES, DeviceInfo, held_bytes

# The most launches that each part adds to a graph. Routing and activation quantization come on top.
LAYER_LAUNCHES, COLLECTIVE_LAUNCHES, ROUTING_LAUNCHES, QUANTIZE_LAUNCHES = 9, 3, 4, 4
CHECK_PAGES, CHECK_ROWS = 16, 256  # the most that the self-check and the KV statistics use
ENCODER_CHECK_BYTES = 2 << 20
ENCODER_LAUNCHES = 40  # for each layer: its 12 at most, and ample room for the embedding and the connector


@dataclass(frozen=True, slots=True)
class RankMemory:
    """In bytes."""

    weights: int
    workspace: int
    kv: int
    overhead: int  # a GPU's context, NCCL, graphs and reserve; or on the CPU, our processes
    memory: int  # that it may take
    on_host: int  # the embedding, if it is kept there
    encoder: int = 0  # of the weights: a vision model's encoder, with its buffers

    @property
    def allocated(self) -> int:
        return self.weights + self.workspace + self.kv

    @property
    def spare(self) -> int:
        return self.memory - self.allocated - self.overhead


def capacity_of(shard: Shard, rows: int, slots: int, samples: int, batch_invariant: bool = False) -> Capacity:
    return replace(layers.capacity_of(shard.config, rows, slots, samples), batch_invariant=batch_invariant)


class MemoryEstimator:
    """For one shard on one device. Its weights are counted once, and the rest for each size that is tried."""

    def __init__(
        self,
        device_info: DeviceInfo,
        rank: Rank,
        metadata: ModelWeights,
        dtype: np.dtype[Any],
        embedding_on_host: bool,
    ) -> None:
        self._device_info, self._rank, self._dtype = device_info, rank, dtype
        device = self._device(device_info.card, capacity_of(rank.shard, 1, 1, 1))
        before = device.used_bytes
        self._loaded = Loaded(
            device, rank.shard.model, metadata, rank.shard, embedding_on_host=embedding_on_host
        )
        language, self._encoder_uses = device.used_bytes, set[tuple[Any, int]]()
        if rank.shard.model.vision:  # its buffers are for one tile, whatever the limits
            from .....models.vision.encoder import Encoder

            uses = Encoder(device, rank.shard.model, metadata).matmul_uses()
            self._encoder_uses = {(use.matrix.shape, use.max_rows) for use in uses}
        self._weights, self._on_host = device.used_bytes - before, device.host_bytes
        self._encoder = device.used_bytes - language

    def memory(self, limits: Limits, kv_bits: Sequence[int], batch_invariant: bool) -> RankMemory:
        rank, shard = self._rank, self._rank.shard
        capacity = capacity_of(shard, limits.step_tokens, limits.slots, limits.step_samples, batch_invariant)
        device = self._device(self._device_info.card, capacity)
        decoder = _DryDecoder(device, shard.model, self._loaded, capacity, rank if rank.count > 1 else None)
        while_starting = device.used_bytes + self._starting_bytes(decoder, kv_bits)
        formats = [_blank_format(bits, capacity, limits.session_len) for bits in kv_bits]
        Runner(decoder, limits, capacity.vocab_size, formats)  # for what it allocates
        kv = limits.pages * decoder.page_bytes(kv_bits)
        workspace = max(device.used_bytes, while_starting) - kv
        overhead, memory = self._overhead(limits, batch_invariant), self._device_info.memory_bytes
        return RankMemory(self._weights, workspace, kv, overhead, memory, self._on_host, self._encoder)

    def _device(self, card: Card | None, capacity: Capacity) -> CountingKernelDevice | CountingCpuDevice:
        return (
            CountingKernelDevice(card, self._dtype, capacity)
            if card
            else CountingCpuDevice(capacity, self._dtype if self._device_info.native else None)
        )

    def _starting_bytes(self, decoder: Decoder, kv_bits: Sequence[int]) -> int:
        """A bound on what staging, the self-check and the KV statistics borrow before the pool is made."""
        capacity, config, loaded = decoder.capacity, decoder.config, self._loaded
        heads = (config.heads + 2 * config.kv_heads) * config.stored_head_size
        plain_layers = config.layers if min(kv_bits) < PLAIN else 1
        attention = CHECK_PAGES * decoder.page_bytes([PLAIN] * plain_layers) + 4 * CHECK_ROWS * heads
        needs = [attention, 16 * 4 * config.vocab_size]
        if self._device_info.card:
            needs += [ENCODER_CHECK_BYTES] if config.vision else []
            uses = {(loaded.head.shape, capacity.samples), *self._encoder_uses}
            for layer in loaded.layers:
                sorted_rows = capacity.rows * (capacity.top_k if layer.router else 1)
                uses |= {(each.shape, capacity.rows) for each in (layer.qkv, layer.o, layer.router) if each}
                uses |= {(layer.gate_up.shape, sorted_rows), (layer.down.shape, sorted_rows)}
            for shape, rows in uses:
                needs += [4 * rows * (shape.inputs + shape.outputs), min_staging_bytes(shape)]
        return max(needs) + (1 << 20)

    def _overhead(self, limits: Limits, batch_invariant: bool) -> int:
        device_info, ranks = self._device_info, self._rank.count
        if not (device_info.card and device_info.is_gpu):
            return device_info.process_bytes
        kinds = [limits.slots, limits.step_tokens, *([VERIFY_ROWS] if limits.drafts else [])]
        graphs = sum(len(buckets(min(most, limits.graph_rows))) for most in kinds)
        launches = LAYER_LAUNCHES + 2 * COLLECTIVE_LAUNCHES * (ranks > 1)
        launches += ROUTING_LAUNCHES * bool(self._rank.shard.model.experts)
        launches += QUANTIZE_LAUNCHES * any(
            layer.down.format.quantizes_input for layer in self._loaded.layers
        )
        graph_bytes = graphs * len(self._loaded.layers) * launches * device_info.card.graph_launch_bytes
        if vision := self._rank.shard.model.vision:
            graph_bytes += vision.layers * ENCODER_LAUNCHES * device_info.card.graph_launch_bytes
        uses_cublas = limits.step_tokens >= CROSSOVER and not batch_invariant and cublas.installed()
        return held_bytes(ranks) + SPARE_BYTES + CUBLAS_BYTES * uses_cublas + graph_bytes


class _DryDecoder(Decoder):
    def _rope_table(self, session_len: int) -> NDArray[np.float32]:
        return blank(
            (self.config.rope_tables * session_len, self.config.stored_head_size // 2, 2), np.float32
        )


def _blank_format(bits: int, capacity: Capacity, session_len: int) -> KvFormat[NDArray[Any]]:
    if bits == PLAIN:
        return KvFormat()
    heads, size = capacity.kv_heads, capacity.head_size
    centres = blank((heads, 1 + pages_for(session_len), size), np.float16)
    return KvFormat(bits, blank((heads, 4, size), np.float32), centres)
