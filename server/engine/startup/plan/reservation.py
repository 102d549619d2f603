"""A plan, and on a GPU the memory for it.

The driver does not promise that what it calls free can be allocated, and another process may come first. So a
plan that the card refuses is made again, for less.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from ..... import NybbleError
from .....gpu.backend import Backend, DeviceInfo
from .....gpu.spans import Limits
from .....models.adapters.adapter import Adapter
from .....models.config import ModelConfig
from .....models.weights import ModelWeights
from ...distributed.process_group import ProcessGroup
from ...ipc.messages import EngineOptions
from ..adapters import require_host_memory
from .advice import gib, require_fit, shortfall
from .planner import MemoryPlan, Planner
from .states import CHAT_SNAPSHOTS

log = logging.getLogger(__name__)

FIRST_CUT_BYTES = 128 << 20  # it doubles at each refusal, so the tries end with a plan that does not fit


def reserve(
    backend: Backend,
    options: EngineOptions,
    config: ModelConfig,
    metadata: ModelWeights,
    group: ProcessGroup,
    draft: ModelWeights | None = None,
    adapters: Sequence[Adapter] | None = None,
) -> tuple[Planner, MemoryPlan]:
    info = device_info(backend, options, group.rank)
    cuts = (FIRST_CUT_BYTES << tries for tries in count())
    while True:
        planner = Planner(options, config, metadata, group.share(info), draft, adapters)
        plan = planner.plan()
        require_fit(planner, plan)
        require_host_memory(options, [rank.adapters_on_host for rank in plan.ranks], group.rank)
        memory, most = plan.ranks[group.rank], info.memory_bytes
        granted = backend.reserve(memory.allocated, memory.overhead)
        if group.all(granted):
            return planner, plan

        backend.release()
        if not granted:
            log.info("%s refused %s, so the plan is made again", info.name, gib(memory.allocated))
            most = max(memory.allocated + memory.overhead - next(cuts), 0)
        group.share(None)  # ranks that share a card have all let go before any measures it
        info = replace(info, memory_bytes=min(most, device_info(backend, options, group.rank).memory_bytes))


def device_info(backend: Backend, options: EngineOptions, rank: int) -> DeviceInfo:
    """Ranks on one card divide it equally. Ray gives each a whole card, though their numbers may be equal."""
    sharers = 1 if options.executor == "ray" else options.cards.count(options.cards[rank])
    caps = [options.gpu_memory_gib * 2**30] if options.gpu_memory_gib else []
    info = backend.describe(options.tp, sharers, capped=bool(caps))
    caps += [options.gpu_memory_share * backend.total_bytes() / sharers] if options.gpu_memory_share else []
    return replace(info, memory_bytes=int(min(info.memory_bytes, *caps))) if caps else info


def pool_limits(backend: Backend, planner: Planner, plan: MemoryPlan, bits: list[int], cache: str) -> Limits:
    """If some layers of the KV cache need more bits than were asked for, the pool is planned again."""
    options, context = planner.options, planner.config.context
    if bits != planner.asked_bits:
        plan = planner.with_bits(plan, bits)
        if not plan.fits:
            advice = f"Lower --session-len or --kv-tokens to {plan.kv_tokens}"
            raise NybbleError(f"the KV cache is {cache}, so {shortfall(plan)}. {advice}")
        backend.allow_growth()
    if not options.session_len and (tokens := plan.limits.session_len) < context:
        log.info("Sessions are limited to the KV pool's %d tokens; the model allows %d", tokens, context)
    chose_snapshots = planner.config.is_recurrent and options.prefix_cache and options.snapshots is None
    if chose_snapshots and plan.limits.snapshots < CHAT_SNAPSHOTS:
        advice = "Lower --max-batch-size or --session-len, or set --snapshots"
        log.info("Memory leaves too few snapshots for the prefix cache to follow a chat. %s", advice)
    return plan.limits
