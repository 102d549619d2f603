"""Gemma 3: a norm on each block's output, GeGLU, a scaled embedding, and a window in most layers."""

from __future__ import annotations

from dataclasses import replace

from ...gpu.device import Epilogue
from ..blocks.attention import AttentionConfig
from ..rope import read_layer_rope
from . import qwen
from .family import Family, Layer
from .settings import QKVO, DecoderSettings

FULL, SLIDING = "full_attention", "sliding_attention"
NAMES = qwen.NAMES.plus(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}


def layer_types(settings: DecoderSettings, period: int) -> list[str]:
    usual = [SLIDING if (layer + 1) % period else FULL for layer in range(settings.layers)]
    return list(settings.layer_types(FULL, SLIDING)) or usual


def attention(settings: DecoderSettings, kind: str, head_size: int, scale: float) -> AttentionConfig:
    return replace(
        settings.full_attention(QKVO * settings.flag("attention_bias"), qk_norm=True),
        head_size=head_size,
        rope=read_layer_rope(settings.json, kind, settings.context, head_size),
        window=settings.json.count("sliding_window") if kind == SLIDING else None,
        score_scale=scale,
    )


def _gemma3(settings: DecoderSettings) -> list[Layer]:
    kinds = layer_types(settings, settings.json.count("sliding_window_pattern", 6))
    scale = settings.json.positive("query_pre_attn_scalar", 256) ** -0.5
    blocks = [attention(settings, kind, settings.head_size, scale) for kind in kinds]
    return [settings.sandwiched(block, settings.mlp()) for block in blocks]


GEMMA3_TEXT = Family(
    NAMES,
    _gemma3,
    DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096, "rope_theta": 1e6},
    keys={"hidden_act": "hidden_activation"},
    required={"attn_logit_softcapping": False, "use_bidirectional_attention": False},
    zero_centred=frozenset(role for role in (*NAMES.in_layer, "final_norm") if role.endswith("_norm")),
    activation=Epilogue.GEGLU,
    scaled_embedding=True,
    softcap=True,
    needs_range=True,
    rope_by_layer=True,
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    names=NAMES.wrapped(
        "language_model.model.", "language_model.lm_head", ("vision_tower", "multi_modal_projector")
    ),
    section="text_config",
)
