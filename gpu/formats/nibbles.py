"""Eight 4-bit numbers to a word, in the orders that checkpoints use. Nibble 0 is a word's lowest bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output, in a run of eight, that each nibble holds
BLOCK_WORDS = 1 << 17  # turned at a time, so that the work stays in the cache

Words = NDArray[np.uint32]


def unpack(words: Words) -> NDArray[np.uint8]:
    """[rows][n] to [rows][8n], nibble 0 first."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


def pack(nibbles: NDArray[Any]) -> Words:
    values = nibbles.astype(np.uint8, copy=False)
    return np.ascontiguousarray(values[:, ::2] | values[:, 1::2] << 4).view(np.uint32)


def unpack_awq(words: Words) -> NDArray[np.uint8]:
    return unpack(words).reshape(len(words), -1, 8)[..., np.argsort(AWQ_ORDER)].reshape(len(words), -1)


def pack_awq(nibbles: NDArray[Any]) -> Words:
    return pack(nibbles.reshape(len(nibbles), -1, 8)[..., AWQ_ORDER].reshape(len(nibbles), -1))


def to_awq(words: Words) -> Words:
    """From [inputs / 8][outputs], packed along the inputs, to AWQ's [inputs][outputs / 8].

    Eight neighbouring words are a square of nibbles. Three rounds of swaps transpose it with no unpacking:
    the off-diagonal 4 x 4 blocks change places, then the 2 x 2 blocks within each, then single nibbles.
    """
    rows, runs = len(words), words.shape[1] // 8
    turned = np.empty((rows, 8, runs), np.uint32)
    step = max(BLOCK_WORDS // words.shape[1], 16)
    for first in range(0, rows, step):
        block = words[first : first + step]
        lines = [block[:, output::8].copy() for output in AWQ_ORDER]
        for span, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            for low in (line for line in range(8) if not line & span):
                change = ((lines[low] >> 4 * span) ^ lines[low + span]) & mask
                lines[low + span] ^= change
                lines[low] ^= change << 4 * span
        np.stack(lines, axis=1, out=turned[first : first + step])
    return turned.reshape(8 * rows, runs)
