"""Rotary position embeddings (RoPE; Su et al., 2021), and the table of angles that the kernels read.

The scalings are position interpolation (Chen et al., 2023), dynamic NTK, Llama 3's, and
YaRN (Peng et al., 2023).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .checkpoint.json_file import JsonSettings

KINDS = ("default", "linear", "dynamic", "llama3", "yarn")
MROPE_KEYS = ("mrope_section", "mrope_interleaved")  # text has one position on all three axes


@dataclass(frozen=True, slots=True)
class Rope:
    """Pair i turns by base^(-i/pairs) a position, unless scaling slows it. A head's later pairs do not turn.

    `linear` slows every pair by `factor`. `llama3` and `yarn` count a pair's turns over `original_context`:
    under `slow_turns` it is slowed in full, over `fast_turns` not at all, and in between by a blend.
    `dynamic` raises the base for a context that is longer than the original: see `rope_table`.
    """

    pairs: int
    kind: str = "default"
    base: float = 10000.0
    factor: float = 1.0
    original_context: int = 0
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = True  # yarn's blend starts and ends on whole pairs
    attention_factor: float = 1.0  # multiplies cos and sin

    def tables(self, context: int) -> int:
        """Prompts that dynamic RoPE lets pass the trained length have a table of their own."""
        return 1 + (self.kind == "dynamic" and context > self.original_context)

    def bases_for(self, contexts: NDArray[np.integer]) -> NDArray[np.float64]:
        """Under `dynamic`."""
        stretch = self.factor * np.maximum(contexts / self.original_context - 1, 0) + 1
        bases: NDArray[np.float64] = self.base * stretch ** (self.pairs / (self.pairs - 1))
        return bases


def read_rope(config: JsonSettings, context: int, head_size: int, *, partial: bool) -> Rope:
    """transformers 4 has `rope_scaling` beside `rope_theta`; 5 has everything in `rope_parameters`."""
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    base, pairs = 10000.0 * config.positive("rope_ratio", 1), head_size // 2
    for settings in (config, parameters, scaling):  # the last to give it wins
        base = _read_base(settings, "rope_theta", base)
        if "partial_rotary_factor" in settings:
            pairs = _read_pairs(settings, head_size, partial)

    settings = scaling if scaling.values else parameters
    if not settings.values and (rotary := config.section("rotary")).values:  # InternLM's spelling
        base = _read_base(rotary, "base", base)
        if rotary.choice("type", ("origin", "dynamic")) == "origin":
            return Rope(pairs, "default", base)
        return Rope(pairs, "dynamic", base, rotary.positive("scaling_factor", 1), context)
    unscaled = settings.values.keys() <= {"rope_theta", "partial_rotary_factor", *MROPE_KEYS}
    kind = settings.choice(settings.spelling("rope_type", "type"), KINDS, "default" if unscaled else None)
    if kind == "default":
        return Rope(pairs, kind, base)
    if kind in ("linear", "dynamic"):
        return Rope(pairs, kind, base, settings.positive("factor"), context)

    key = "original_max_position_embeddings"
    original = config.count(key, settings.count(key, context))
    if kind == "yarn":
        factor = settings.positive("factor", context / original)
        return _with_yarn(Rope(pairs, kind, base, factor, original), settings)
    slow, fast = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if fast < slow:
        raise settings.fault("high_freq_factor", f"at least low_freq_factor, {slow}")
    return Rope(pairs, kind, base, settings.positive("factor"), original, slow, fast)


def _read_base(settings: JsonSettings, key: str, default: float) -> float:
    if (base := settings.number(key, default)) <= 1:
        raise settings.fault(key, "a number above 1")
    return base


def _read_pairs(settings: JsonSettings, head_size: int, partial: bool) -> int:
    key = "partial_rotary_factor"
    pairs = settings.positive(key) * head_size / 2
    if not partial and pairs != head_size / 2:
        raise settings.fault(key, "1 for this model_type")
    if pairs % 1 or not 2 <= pairs <= head_size / 2:
        raise settings.fault(
            key, f"a share of the head's {head_size} elements that is two or more whole pairs"
        )
    return int(pairs)


def _with_yarn(rope: Rope, settings: JsonSettings) -> Rope:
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


def rope_table(rope: Rope, head_size: int, positions: int, context: int) -> NDArray[np.float32]:
    """[tables * positions][head_size / 2][cos, sin]. Pair i is element i of each half of a head.

    With dynamic RoPE, transformers takes the base from a prompt's length, and then from each new token's,
    and leaves cached keys as they are. The first table does just that for a prompt within the trained
    length. A longer prompt reads as noise unless all of it has one raised base. The second table has the
    session's, which serves any length, so that such prompts too can share cached pages.
    """
    places = np.arange(positions)
    if rope.tables(context) == 1:
        return rope_rows(rope, head_size, places[:, None])
    bases = (rope.bases_for(contexts)[:, None] for contexts in (places + 1, np.array([context])))
    angles = (places[:, None] * each ** -(np.arange(rope.pairs) / rope.pairs) for each in bases)
    return np.concatenate([_cos_sin(rope, head_size, each) for each in angles])


def rope_rows(rope: Rope, head_size: int, positions: NDArray[np.integer]) -> NDArray[np.float32]:
    """As in the table, unless RoPE is dynamic. `positions` is [rows][1], or has one for each pair."""
    frequencies = rope.base ** -(np.arange(rope.pairs) / rope.pairs)
    slowed = _slowed_share(rope, frequencies)
    return _cos_sin(rope, head_size, positions * (frequencies * (1 - slowed + slowed / rope.factor)))


def _cos_sin(rope: Rope, head_size: int, angles: NDArray[np.float64]) -> NDArray[np.float32]:
    """In float32, an angle at position 100,000 would be out by 0.004."""
    table = np.empty((len(angles), head_size // 2, 2), np.float32)
    table[:, : rope.pairs, 0] = np.cos(angles) * rope.attention_factor
    table[:, : rope.pairs, 1] = np.sin(angles) * rope.attention_factor
    table[:, rope.pairs :] = 1, 0
    return table


def _slowed_share(rope: Rope, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each pair, from 0 (it keeps its frequency) to 1 (divided by the factor)."""
    pairs, turns = len(frequencies), frequencies * rope.original_context / math.tau
    if rope.kind == "llama3":  # blends by turns
        return np.interp(turns, (rope.slow_turns, rope.fast_turns), (1, 0))
    if rope.kind == "yarn":  # blends by the pair's index
        most = rope.original_context / math.tau  # the turns of pair 0
        first, last = (pairs * math.log(most / n, rope.base) for n in (rope.fast_turns, rope.slow_turns))
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return np.full(pairs, float(rope.kind == "linear"))
