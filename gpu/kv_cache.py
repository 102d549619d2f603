"""One layer's KV cache: its format on the host, and its arrays on a device.

The layouts are in cuda_src/attention/kv_cache.cuh.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from .batch import A
from .spans import PAGE_TOKENS

PLAIN = 16  # the bits of a cache in the activations' own type, which on the CPU is float32
KV_BITS = (PLAIN, 8, 4)
KEY, VALUE, QUERY, OUTPUT = range(4)  # the rows of `scales`


@dataclass(frozen=True, slots=True)
class KvFormat(Generic[A]):
    """Packed heads are stored as hadamard(head * scale), and a key less the centre for its position."""

    bits: int = PLAIN
    scales: A | None = None  # float32 [kv_heads][4][head_size]
    centres: A | None = None  # float16 [kv_heads][1 + slot_pages][head_size]: position 0, then each page


@dataclass(frozen=True, slots=True)
class LayerCache(Generic[A]):
    pool: A  # uint8 [pages][kv_heads][record bytes]
    format: KvFormat[A]
    window: int | None = None  # a token sees itself and the window - 1 before it


def record_type(bits: int, head_size: int, dtype: np.dtype[Any]) -> np.dtype[np.void]:
    """One KV head's part of a page. The first axis of each field is keys, then values."""
    if bits == PLAIN:
        return np.dtype([("heads", dtype, (2, PAGE_TOKENS, head_size))])
    codes = (2, -(-head_size * bits // 128), PAGE_TOKENS, 8)
    return np.dtype([("codes", np.uint16, codes), ("ranges", np.float16, (2, PAGE_TOKENS, 2))])


def hadamard(size: int) -> NDArray[np.float32]:
    """Sylvester's matrix of ones and minus ones. It is symmetric, and its own inverse times `size`.

    So is what stands in for it at 80 and 96: that of 16, with a Householder reflection across those blocks.
    """
    if size & size - 1:
        blocks = size // 16
        return np.kron(blocks**0.5 * (np.eye(blocks) - 2 / blocks), hadamard(16)).astype(np.float32)
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, np.float32(-1), np.float32(1))


def scales_for(keys: NDArray[Any], values: NDArray[Any]) -> NDArray[np.float32]:
    """The factors for keys and values, each [kv_heads][head_size], with those that undo them."""
    size = keys.shape[1]
    return np.stack([keys, values, 1 / (size * keys), 1 / (size * values)], axis=1).astype(np.float32)
