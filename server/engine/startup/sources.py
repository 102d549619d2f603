"""The kernels that a model needs. Start-up loads this list, and `nybble compile` builds it in advance."""

from __future__ import annotations

from ....gpu.cuda import cublas
from ....gpu.cuda.compiler import Source
from ....gpu.cuda.device import sources
from ....gpu.cuda.ranks import RANK_SOURCES
from ....gpu.cuda.records import shape_of
from ....gpu.cuda.slabs import library_sources
from ....gpu.formats.base import WeightFormat
from ....gpu.formats.dense import DENSE
from ....gpu.kv_cache import KV_BITS
from ....models.layers import matrices
from ..ipc.messages import EngineOptions
from .plan.planner import ASKED_BITS, Planner


def rank_sources(planner: Planner, rank: int, formats: list[WeightFormat]) -> list[Source]:
    """`formats` are its `matrix_formats`."""
    card, config = planner.device_infos[rank].card, planner.config
    assert card, "the CPU has no kernels"
    bits = possible_bits(planner.options)
    found = sources(planner.dtype, formats, config.stored_head_size, card.shared_bytes, bits)
    if planner.device_infos[rank].is_gpu and cublas.installed() and not planner.options.batch_invariant:
        found += library_sources(planner.dtype, formats)
    if config.vision:
        from ....gpu.cuda.vision import vision_sources  # a text model never imports it

        found += vision_sources(planner.dtype, config.vision.head_sizes, card.arch)
    return [*found, *(RANK_SOURCES if len(planner.device_infos) > 1 else ())]


def matrix_formats(planner: Planner, rank: int) -> list[WeightFormat]:
    """The format of each of a rank's matrices. Layers may differ, and a cut may make groups smaller."""
    metadata, shard = planner.metadata, planner.shards[rank]
    found: set[WeightFormat] = {DENSE}  # the embedding's
    for index in range(planner.config.layers):
        found |= {shape_of(parts).format for parts in matrices(metadata.layer(index, shard)).values()}
    if head := metadata.head(shard):
        found.add(shape_of([head]).format)
    return sorted(found, key=str)


def possible_bits(options: EngineOptions) -> list[int]:
    """Of the KV cache. A layer may keep more bits than were asked for."""
    return [bits for bits in KV_BITS if bits >= ASKED_BITS[options.kv_cache]]
