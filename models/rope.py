"""Rotary position embeddings: their settings, and the table of angles that the kernels read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from .json_file import Settings

if TYPE_CHECKING:
    from .config import ModelConfig

KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, slots=True)
class Rope:
    """Pair i of a head of size D turns by base^(-2i/D) a position, unless scaling slows it.

    `linear` slows every pair by `factor`. `llama3` and `yarn` count a pair's turns over `original_context`:
    under `slow_turns` it is slowed in full, over `fast_turns` not at all, and in between by a blend.
    """

    kind: str = "default"
    base: float = 10000.0
    factor: float = 1.0
    original_context: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True  # yarn's blend starts and ends on whole pairs
    attention_factor: float = 1.0  # multiplies cos and sin


def read_rope(config: Settings, context: int) -> Rope:
    """transformers 4 has `rope_scaling` beside `rope_theta`; 5 has everything in `rope_parameters`."""
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    for settings in (config, parameters, scaling):
        if settings.number("partial_rotary_factor", 1.0) != 1.0:
            raise settings.fault("partial_rotary_factor", "1")
    base = 10000.0
    for settings in (config, parameters, scaling):  # the last to give it wins
        base = settings.number("rope_theta", base)
        if base <= 1:
            raise settings.fault("rope_theta", "a number above 1")

    settings = scaling if scaling.values else parameters
    unscaled = settings.values.keys() <= {"rope_theta", "partial_rotary_factor"}
    kind = settings.choice(settings.spelling("rope_type", "type"), KINDS, "default" if unscaled else None)
    if kind == "default":
        return Rope(kind, base)
    if kind == "linear":
        return Rope(kind, base, settings.positive("factor"))

    key = "original_max_position_embeddings"
    original = config.count(key, settings.count(key, context))
    if kind == "yarn":
        return _with_yarn(
            Rope(kind, base, settings.positive("factor", context / original), original), settings
        )
    slow, fast = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if fast < slow:
        raise settings.fault("high_freq_factor", f"at least low_freq_factor, {slow}")
    return Rope(kind, base, settings.positive("factor"), original, slow, fast)


def _with_yarn(rope: Rope, settings: Settings) -> Rope:
    def gain(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope.factor, 1))

    mscale, all_dim = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    implied = gain(mscale) / gain(all_dim) if mscale and all_dim else gain(1)
    return replace(
        rope,
        slow_turns=settings.number("beta_slow", 0) or 1,
        fast_turns=settings.number("beta_fast", 0) or 32,
        truncate=settings.flag("truncate", True),
        attention_factor=settings.positive("attention_factor", implied),
    )


def rope_table(config: ModelConfig, positions: int) -> NDArray[np.float32]:
    """[positions][head_size / 2][cos, sin]. Pair i is elements i and i + head_size / 2."""
    rope, pairs = config.rope, config.head_size // 2
    frequencies = rope.base ** -(np.arange(pairs) / pairs)
    slowed = _slowed_share(rope, frequencies)
    # In float32, an angle at position 100,000 would be out by 0.004.
    angles = np.outer(np.arange(positions), frequencies * (1 - slowed + slowed / rope.factor))
    table = np.empty((positions, pairs, 2), np.float32)
    table[..., 0] = np.cos(angles) * rope.attention_factor
    table[..., 1] = np.sin(angles) * rope.attention_factor
    return table


def _slowed_share(rope: Rope, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each pair, from 0 (it keeps its frequency) to 1 (divided by the factor)."""
    pairs, turns = len(frequencies), frequencies * rope.original_context / math.tau
    if rope.kind == "llama3":  # blends by turns
        return np.interp(turns, (rope.slow_turns, rope.fast_turns), (1, 0))
    if rope.kind == "yarn":  # blends by the pair's index
        first, last = (pairs * math.log(turns[0] / n, rope.base) for n in (rope.fast_turns, rope.slow_turns))
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return np.ones(pairs)
