"""The build of prefill attention for Hopper's wgmma. gpu/cuda/attention.py launches it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..kv_cache import KV_BITS, PLAIN
from ..spans import PAGE_TOKENS
from .attention_tiles import head_macros, packed_stage_bytes, tile_width
from .compiler import Source
from .kernel import source_of

WGMMA_HEADS = (64, 80, 96, 128)
KEY_STAGES, VALUE_STAGES, PACKED_STAGES = 3, 4, 4  # as in wgmma_rings.cuh


def wgmma_build(dtype: np.dtype[Any], head_size: int, bits: int) -> tuple[Source, int]:
    """The kernel, and its bytes of shared memory."""
    head_bytes = 2 * tile_width(head_size)
    turn_bytes = (2 if bits == PLAIN else 1) * PAGE_TOKENS * head_bytes
    packed_bytes = 0 if bits == PLAIN else packed_stage_bytes(head_size, bits)
    source = source_of("attention/attention_prefill_wgmma", dtype, **head_macros(head_size, bits))
    return source, (KEY_STAGES + VALUE_STAGES) * turn_bytes + PACKED_STAGES * packed_bytes


def wgmma_sources(dtype: np.dtype[Any], head_size: int, kv_bits: Iterable[int] = KV_BITS) -> list[Source]:
    return [wgmma_build(dtype, head_size, bits)[0] for bits in kv_bits if head_size in WGMMA_HEADS]
