"""Qwen2, which has biases on q, k and v, and Qwen3, which has QK norm."""

from __future__ import annotations

from dataclasses import replace

from . import llama
from .family import Family, Layer
from .settings import QKV, QKVO, DecoderSettings

NAMES = llama.NAMES.plus(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
MOE_NAMES = replace(
    NAMES.plus(router="mlp.gate"),
    in_expert={role: f"mlp.experts.{{}}.{role}_proj" for role in ("gate", "up", "down")},
)
DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def _windows(settings: DecoderSettings) -> list[int | None]:
    return settings.windows("use_sliding_window", lambda n: n >= settings.json.number("max_window_layers", 0))


def _qwen2(settings: DecoderSettings) -> list[Layer]:
    return [(attention, settings.mlp()) for attention in settings.attention(QKV, _windows(settings))]


def _qwen3(settings: DecoderSettings) -> list[Layer]:
    blocks = settings.attention(QKVO * settings.flag("attention_bias"), _windows(settings), qk_norm=True)
    return [(attention, settings.mlp()) for attention in blocks]


def _qwen3_moe(settings: DecoderSettings) -> list[Layer]:
    windows = settings.windows("use_sliding_window")
    attention = settings.attention(QKVO * settings.flag("attention_bias"), windows, qk_norm=True)
    return list(zip(attention, settings.moe_or_mlp(settings.mlp("moe_intermediate_size")), strict=True))


QWEN2 = Family(llama.NAMES, _qwen2, DEFAULTS | {"max_window_layers": 28})
QWEN3 = Family(NAMES, _qwen3, DEFAULTS | {"max_window_layers": 28, "head_dim": 128})
QWEN3_MOE = Family(MOE_NAMES, _qwen3_moe, DEFAULTS)
