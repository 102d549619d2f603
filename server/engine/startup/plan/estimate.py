"""What one rank would allocate and launch, found by building and tracing it on a device that only counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .....gpu.attention import AttentionShape
from .....gpu.backend import CountingDevice, DeviceInfo
from .....gpu.device import Capacity, Normed
from .....gpu.formats.base import WeightFormat, blank
from .....gpu.kv_cache import PLAIN, KvFormat
from .....gpu.selfcheck.lora import lora_check_bytes
from .....gpu.spans import PAGE_TOKENS, VERIFY_ROWS, Limits, pages_for
from .....gpu.trace import TracedCall
from .....models.adapters.adapter import Adapter
from .....models.adapters.pool import AdapterPool
from .....models.blocks.attention import Attention
from .....models.blocks.delta_net import DeltaNet
from .....models.decoder import Decoder, LoadedModel, capacity_of
from .....models.rope import Rope
from .....models.sharding import Shard
from .....models.tensor_parallel import Rank
from .....models.weights import ModelWeights
from ...drafter import Draft
from ...graphs import buckets
from ...runner import Runner
from .. import overlap_check

# The most that an operation adds to a graph, if that is not one launch.
LAUNCHES = {"attend": 3, "attend_latent": 5, "delta_net": 4, "embed": 4, "all_reduce": 3, "gather_logits": 2}
LORA_LAUNCHES = 2  # that adapters add to a matmul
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
    on_host: int  # the embedding, if it is kept there, and any per-layer embeddings
    encoder: int = 0  # of the weights: a vision model's encoder, with its buffers
    states: int = 0  # recurrent ones, of the slots
    snapshots: int = 0
    window_pool: int = 0  # of the KV cache: the sliding-window layers' own pool
    draft: int = 0  # of the weights: the draft model's or layer's
    draft_kv: int = 0  # and of the KV cache
    adapters: int = 0  # the slots of LoRA adapters
    adapters_on_host: int = 0

    @property
    def pools(self) -> int:
        return self.kv + self.states + self.snapshots

    @property
    def allocated(self) -> int:
        return self.weights + self.adapters + self.workspace + self.pools

    @property
    def spare(self) -> int:
        return self.memory - self.allocated - self.overhead


class _Built(NamedTuple):
    """A decoder at one size, on a counting device of its own."""

    device: CountingDevice
    decoder: Decoder
    formats: list[KvFormat]
    starting_bytes: int
    graph_launches: int

    @property
    def is_layer(self) -> bool:
        return bool(self.decoder.config.drafts_after)


class MemoryEstimator:
    """For one shard on one device. Its weights are counted once, and the rest for each size that is tried.

    `draft` counts what drafts for this shard, and has it as its `target`. Its KV bits follow the shard's.
    """

    def __init__(
        self,
        info: DeviceInfo,
        shard: Shard,
        rank: Rank | None,
        metadata: ModelWeights,
        dtype: np.dtype[Any],
        embedding_on_host: bool,
        target: MemoryEstimator | None = None,
    ) -> None:
        self._info, self._rank, config = info, rank, shard.config
        self.draft: MemoryEstimator | None = None
        self._device = partial(info.counting_device, dtype)
        device = self._device(capacity_of(config, 1, 1, 1))
        before = device.used_bytes
        lender = target._loaded if target else None
        self._loaded: LoadedModel = LoadedModel(
            device, metadata, shard, embedding_on_host=embedding_on_host, target=lender
        )
        language, self._encoder_uses = device.used_bytes, set[tuple[Any, int]]()
        if config.vision:  # its buffers are for one tile, whatever the limits
            from .....models.vision.encoder import Encoder

            uses = Encoder(device, config, metadata).matmul_uses()
            self._encoder_uses = {(use.matrix.shape, use.max_rows) for use in uses}
        self._weights, self._on_host = device.used_bytes - before, device.host_bytes
        self._encoder = device.used_bytes - language
        self._traces: dict[Capacity, list[TracedCall]] = {}
        self._adapter_bytes: dict[Capacity, tuple[int, int, int]] = {}
        self._smallest = Decoder(device, self._loaded)
        # The overlap trial has a KV cache for two requests, in each attention block that it runs.
        blocks = self._smallest.abridged().blocks
        self._trial_pages = 2 * overlap_check.PAGES * sum(isinstance(block, Attention) for block in blocks)
        recurrent = [block.config for block in blocks if isinstance(block, DeltaNet)]
        self._trial_state_bytes = sum(block.state_bytes(device.dtype) for block in recurrent)

    def formats(self) -> set[WeightFormat]:
        """Of the matrices that a step reads. Layers may differ, and a shard may have smaller groups."""
        calls = _matmuls(self._smallest.trace(1))
        tables = [self._loaded.embedding, *([self._loaded.per_layer.table] if self._loaded.per_layer else [])]
        return {*(table.format for table in tables), *(call.arguments[1].format for call in calls)}

    def page_bytes(self, kv_bits: Sequence[int]) -> tuple[int, int]:
        """Over all the layers, a draft's too, and over those that use the window pool."""
        own, rest = self._split(kv_bits)
        drafts = self.draft._draft_page_bytes(rest) if self.draft else 0
        return self._smallest.page_bytes(own) + drafts, self._smallest.window_page_bytes(own)

    def memory(self, limits: Limits, capacities: Sequence[Capacity], kv_bits: Sequence[int]) -> RankMemory:
        """A capacity for the shard, and one for any draft."""
        members = zip((self, self.draft), capacities, self._split(kv_bits), strict=False)
        built = [each._build(limits, capacity, bits) for each, capacity, bits in members if each]
        (model, *drafts), capacity = built, capacities[0]
        while_starting = sum(it.device.used_bytes for it in built) + max(it.starting_bytes for it in built)
        draft = Draft(drafts[0].decoder, drafts[0].formats, drafts[0].is_layer) if drafts else None
        Runner(model.decoder, limits, capacity.vocab_size, model.formats, draft=draft)  # it allocates
        page_bytes, window_page_bytes = self.page_bytes(kv_bits)
        kv = limits.kv_bytes(page_bytes, window_page_bytes)
        states = limits.slots * sum(it.decoder.state_bytes for it in built)
        snapshots = limits.snapshots * model.decoder.state_bytes
        workspace = max(sum(it.device.used_bytes for it in built), while_starting) - kv - states - snapshots
        ranks, memory = self._rank.count if self._rank else 1, self._info.memory_bytes
        overhead = self._info.overhead(capacity, ranks, sum(it.graph_launches for it in built))
        parts = self._on_host, self._encoder, states, snapshots, limits.window_pages * window_page_bytes
        if not self.draft:
            return RankMemory(self._weights, workspace, kv, overhead, memory, *parts)
        own = self.draft._weights, limits.pages * self.draft._draft_page_bytes(self._split(kv_bits)[1])
        return RankMemory(self._weights + own[0], workspace, kv, overhead, memory, *parts, *own)

    def _draft_page_bytes(self, kv_bits: Sequence[int]) -> int:
        """A draft layer's pages also keep the model's hidden states."""
        decoder = self._smallest
        hidden = PAGE_TOKENS * decoder.config.hidden * decoder.device.kv_dtype.itemsize
        return decoder.page_bytes(kv_bits) + (hidden if decoder.config.drafts_after else 0)

    def _split(self, kv_bits: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        count = len(self._smallest.config.attention_blocks)
        return kv_bits[:count], kv_bits[count:]

    def _build(self, limits: Limits, capacity: Capacity, kv_bits: Sequence[int]) -> _Built:
        device = self._device(capacity)
        decoder = _CountingDecoder(device, self._loaded, self._rank)
        if capacity not in self._traces:
            self._traces[capacity] = decoder.trace(capacity.rows)
        calls, blocks = self._traces[capacity], zip(decoder.config.attention_blocks, kv_bits, strict=False)
        formats = [_blank_format(bits, block.shape, limits.session_len) for block, bits in blocks]
        starting_bytes = self._starting_bytes(decoder, calls, kv_bits)
        launches = self._graph_launches(limits, calls, adapted=bool(capacity.lora))
        return _Built(device, decoder, formats, starting_bytes, launches)

    def with_adapters(
        self, memory: RankMemory, adapters: Sequence[Adapter], capacity: Capacity
    ) -> RankMemory:
        """Their pool is made with the weights, so it adds to any phase of start-up."""
        assert capacity.lora
        if capacity not in self._adapter_bytes:
            before = (device := self._device(capacity)).used_bytes
            pool = AdapterPool(device, self._loaded, adapters)
            slots = capacity.lora.slots * pool.slot_bytes
            self._adapter_bytes[capacity] = slots, device.used_bytes - before - slots, pool.host_bytes
        slots, rest, on_host = self._adapter_bytes[capacity]
        overhead = memory.overhead + (0 if self._info.can_offload else on_host)  # it is all one memory
        return replace(
            memory,
            workspace=memory.workspace + rest,
            overhead=overhead,
            adapters=slots,
            adapters_on_host=on_host,
        )

    def _starting_bytes(self, decoder: Decoder, calls: Sequence[TracedCall], kv_bits: Sequence[int]) -> int:
        """A bound on what staging, the checks and the KV statistics borrow before the pool is made."""
        capacity = decoder.capacity
        heads = max(shape.qkv_heads * shape.head_size for shape in capacity.attention)
        pages = max(CHECK_PAGES * (len(kv_bits) if min(kv_bits) < PLAIN else 1), self._trial_pages)
        blocks = decoder.config.attention_blocks
        attention = pages * max(block.page_bytes(PLAIN, decoder.device.kv_dtype) for block in blocks)
        attention += 4 * CHECK_ROWS * heads
        trial_states = overlap_check.most_states(capacity.rows) * self._trial_state_bytes
        attention += max(trial_states, decoder.state_bytes)  # the KV statistics run one text at a time
        uses = {(call.arguments[1].shape, len(call.arguments[-2])) for call in _matmuls(calls)}
        matmuls = self._info.matmul_scratch(uses | self._encoder_uses)
        encoder = ENCODER_CHECK_BYTES if decoder.config.vision else 0
        lora = lora_check_bytes(decoder.device)
        return max(attention, 16 * 4 * capacity.vocab_size, matmuls, encoder, lora) + (1 << 20)

    def _graph_launches(self, limits: Limits, calls: Sequence[TracedCall], *, adapted: bool) -> int:
        """A bound on the launches in all the graphs together."""
        kinds = [limits.slots, limits.step_tokens, *([VERIFY_ROWS] if limits.drafts else [])]
        graphs = sum(len(buckets(min(most, limits.graph_rows))) for most in kinds)
        launches = sum(LAUNCHES.get(call.operation, 1) for call in calls)
        for x, matrix, *_ in (call.arguments for call in _matmuls(calls)):  # the input may take a launch too
            launches += isinstance(x, Normed) or matrix.format.quantizes_input
        if adapted:  # their steps have graphs of their own
            launches += launches + LORA_LAUNCHES * len(_matmuls(calls))
        vision = self._loaded.shard.config.vision
        return graphs * launches + (vision.layers * ENCODER_LAUNCHES if vision else 0)


class _CountingDecoder(Decoder):
    @staticmethod
    def rope_table(rope: Rope, head_size: int, positions: int, context: int) -> NDArray[np.float32]:
        return blank((rope.tables(context) * positions, head_size // 2, 2), np.float32)


def _matmuls(calls: Sequence[TracedCall]) -> list[TracedCall]:
    return [call for call in calls if call.operation in ("matmul", "matmul_experts")]


def _blank_format(bits: int, shape: AttentionShape, session_len: int) -> KvFormat:
    if bits == PLAIN:
        return KvFormat()
    if shape.latent:
        return KvFormat(bits, blank((1, 4, shape.latent), np.float32))
    heads, size = shape.kv_heads, shape.head_size
    centres = blank((heads, 1 + pages_for(session_len), size), np.float16)
    return KvFormat(bits, blank((heads, 4, size), np.float32), centres)
