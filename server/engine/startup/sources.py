"""The kernels that a model needs. Start-up loads this list, and `nybble compile` builds it in advance."""

from __future__ import annotations

from ....gpu.cuda import cublas
from ....gpu.cuda.compiler import Source
from ....gpu.cuda.device import sources
from ....gpu.cuda.ranks import RANK_SOURCES
from ....gpu.cuda.slabs import library_sources
from ....gpu.kv_cache import KV_BITS
from ..ipc.messages import EngineOptions
from .plan.planner import ASKED_BITS, Planner


def rank_sources(planner: Planner, rank: int) -> list[Source]:
    card, config, formats = planner.device_infos[rank].card, planner.config, planner.formats(rank)
    assert card, "the CPU has no kernels"
    head_size, bits = config.attention_blocks[0].stored_head_size, possible_bits(planner.options)
    found = sources(planner.dtype, formats, head_size, card.shared_bytes, bits)
    if planner.device_infos[rank].is_gpu and cublas.installed() and not planner.options.batch_invariant:
        found += library_sources(planner.dtype, formats)
    if config.vision:
        from ....gpu.cuda.vision import vision_sources  # a text model never imports it

        found += vision_sources(planner.dtype, config.vision.head_sizes, card.arch)
    return [*found, *(RANK_SOURCES if len(planner.device_infos) > 1 else ())]


def possible_bits(options: EngineOptions) -> list[int]:
    """Of the KV cache. A layer may keep more bits than were asked for."""
    return [bits for bits in KV_BITS if bits >= ASKED_BITS[options.kv_cache]]
