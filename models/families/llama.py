"""Llama, whose names most other families keep, and Mistral and Mixtral."""

from __future__ import annotations

from dataclasses import replace

from .family import Family, Layer, Names
from .settings import QKVO, DecoderSettings

NAMES = Names(
    body="model.",
    embedding="model.embed_tokens",
    layer="model.layers",
    in_layer={
        "attention_norm": "input_layernorm",
        **{role: f"self_attn.{role}_proj" for role in QKVO},
        "mlp_norm": "post_attention_layernorm",
        **{role: f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    },
    final_norm="model.norm",
    head="lm_head",
)
MIXTRAL_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
MIXTRAL_NAMES = replace(
    NAMES.plus(router="block_sparse_moe.gate"),
    in_expert={role: f"block_sparse_moe.experts.{{}}.{name}" for role, name in MIXTRAL_MATRICES.items()},
    respelled={".mlp.": ".block_sparse_moe."},
)


def _llama(settings: DecoderSettings) -> list[Layer]:
    mlp = settings.mlp(biased=settings.flag("mlp_bias"))
    return [(attention, mlp) for attention in settings.attention(QKVO * settings.flag("attention_bias"))]


def _mistral(settings: DecoderSettings) -> list[Layer]:
    return [(attention, settings.mlp()) for attention in settings.attention(windows=settings.windows())]


def _mixtral(settings: DecoderSettings) -> list[Layer]:
    attention = settings.attention(windows=settings.windows())
    return list(zip(attention, settings.moe_or_mlp(settings.mlp()), strict=True))


LLAMA = Family(NAMES, _llama)
MISTRAL = Family(NAMES, _mistral, {"max_position_embeddings": 131072, "sliding_window": 4096})
MIXTRAL = Family(
    MIXTRAL_NAMES,
    _mixtral,
    {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "norm_topk_prob": True},
    required={"norm_topk_prob": True},
)
