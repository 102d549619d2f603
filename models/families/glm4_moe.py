"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary attention. RoPE turns the first half of each head."""

from __future__ import annotations

from . import sigmoid_moe
from .family import Family, Layer
from .settings import QKV, DecoderSettings

NAMES = sigmoid_moe.NAMES.plus(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}


def _layers(settings: DecoderSettings) -> list[Layer]:
    biases = QKV * settings.flag("attention_bias")
    attention = settings.attention(biases, qk_norm=settings.flag("use_qk_norm"))
    return list(zip(attention, sigmoid_moe.mlps(settings), strict=True))


GLM4_MOE = Family(NAMES, _layers, DEFAULTS, draft=sigmoid_moe.DRAFT, partial_rope=True)
