"""How attention's kernels hold heads in shared memory. Mirrored in cuda_src/attention/head.cuh."""

from __future__ import annotations

import numpy as np

from ..kv_cache import record_type


def tile_width(head_size: int) -> int:
    return 1 << (head_size - 1).bit_length()


def head_macros(head_size: int, bits: int) -> dict[str, int]:
    width = tile_width(head_size)
    return {"HEAD": width, "KV_BITS": bits} | ({"SIZE": head_size} if head_size < width else {})


def packed_stage_bytes(head_size: int, bits: int) -> int:
    """A record, and two centres."""
    return record_type(bits, head_size, np.dtype(np.float16)).itemsize + 4 * head_size
