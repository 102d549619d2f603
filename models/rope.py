"""Rotary position embeddings (RoPE; Su et al., 2021), and the table of angles that the kernels read.

The scalings are position interpolation (Chen et al., 2023), dynamic NTK, Llama 3's,
YaRN (Peng et al., 2023), LongRoPE (Ding et al., 2024) and p-RoPE (Barbero et al., 2024).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .checkpoint.json_file import JsonSettings

KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
LAYER_TYPES = ("full_attention", "sliding_attention")
MROPE_KEYS = ("mrope_section", "mrope_interleaved")  # text has one position on all three axes


@dataclass(frozen=True, slots=True)
class Rope:
    """Pair i turns by base^(-i/pairs) a position, unless scaling slows it. A head's later pairs do not turn.

    `linear` slows every pair by `factor`. `llama3` and `yarn` count a pair's turns over `original_context`:
    under `slow_turns` it is slowed in full, over `fast_turns` not at all, and in between by a blend.
    `dynamic` raises the base for a context that is longer than the original: see `rope_table`.
    `longrope` slows each pair by its own factor: a short one, or a long one past the original context.
    `proportional` is `linear` over the whole head, but its last `still_pairs` do not turn.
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
    all_dim_factor: float = 1.0  # yarn's `mscale_all_dim`: latent attention's scores take its square
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    still_pairs: int = 0

    def tables(self, context: int) -> int:
        """Under `dynamic` and `longrope`, prompts over the trained length have a table of their own."""
        return 1 + (self.kind in ("dynamic", "longrope") and context > self.original_context)

    def bases_for(self, contexts: NDArray[np.integer]) -> NDArray[np.float64]:
        """Under `dynamic`."""
        stretch = self.factor * np.maximum(contexts / self.original_context - 1, 0) + 1
        bases: NDArray[np.float64] = self.base * stretch ** (self.pairs / (self.pairs - 1))
        return bases


def read_rope(config: JsonSettings, context: int, head_size: int, *, partial: bool) -> Rope:
    """transformers 4 has `rope_scaling` beside `rope_theta`; 5 has everything in `rope_parameters`."""
    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    base, pairs = 10000.0 * config.positive("rope_ratio", 1), head_size // 2
    settings = scaling if scaling.values else parameters
    kind = _read_kind(settings)
    for each in (config, parameters, scaling):  # the last to give it wins
        base = _read_base(each, "rope_theta", base)
        if "partial_rotary_factor" in each:
            pairs = _read_pairs(each, head_size, partial or kind == "proportional")

    if not settings.values and (rotary := config.section("rotary")).values:  # InternLM's spelling
        base = _read_base(rotary, "base", base)
        if rotary.choice("type", ("origin", "dynamic")) == "origin":
            return Rope(pairs, "default", base)
        return Rope(pairs, "dynamic", base, rotary.positive("scaling_factor", 1), context)
    if kind == "default":
        return Rope(pairs, kind, base)
    if kind in ("linear", "dynamic"):
        return Rope(pairs, kind, base, settings.positive("factor"), context)
    if kind == "proportional":
        whole = head_size // 2
        return Rope(whole, kind, base, settings.positive("factor", 1), still_pairs=whole - pairs)

    key = "original_max_position_embeddings"
    original = config.count(key, settings.count(key, context))
    if kind in ("yarn", "longrope"):
        rope = Rope(pairs, kind, base, settings.positive("factor", context / original), original)
        return _with_yarn(rope, settings) if kind == "yarn" else _with_longrope(rope, settings)
    slow, fast = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if fast < slow:
        raise settings.fault("high_freq_factor", f"at least low_freq_factor, {slow}")
    return Rope(pairs, kind, base, settings.positive("factor"), original, slow, fast)


def read_layer_rope(config: JsonSettings, layer_type: str, context: int, head_size: int) -> Rope:
    """Where `rope_parameters` has a section for each of LAYER_TYPES.

    Before that, Gemma 3 had `rope_theta` and `rope_scaling` for its full layers, and `rope_local_base_freq`.
    """
    parameters, full = config.section("rope_parameters"), layer_type == LAYER_TYPES[0]
    if not parameters.values.keys() <= set(LAYER_TYPES):
        raise config.fault("rope_parameters", f"an object for each of {' and '.join(LAYER_TYPES)}")
    own = parameters.section(layer_type).values | (config.section("rope_scaling").values if full else {})
    values = {
        "rope_theta": _read_base(config, "rope_theta" if full else "rope_local_base_freq", 10000.0),
        "partial_rotary_factor": config.values.get("partial_rotary_factor"),
        "rope_parameters": own,
    }
    rope = read_rope(
        JsonSettings(values, f"{config.place}{layer_type}'s "), context, head_size, partial=False
    )
    if rope.kind in ("dynamic", "longrope"):  # a request picks one table for all layers
        raise parameters.fault(layer_type, f"no {rope.kind} scaling in this model_type")
    return rope


def _read_kind(settings: JsonSettings) -> str:
    key = settings.spelling("rope_type", "type")
    if "long_factor" in settings and settings.values.get(key) in ("su", "yarn"):  # in Phi-3's first configs
        return "longrope"
    unscaled = settings.values.keys() <= {"rope_theta", "partial_rotary_factor", *MROPE_KEYS}
    return settings.choice(key, KINDS, "default" if unscaled else None)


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
        all_dim_factor=gain(all_dim),
    )


def _with_longrope(rope: Rope, settings: JsonSettings) -> Rope:
    def factors(key: str) -> tuple[float, ...]:
        listed = settings.values.get(key)
        if not isinstance(listed, list) or len(listed) != rope.pairs:
            raise settings.fault(key, f"a list of {rope.pairs} numbers, one for each pair that turns")
        return tuple(JsonSettings({key: each}, f"{settings.place}one ").positive(key) for each in listed)

    implied = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_context, 2)))
    return replace(
        rope,
        short_factors=factors("short_factor"),
        long_factors=factors("long_factor"),
        attention_factor=settings.positive("attention_factor", implied),
    )


def rope_table(rope: Rope, head_size: int, positions: int, context: int) -> NDArray[np.float32]:
    """[tables * positions][head_size / 2][cos, sin]. Pair i is element i of each half of a head.

    With dynamic RoPE, transformers takes the base from a prompt's length, and then from each new token's,
    and leaves cached keys as they are. The first table does just that for a prompt within the trained
    length. A longer prompt reads as noise unless all of it has one raised base. The second table has the
    session's, which serves any length, so that such prompts too can share cached pages.

    LongRoPE's tables have the short factors and the long ones.
    """
    places = np.arange(positions)
    if rope.tables(context) == 1:
        return rope_rows(rope, head_size, places[:, None])
    if rope.kind == "longrope":
        long = replace(rope, short_factors=rope.long_factors)
        return np.concatenate([rope_rows(each, head_size, places[:, None]) for each in (rope, long)])
    bases = (rope.bases_for(contexts)[:, None] for contexts in (places + 1, np.array([context])))
    angles = (places[:, None] * each ** -(np.arange(rope.pairs) / rope.pairs) for each in bases)
    return np.concatenate([_cos_sin(rope, head_size, each) for each in angles])


def rope_rows(rope: Rope, head_size: int, positions: NDArray[np.integer]) -> NDArray[np.float32]:
    """As in the first table, unless RoPE is dynamic. `positions` is [rows][1], or has one for each pair."""
    frequencies = rope.base ** -(np.arange(rope.pairs) / rope.pairs)
    frequencies /= rope.short_factors or 1
    frequencies[rope.pairs - rope.still_pairs :] = 0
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
    return np.full(pairs, float(rope.kind in ("linear", "proportional")))
