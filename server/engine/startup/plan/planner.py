"""Chooses every size. A size that was asked for is met or refused, never changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

import msgspec
import numpy as np

from ..... import NybbleError
from .....gpu.backend import DeviceInfo
from .....gpu.collective import Collective
from .....gpu.device import Capacity, KernelNeeds
from .....gpu.formats.int4 import group_within
from .....gpu.kv_cache import KV_BITS, PLAIN
from .....gpu.spans import MAX_DRAFTS, PAGE_TOKENS, Limits, pages_for
from .....models.adapters.adapter import Adapter
from .....models.adapters.pool import lora_capacity
from .....models.config import ModelConfig, check_session
from .....models.decoder import capacity_of
from .....models.sharding import Shard, split_model
from .....models.tensor_parallel import Rank
from .....models.weights import ModelWeights
from ...ipc.messages import EngineOptions, KvCacheName
from ...windows import chat_pages
from ..adapters import open_adapters
from ..checkpoint import draft_metadata_of
from ..draft import draft_source
from .estimate import MemoryEstimator, RankMemory
from .pools import KvPools, Sizing, window_of
from .states import PoolRoom

ASKED_BITS: dict[KvCacheName, int] = {"auto": PLAIN, "int8": 8, "int4": 4}

MAX_SLOTS = 4096
MIN_STEP_SAMPLES = 64  # a prompt is scored this many positions at a time, however few the slots

# What is given up, in turn, for a larger pool: the most step tokens, slots and graph rows, and whether the
# embedding moves to the host. That costs microseconds a step, so it comes before the steps get short.
REDUCTIONS = (
    (2048, 256, 512, False),
    (1024, 128, 256, False),
    (1024, 128, 256, True),
    (512, 64, 64, True),
    (256, 32, 32, True),
    (64, 8, 8, True),
)
# If no length is asked for: the pool that is worth smaller sizes, and the least that is worth serving.
WANTED_TOKENS, MIN_TOKENS = 32768, 1024
# A step with no decodes grows to this where it costs little of the pool. Each expert then gets fuller tiles.
PREFILL_TOKENS, PREFILL_POOL_SHARE = 8192, 0.05
ADAPTER_SHARE = 0.25
WANTED_SLOTS = 16  # if recurrent states leave fewer, that too is worth smaller sizes


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """If it does not fit, it shows the smallest sizes, with the smallest pool that would do."""

    limits: Limits
    embedding_on_host: bool
    ranks: list[RankMemory]
    kv_tokens: int  # that fit
    reduced: bool  # whether any size is below its default, to save memory

    @property
    def fits(self) -> bool:
        return all(rank.spare >= 0 for rank in self.ranks)

    def holds(self, share: float, other: MemoryPlan) -> bool:
        """Whether it has this share of the other's pool, and of its session, which may outgrow a pool."""
        sessions = self.limits.session_len >= share * other.limits.session_len
        return sessions and self.kv_tokens >= share * other.kv_tokens


def needs_range(config: ModelConfig, weights: ModelWeights) -> bool:
    """Whether the model was made for bfloat16, and so may overflow float16."""
    return config.needs_range or "bfloat16" in (config.dtype, weights.metadata().embedding().data.dtype.name)


class Planner:
    """Pure: every rank makes the same plan from the same `infos`, of which there is one for each rank.

    `draft` is the metadata of what drafts under these options. If it is not given, its headers are read.
    So are the options' `adapters`.
    """

    def __init__(
        self,
        options: EngineOptions,
        config: ModelConfig,
        metadata: ModelWeights,
        infos: Sequence[DeviceInfo],
        draft: ModelWeights | None = None,
        adapters: Sequence[Adapter] | None = None,
    ) -> None:
        _check(options, config)
        self.adapters = open_adapters(options, config) if adapters is None else adapters
        self._lora = lora_capacity(self.adapters, 1) if self.adapters else None
        self.options, self.config, self.metadata, self.infos = options, config, metadata, infos
        self.shards = split_model(config, len(infos))
        source = draft_source(options, config)
        self.draft = draft = (draft or draft_metadata_of(options, config)) if source else None
        self.draft_shards = split_model(draft.config, len(infos)) if draft else []
        models = [(options, config), *([source] if source else [])]
        # For each attention block, and then for each of the draft's.
        self.asked_bits = [ASKED_BITS[own.kv_cache] for own, each in models for _ in each.attention_blocks]
        dtypes = {info.dtype(options.dtype, needs_range(config, metadata)) for info in infos}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float16)  # which every card has
        self._forms = [tuple(map(_form, self._shards_of(rank))) for rank in range(len(infos))]
        self._estimators: dict[object, MemoryEstimator] = {}
        self._context = options.session_len or config.context
        asked = options.kv_tokens or options.session_len
        usual = max(int(WANTED_TOKENS * (options.kv_share or 1)), MIN_TOKENS)
        self._wanted_pages = pages_for(asked or min(config.context, usual))
        self._min_pages = pages_for(asked or min(config.context, MIN_TOKENS))
        self._window = window_of(config, self._context)
        if self._window and all(block.window for block in config.attention_blocks) and not options.kv_tokens:
            batch = (options.max_batch_size or infos[0].profile.slots) * chat_pages(self._window)
            self._wanted_pages = min(self._wanted_pages, pages_for(usual), batch)  # however long a session

    def changed(
        self, options: EngineOptions, config: ModelConfig | None = None, infos: Sequence[DeviceInfo] = ()
    ) -> Planner:
        """For the same files, which are not read again."""
        return Planner(
            options, config or self.config, self.metadata, infos or self.infos, self.draft, self.adapters
        )

    def plan(self) -> MemoryPlan:
        """The largest sizes whose pool is as large as wanted, or else is near the largest."""
        bits = self.asked_bits
        tried: list[MemoryPlan] = []
        roomy: list[MemoryPlan] = []  # those whose pool is as large as wanted
        for sizes, on_host in dict.fromkeys(self._candidates()):
            sizes = self._with_adapter_slots(sizes, on_host, bits) if self.adapters else sizes
            limits = self._with_states(sizes, on_host, bits) if self.config.is_recurrent else sizes
            tried.append(self._with_pool(limits, on_host, bits, reduced=bool(tried)))
            if tried[-1].fits and self._is_roomy(tried[-1]):
                roomy.append(tried[-1])
                if limits.slots >= min(sizes.slots, WANTED_SLOTS):
                    break
        if roomy:
            enough = 0.8 * max(plan.limits.slots for plan in roomy)
            return self._with_longer_prefill(next(p for p in roomy if p.limits.slots >= enough), bits)
        return next((plan for plan in tried if plan.fits and plan.holds(0.9, tried[-1])), tried[-1])

    def needs(self, rank: int, limits: Limits) -> KernelNeeds:
        """Of the KV cache, a layer may keep more bits than were asked for."""
        capacity, vision = self._capacities(rank, limits)[0], self.config.vision
        formats = sorted(self._estimator(rank, on_host=False).formats(), key=str)
        bits = [bits for bits in KV_BITS if bits >= ASKED_BITS[self.options.kv_cache]]
        head_sizes, dynamic = (vision.head_sizes, bool(vision.dynamic)) if vision else ((), False)
        kinds = len(self.shards) > 1, dynamic, limits.drafts > 0
        return KernelNeeds(self.dtype, capacity, formats, bits, head_sizes, *kinds)

    def draft_needs(self, rank: int, limits: Limits) -> KernelNeeds:
        draft = self._estimator(rank, on_host=False).draft
        assert draft
        capacity, formats = self._capacities(rank, limits)[1], sorted(draft.formats(), key=str)
        bits = [bits for bits in KV_BITS if bits >= self.asked_bits[-1]]
        return KernelNeeds(self.dtype, capacity, formats, bits, sharded=len(self.shards) > 1)

    def tensor_parallel(self, collective: Collective | None) -> Rank | None:
        """To be traced and never run, it needs no `collective`."""
        ranks, narrow = len(self.shards), self.options.all_reduce_dtype == "bfloat16"
        return Rank(ranks, cast(Collective, collective), narrow) if ranks > 1 else None

    def with_bits(self, plan: MemoryPlan, kv_bits: Sequence[int]) -> MemoryPlan:
        """A new pool, for layers that need more bits. A full GPU keeps to what it has taken, if it can."""
        sizes = (plan.limits, plan.embedding_on_host, kv_bits, plan.reduced)
        grown = self._with_pool(*sizes)
        # Growing past the arena can strand a layer's pool at its end, and that is at most 4 times the mean
        # of the layers that have as many pages.
        kinds = Counter(bool(grown.limits.window and each.window) for each in self.config.attention_blocks)
        layers = min(kinds.values())
        if self.infos[0].has_arena and any(rank.spare < 4 * rank.kv // layers for rank in grown.ranks):
            taken = zip(self.infos, plan.ranks, strict=True)
            infos = [replace(info, memory_bytes=rank.memory - rank.spare) for info, rank in taken]
            options = msgspec.structs.replace(self.options, kv_share=None)  # the share has been taken
            if (within := self.changed(options, infos=infos)._with_pool(*sizes)).fits:
                return within
        return grown

    def _candidates(self) -> Iterator[tuple[Limits, bool]]:
        """For each reduction, the sizes with the least pool, and whether the embedding is on the host."""
        options, usual = self.options, self.infos[0].profile
        can_move = self.infos[0].can_offload and self.metadata.head() is not None
        drafts = (options.draft_tokens or MAX_DRAFTS) if self.draft or options.speculate != "off" else 0
        short_prompt = self.config.short_prompt
        for max_rows, max_slots, graph_rows, on_host in REDUCTIONS:
            slots = options.max_batch_size or min(usual.slots, max_slots)
            rows = max(options.step_tokens or min(usual.step_tokens, max_rows), slots, 2)
            samples = max(slots, min(MIN_STEP_SAMPLES, rows, max_slots))
            limits = Limits(slots, session_len=2, pages=1, step_tokens=rows, step_samples=samples)
            limits = replace(
                limits, graph_rows=min(graph_rows, rows), drafts=drafts, short_prompt=short_prompt
            )
            yield limits, on_host and can_move

    def _with_adapter_slots(self, sizes: Limits, on_host: bool, bits: Sequence[int]) -> Limits:
        """The first slot is needed. By default, more take a share of what the least pool leaves."""
        sizes, asked = (
            replace(sizes, adapters=len(self.adapters), adapter_slots=1),
            self.options.adapter_slots,
        )
        if asked:
            return replace(sizes, adapter_slots=min(asked, sizes.adapters))
        session_len = min(self._context, self._min_pages * PAGE_TOKENS)
        ranks = self._memory(replace(sizes, pages=self._min_pages, session_len=session_len), on_host, bits)
        # Recurrent states are divided later, and a whole batch of them may be more than there is.
        more = min(int(ADAPTER_SHARE * max(rank.spare + rank.states, 0)) // rank.adapters for rank in ranks)
        return replace(sizes, adapter_slots=min(1 + more, sizes.adapters, sizes.slots))

    def _with_states(self, sizes: Limits, on_host: bool, bits: Sequence[int]) -> Limits:
        """These sizes, with as many slots and snapshots as the fullest rank should have."""
        session_len = min(self._context, self._min_pages * PAGE_TOKENS)
        least = replace(sizes, pages=self._min_pages, session_len=session_len)
        counts = []
        for rank in self._memory(least, on_host, bits):
            kv_bytes = rank.kv // self._min_pages * pages_for(self._context)
            usual = 2 * self.infos[0].profile.pool_bytes
            nbytes = (rank.spare + rank.pools, rank.kv, kv_bytes, usual)
            room = PoolRoom(*(each * sizes.slots / rank.states for each in nbytes))
            counts.append(room.divide(sizes.slots, self.options))
        slots, snapshots = (min(each) for each in zip(*counts, strict=True))
        samples = max(slots, min(sizes.step_samples, MIN_STEP_SAMPLES))
        return replace(sizes, slots=slots, step_samples=samples, snapshots=snapshots)

    def _with_longer_prefill(self, plan: MemoryPlan, bits: Sequence[int]) -> MemoryPlan:
        """Only the largest usual step grows: a smaller one was asked for, saves memory, or suits a CPU."""
        usual = plan.limits.step_tokens
        if self.options.step_tokens or usual < REDUCTIONS[0][0]:
            return plan
        sizes = replace(plan.limits, step_tokens=PREFILL_TOKENS, mixed_tokens=usual)
        longer = self._with_pool(sizes, plan.embedding_on_host, bits, plan.reduced)
        share = 1 - PREFILL_POOL_SHARE
        keeps_windows = longer.limits.window_pages >= share * plan.limits.window_pages
        is_cheap = longer.holds(share, plan) and keeps_windows and self._is_roomy(longer)
        keeps_sessions = longer.limits.session_len == plan.limits.session_len
        return longer if longer.fits and is_cheap and keeps_sessions else plan

    def _is_roomy(self, plan: MemoryPlan) -> bool:
        return plan.kv_tokens >= self._wanted_pages * PAGE_TOKENS

    def _with_pool(self, sizes: Limits, on_host: bool, bits: Sequence[int], reduced: bool) -> MemoryPlan:
        """These sizes, with the largest pools that fit and are of use."""

        def of(limits: Limits) -> MemoryPlan:
            ranks = self._memory(limits, on_host, bits)
            return MemoryPlan(limits, on_host, ranks, limits.pool_tokens, reduced)

        ranks = range(len(self.shards))
        page_bytes = [self._estimator(rank, on_host).page_bytes(bits) for rank in ranks]
        pools = KvPools(sizes, self._context, self._window, page_bytes)
        least = most = self._min_pages
        if self.options.kv_tokens:
            context = min(self._context, most * PAGE_TOKENS)
            pools = replace(pools, context=context, window=window_of(self.config, context))
        else:
            least, usual = min(least, pools.session_pages), [self.infos[0].profile.pool_bytes for _ in ranks]
            most = max(pools.most_pages(pools.balanced, pools.useful_pages, usual), least)
        lean, balanced = pools.lean(least), pools.balanced(least)
        if balanced == lean or of(balanced).fits:
            best = _largest(of, pools, pools.balanced, most)
        elif of(lean).fits:  # the window pool gives way, and gets what is left
            fewer, more = lean.window_pages - 1, balanced.window_pages - lean.window_pages
            best = _largest(of, pools, lambda count: replace(lean, window_pages=fewer + count), more)
        else:
            best = _largest(of, pools, pools.lean, least)
        return best if best.kv_tokens >= lean.pool_tokens else replace(of(lean), kv_tokens=best.kv_tokens)

    def _memory(self, limits: Limits, on_host: bool, bits: Sequence[int]) -> list[RankMemory]:
        estimators = [self._estimator(rank, on_host) for rank in range(len(self.shards))]
        distinct = {each: rank for rank, each in enumerate(estimators)}.items()
        counted = {each: each.memory(limits, self._capacities(rank, limits), bits) for each, rank in distinct}
        if self.adapters:
            for each, rank in distinct:
                counted[each] = each.with_adapters(
                    counted[each], self.adapters, self._capacities(rank, limits)[0]
                )
        return [_within_share(counted[each], self.options.kv_share) for each in estimators]

    def _shards_of(self, rank: int) -> list[Shard]:
        """The model's, and any draft's."""
        return [shards[rank] for shards in (self.shards, self.draft_shards) if shards]

    def _capacities(self, rank: int, limits: Limits) -> list[Capacity]:
        sizes, invariant = (
            (limits.step_tokens, limits.slots, limits.step_samples),
            self.options.batch_invariant,
        )
        own, *drafts = (
            capacity_of(it.config, *sizes, batch_invariant=invariant) for it in self._shards_of(rank)
        )
        lora = replace(self._lora, slots=limits.adapter_slots or 1) if self._lora else None
        return [replace(own, lora=lora), *drafts]

    def _estimator(self, rank: int, on_host: bool) -> MemoryEstimator:
        """Ranks that are alike share one."""
        info, shard, link = self.infos[rank], self.shards[rank], self.tensor_parallel(None)
        if (kind := (info, self._forms[rank], on_host)) not in self._estimators:
            self._estimators[kind] = own = MemoryEstimator(
                info, shard, link, self.metadata, self.dtype, on_host
            )
            if self.draft:
                own.draft = MemoryEstimator(
                    info, self.draft_shards[rank], link, self.draft, self.dtype, False, own
                )
        return self._estimators[kind]


def _largest(of: Callable[[Limits], MemoryPlan], pools: KvPools, sizing: Sizing, most: int) -> MemoryPlan:
    """The plan for the largest count of pages that fits. If none does, its `kv_tokens` are 0."""
    best = of(sizing(1))
    if not best.fits:
        return replace(best, kv_tokens=0)
    pages = pools.most_pages(sizing, most, [rank.spare + rank.pools + rank.workspace for rank in best.ranks])

    # The tables grow with the session, and the session with the pool, so the largest is found by halving.
    # Where dropping the excess pages leaves the session as it is, that count is exact and is tried next.
    enough, too_many = 1, pages + 1
    while enough < pages:
        if (plan := of(sizing(pages))).fits:
            best, enough = plan, pages
        else:
            too_many = pages
            fewer = pools.most_pages(sizing, pages, [rank.spare + rank.kv for rank in plan.ranks])
            if sizing(fewer).session_len == plan.limits.session_len:
                pages, too_many = fewer, fewer + 1
                continue
        pages = (enough + too_many) // 2
    return best


def _within_share(rank: RankMemory, kv_share: float | None) -> RankMemory:
    """For `--kv-share`: the rank's memory, less the part of the pools' room that must stay free."""
    room = max(rank.spare + rank.pools, 0)
    return replace(rank, memory=rank.memory - int(room * (1 - kv_share))) if kv_share else rank


def _form(shard: Shard) -> object:
    """All that a shard's size depends on. Where it cuts a matrix decides the size of its groups."""
    blocks = (each for block in dict.fromkeys(shard.config.blocks) for each in (block, *block.experts[:1]))
    cuts = (matrix.cut for block in blocks for matrix in block.matrices.values())
    return tuple((cut.shape, group_within(cut, shard.config.group_size)) for cut in cuts)


def _check(options: EngineOptions, config: ModelConfig) -> None:
    session_len, slots = options.session_len, options.max_batch_size
    check_session(config, session_len)
    if slots and slots > MAX_SLOTS:
        raise NybbleError(f"--max-batch-size is {slots}, and at most {MAX_SLOTS} requests can run at once")
    if options.snapshots and not config.is_recurrent:
        raise NybbleError("--snapshots is for a model with recurrent states, and this has none: leave it out")
    if session_len and options.kv_tokens and pages_for(session_len) > pages_for(options.kv_tokens):
        raise NybbleError(
            f"--session-len is {session_len}, and the KV pool holds "
            f"{pages_for(options.kv_tokens) * PAGE_TOKENS} tokens: lower --session-len, or raise --kv-tokens"
        )
