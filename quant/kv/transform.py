"""From a model's statistics to each layer's KV format: how many bits, and the basis to spend them in.

Keys are centred, channels are scaled as in SmoothQuant, and heads get a Hadamard rotation as in QuaRot
(Ashkboos et al., 2024). docs/internals/kernels.md gives the reasons.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.kv_cache import KEY, PLAIN, KvFormat, hadamard, scales_for
from ...gpu.spans import PAGE_TOKENS, pages_for
from ...models.config import ModelConfig
from ...models.rope import Rope, rope_rows, rope_table
from .latent import latent_format, latent_spread
from .statistics import Channels, KvStatistics, floored

# The error of a quantized value, as a share of its vector's deviation, for normal values.
NOISE = {4: 0.085, 8: 0.0055}
# For each width asked for: the error of a head's scores, in nats, above which its layer gets more bits.
TOLERATED = {4: 0.5, 8: 0.1}
LARGEST_CENTRE = 32768


def choose_bits(statistics: Sequence[KvStatistics], config: ModelConfig, asked: int) -> list[int]:
    """For each layer, the fewest bits from `asked` up that leave the scores of its worst head usable."""
    widths = [bits for bits in sorted(NOISE) if bits >= asked]
    return [
        next((bits for bits in widths if spread * NOISE[bits] <= TOLERATED[asked]), PLAIN)
        for spread in _score_spreads(statistics, config)
    ]


def _score_spreads(statistics: Sequence[KvStatistics], config: ModelConfig) -> Iterator[float]:
    blocks = config.attention_blocks
    if blocks[0].shape.latent:
        for own, block in zip(statistics, blocks, strict=True):
            yield latent_spread(own) * (block.score_scale or block.head_size**-0.5)
        return
    for own, block, keys in zip(statistics, blocks, _key_spreads(statistics, config), strict=True):
        spread = np.sqrt(keys * _paired(own.query_power)).mean(axis=1).max()
        spread *= block.rope.attention_factor**2  # YaRN scales q and k
        yield spread * (block.score_scale * block.head_size**0.5 if block.score_scale else 1)


def make_formats(
    statistics: Sequence[KvStatistics], config: ModelConfig, bits: list[int], session_len: int
) -> Iterator[KvFormat[NDArray[Any]]]:
    if size := config.attention_blocks[0].shape.latent:
        for width, own in zip(bits, statistics, strict=True):
            yield KvFormat() if width == PLAIN else latent_format(own, width, _signs(size))
        return
    spreads, turns = _key_spreads(statistics, config), _turns(config, pages_for(session_len))
    for width, own, spread, (first_turn, page_turns) in zip(bits, statistics, spreads, turns, strict=True):
        if width == PLAIN:
            yield KvFormat()
            continue
        size = spread.shape[1]
        signs = _signs(size)
        # Key and query errors weigh least when each channel's spread is shared equally between them.
        balance = (floored(_paired(own.query_power)) / spread) ** 0.25
        key_scales = signs * balance / np.sqrt((spread * np.square(balance)).sum(axis=1, keepdims=True))
        scales = scales_for(key_scales, signs / np.sqrt(floored(own.value_power).sum(axis=1, keepdims=True)))
        means = np.hstack([_rotated(own.first_key, first_turn), _rotated(own.key_mean, page_turns)])
        centres = (means * scales[:, KEY, None]).astype(np.float32) @ hadamard(size)
        yield KvFormat(width, scales, centres.clip(-LARGEST_CENTRE, LARGEST_CENTRE).astype(np.float16))


def _signs(size: int) -> NDArray[Any]:
    """Random signs keep a pattern in the channels from lining up with one row of the Hadamard matrix."""
    return np.where(np.random.PCG64(0).random_raw(size) & 1, -1, 1)


def _turns(config: ModelConfig, pages: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """For each layer, RoPE's complex factor for each pair of channels: at position 0, and averaged by page.

    A page's centre serves every request, so the average is over RoPE's tables too.
    """

    @cache
    def of(rope: Rope, size: int) -> tuple[NDArray[Any], NDArray[Any]]:
        turns = rope_table(rope, size, pages * PAGE_TOKENS, config.context).view(np.complex64)[..., 0]
        return turns[:1], turns.reshape(-1, pages, PAGE_TOKENS, size // 2).mean(axis=(0, 2))

    return [of(block.rope, block.head_size) for block in config.attention_blocks]


def _rotated(keys: NDArray[np.float64], turns: NDArray[Any]) -> NDArray[np.float64]:
    """[kv_heads][turns][head_size]"""
    low, high = np.hsplit(keys, 2)
    pairs = (low + 1j * high)[:, None] * turns
    return np.concatenate([pairs.real, pairs.imag], axis=2)


def _key_spreads(statistics: Sequence[KvStatistics], config: ModelConfig) -> Iterator[Channels]:
    """The variance of a rotated key about its page's centre. A mean that turns within a page adds to it."""
    for own, centred in zip(statistics, _centred_shares(config), strict=True):
        # The floor keeps a centre small enough beside the spread for fp16 to hold their sum.
        mean_part = np.square(own.key_mean) * np.maximum(np.tile(1 - centred, 2), 1e-6)
        yield floored(_paired(own.key_variance + mean_part))


def _centred_shares(config: ModelConfig) -> list[NDArray[Any]]:
    """For each layer and pair of channels, the share of the mean's power that a centre can be sure to remove.

    Images with dynamic resolution shift the positions after them, so a page may lie anywhere in the context.
    """
    if config.vision and config.vision.dynamic:
        block = config.attention_blocks[0]  # all have one RoPE
        cos, sin = rope_rows(block.rope, block.head_size, np.array([[1]]))[0].T
        return [np.sinc(np.arctan2(sin, cos) * config.context / math.tau) ** 2] * len(config.attention_blocks)
    turns = _turns(config, pages_for(config.context) if config.short_prompt else 1)  # two tables diverge
    return [np.square(np.abs(pages / first)).mean(axis=0) for first, pages in turns]


def _paired(channels: Channels) -> Channels:
    """RoPE mixes each channel with its partner, so over many positions the two have one power."""
    return (channels + np.roll(channels, channels.shape[1] // 2, axis=1)) / 2
