"""Launchers for paged attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..attention import ORDINARY, AttentionOptions, AttentionShape
from ..batch import (
    ANY_LENGTH,
    CHUNK_TOKENS,
    MAX_DECODE_GROUP,
    PREFILL_QUERIES,
    AttentionWork,
    Batch,
    ShapeWork,
)
from ..device import Capacity, Norm
from ..driver import BLOCK_RESERVE, Card, DeviceError
from ..kv_cache import KV_BITS, PLAIN, LayerCache, record_type
from ..spans import PAGE_TOKENS
from ..splits import most_splits
from ..tables import Tables
from .array import Array, expect
from .attention_splits import PARTIAL_TAIL, shape_works
from .attention_tiles import head_macros, packed_stage_bytes, tile_width
from .attention_wgmma import WGMMA_HEADS, wgmma_build
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory
from .tuning import Tuning
from .wide_attention import WideAttention, is_wide

DECODE_WARPS = 4
DECODE_BLOCKS = 2  # for each SM, where they fit: one streams while the other starts or merges
PREFILL_BLOCKS = 2  # the most that an SM's registers hold
SHORT_STEP = 256  # rows. Such a step's blocks have few pages each, so how fast they start matters more


@dataclass(frozen=True, slots=True)
class AttentionBuild:
    """The three kernels, for one head size and KV format on one kind of card."""

    append: Source
    decode: Source
    decode_shared_bytes: int
    prefill: Source
    prefill_shared_bytes: int
    prefill_blocks: int  # for each item


def attention_build(dtype: np.dtype[Any], head_size: int, bits: int, shared_bytes: int) -> AttentionBuild:
    if head_size > largest_head(shared_bytes):
        raise DeviceError(
            f"the model has heads of {head_size}, and this card's {shared_bytes >> 10} KiB of shared memory "
            f"take at most {largest_head(shared_bytes)}: use another card, or --device cpu"
        )
    format = head_macros(head_size, bits)
    head_bytes = 2 * format["HEAD"]
    tile_bytes, query_bytes = 2 * PAGE_TOKENS * head_bytes, MAX_DECODE_GROUP * head_bytes
    stage_bytes = tile_bytes if bits == PLAIN else packed_stage_bytes(head_size, bits)
    # Decode's ring is as deep as lets DECODE_BLOCKS share an SM, from 2 pages to 8, or 1 if no more fit.
    stages = min(max((shared_bytes // DECODE_BLOCKS - BLOCK_RESERVE - query_bytes) // stage_bytes, 2), 8)
    stages = min(stages, (shared_bytes - query_bytes) // stage_bytes)
    result_bytes = DECODE_WARPS * MAX_DECODE_GROUP * (format["HEAD"] + PARTIAL_TAIL) * 4

    prefill_bytes = PREFILL_QUERIES * head_bytes + tile_bytes + stage_bytes
    compact = prefill_bytes > shared_bytes or head_size > 128
    # Two tiles to a warp halve the reads of shared memory, which is what holds back a data-centre card's
    # tensor cores. The other cards fit one block to an SM, and do better with twice the warps.
    tiles = 2 if shared_bytes > 100 << 10 and not compact else 1
    return AttentionBuild(
        append=source_of("attention/kv_append", dtype, **format),
        decode=source_of("attention/attention_decode", dtype, **format, STAGES=stages),
        decode_shared_bytes=query_bytes + max(stages * stage_bytes, result_bytes),
        prefill=source_of("attention/attention_prefill", dtype, **format, WARP_TILES=tiles, COMPACT=compact),
        prefill_shared_bytes=PREFILL_QUERIES // 2 * head_bytes + stage_bytes if compact else prefill_bytes,
        prefill_blocks=2 if compact else 1,
    )


def largest_head(shared_bytes: int) -> int:
    return 256 if shared_bytes > 96 << 10 else 128


def resident_prefill_blocks(card: Card, build: AttentionBuild) -> int:
    fitting = (card.shared_bytes + BLOCK_RESERVE) // (build.prefill_shared_bytes + BLOCK_RESERVE)
    return min(fitting, PREFILL_BLOCKS)


@dataclass(frozen=True, slots=True)
class PrefillProblem:
    """Which kernel prefills. Steps fall into only two classes, so tuning one of each covers every size."""

    heads: int
    kv_heads: int
    head_size: int
    bits: int
    short: bool
    windowed: bool  # so that a kernel's mask for a window never serves without having been compared

    def __str__(self) -> str:
        return (
            f"prefill attention of {'up to' if self.short else 'over'} {SHORT_STEP} tokens, "
            f"for {self.heads} and {self.kv_heads} heads of {self.head_size} in {self.bits} bits"
            f"{', windowed' * self.windowed}"
        )


@dataclass(frozen=True, slots=True)
class PrefillKernel:
    instruction: str
    source: Source
    shared_bytes: int
    blocks: int = 1  # for each item

    def __str__(self) -> str:
        return f"{self.instruction} attention"


class HeadAttention:
    """The launcher for one shape, with heads of up to 256."""

    def __init__(
        self,
        kernels: Kernels,
        memory: Memory,
        card: Card,
        dtype: np.dtype[Any],
        shape: AttentionShape,
        invariant: bool,
        tuning: Tuning,
    ) -> None:
        self._kernels, self._dtype, self._shape, self._tuning = kernels, dtype, shape, tuning
        size, kv_heads = shape.head_size, shape.kv_heads
        self._builds = {bits: attention_build(dtype, size, bits, card.shared_bytes) for bits in KV_BITS}
        self._may_use_wgmma = card.has_wgmma and not invariant
        self._record_bytes = {bits: record_type(bits, size, dtype).itemsize for bits in KV_BITS}
        whole = ShapeWork(shape.group, 1, window=shape.window, decodes=shape.group <= MAX_DECODE_GROUP)
        plain = self._builds[PLAIN]
        prefill = resident_prefill_blocks(card, plain), kv_heads * plain.prefill_blocks
        self.works = shape_works(card, whole, invariant, (DECODE_BLOCKS, kv_heads), prefill)
        # The two kernels run one after the other, so they share these. The first work has the most splits.
        decodes, prefills = most_splits(self.works[0].wave), most_splits(self.works[0].prefill_wave)
        queries = max(decodes * MAX_DECODE_GROUP, prefills * PREFILL_QUERIES, 1)
        blocks = max(decodes, prefills * max(build.prefill_blocks for build in self._builds.values()), 1)
        self._partials = memory.empty((queries * kv_heads, tile_width(size) + PARTIAL_TAIL), np.float32)
        self._counters = memory.zeros((blocks * kv_heads,), np.uint32)

    @staticmethod
    def sources(dtype: np.dtype[Any], shape: AttentionShape, bits: int, shared_bytes: int) -> list[Source]:
        build = attention_build(dtype, shape.head_size, bits, shared_bytes)
        return [build.prefill, build.decode, build.append]

    def prefill_kernels(self, problem: PrefillProblem) -> list[PrefillKernel]:
        build = self._builds[problem.bits]
        found = [PrefillKernel("mma.sync", build.prefill, build.prefill_shared_bytes, build.prefill_blocks)]
        if self._may_use_wgmma and problem.head_size in WGMMA_HEADS:
            found.append(PrefillKernel("wgmma", *wgmma_build(self._dtype, problem.head_size, problem.bits)))
        return found

    def attend(
        self,
        batch: Batch,
        tables: Tables,
        qkv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm | None,
        options: AttentionOptions,
    ) -> None:
        heads, kv_heads, head_size = self._shape.heads, self._shape.kv_heads, self._shape.head_size
        rows, format = len(batch.rows), cache.format
        build = self._builds[format.bits]
        row_heads, gain_rows = self._shape.row_heads(qkv.shape[1]), len(norm.gain) if norm else 0
        expect(qkv, (rows, row_heads * head_size), self._dtype)
        expect(out, (rows, heads * head_size), self._dtype)
        expect(cache.pool, (len(cache.pool), kv_heads, self._record_bytes[format.bits]), np.uint8)
        if format.centres is not None:
            expect(format.centres, (kv_heads, 1 + tables.pages.shape[1], head_size), np.float16)
        if norm:
            expect(norm.gain, (3 if gain_rows > 2 else 2, head_size), np.float32)
        if options.sinks is not None:
            expect(options.sinks, (heads,), np.float32)
        common: dict[str, Any] = {
            "counts": batch.counts[options.shape :],
            "pages": tables.pages,
            "slot_pages": tables.pages.shape[1],
            "qkv": qkv,
            "gains": norm.gain if norm else None,
            "epsilon": norm.epsilon if norm else 0.0,
            "rope": rope,
            "rope_starts": tables.rope_starts,
            "heads": heads,
            "kv_heads": kv_heads,
            "row_heads": row_heads,
            "pool": cache.pool,
            "scales": format.scales,
            "centres": format.centres,
        }
        window = min(cache.window or 2**31, tables.pages.shape[1] * PAGE_TOKENS)
        attending: dict[str, Any] = {
            "factor": options.query_factor(head_size),
            "beta": float(options.position_beta),
            "span": options.position_span,
            "sinks": options.sinks,
            "window": window,
            "out": out,
            "partials": self._partials,
            "counters": self._counters,
        }
        if items := batch.prefill_items[options.shape]:
            if row_heads > heads:
                self._kernels[build.append].launch((rows,), rows=batch.rows, gain_rows=gain_rows, **common)
            short, windowed = rows <= SHORT_STEP, bool(cache.window)
            problem = PrefillProblem(heads, kv_heads, head_size, format.bits, short, windowed)
            prefill = self._tuning.choose(problem, self.prefill_kernels)
            self._kernels[prefill.source].launch(
                (kv_heads, len(items), prefill.blocks),
                prefill.shared_bytes,
                items=items,
                group=heads // kv_heads,
                reach=min(window * (heads // kv_heads), 2**31 - 1),
                **attending,
                **common,
            )
        if items := batch.decode_items[options.shape]:
            self._kernels[build.decode].launch(
                (kv_heads, len(items)),
                build.decode_shared_bytes,
                items=items,
                gain_rows=gain_rows,
                **attending,
                **common,
            )


def launcher_type(shape: AttentionShape) -> type[HeadAttention | WideAttention]:
    return WideAttention if is_wide(shape) else HeadAttention


@dataclass(frozen=True, slots=True)
class SplitProblem:
    """How finely to split contexts. It is asked when a step is written. Any answer fits the same graphs."""

    shapes: str

    def __str__(self) -> str:
        return f"attention's splits, for {self.shapes}"


class PagedAttention:
    """A launcher for each of the model's shapes."""

    def __init__(
        self,
        kernels: Kernels,
        memory: Memory,
        card: Card,
        dtype: np.dtype[Any],
        capacity: Capacity,
        tuning: Tuning,
    ) -> None:
        invariant, shapes = capacity.batch_invariant, capacity.attention
        if invariant and card.arch == 70:  # see volta_mma
            raise DeviceError(
                f"--batch-invariant cannot hold on {card.name}, whose attention adds in an order that "
                "depends on a query's place in its tile: leave the flag out, or use a card from sm_75 on"
            )
        self._tuning, self._problem = tuning, SplitProblem(", and ".join(map(str, shapes)))
        self.launchers = [
            launcher_type(shape)(kernels, memory, card, dtype, shape, invariant, tuning) for shape in shapes
        ]
        # Unsplit, the prefill kernel takes a query's keys in one order in any step.
        recurrent = (ANY_LENGTH if invariant else CHUNK_TOKENS) * (capacity.delta_value_heads > 0)
        alike = dict.fromkeys(zip(*(each.works for each in self.launchers), strict=True))
        self._works = [AttentionWork(works, not invariant, recurrent) for works in alike]

    @property
    def work(self) -> AttentionWork:
        return self._tuning.choose(self._problem, lambda _: self._works)

    @work.setter
    def work(self, work: AttentionWork) -> None:
        """Leave the tuner no other choice."""
        self._works = [work]
        self._tuning.forget()

    def attend(
        self,
        batch: Batch,
        tables: Tables,
        qkv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm | None = None,
        options: AttentionOptions = ORDINARY,
    ) -> None:
        self.launchers[options.shape].attend(batch, tables, qkv, rope, cache, out, norm, options)

    def attend_latent(
        self,
        batch: Batch,
        tables: Tables,
        absorbed: Array,
        q: Array,
        kv: Array,
        rope: Array,
        cache: LayerCache,
        out: Array,
        norm: Norm,
        options: AttentionOptions,
        adjacent: bool = True,
    ) -> None:
        launcher = self.launchers[options.shape]
        assert isinstance(launcher, WideAttention)
        launcher.attend_latent(batch, tables, absorbed, q, kv, rope, cache, out, norm, options, adjacent)
