"""GLM-4, as transformers names it and as its authors first published it. RoPE turns half of each head."""

from __future__ import annotations

from dataclasses import replace

from . import llama
from .family import Family, Layer, Names
from .settings import QKV, QKVO, DecoderSettings

CHATGLM_NAMES = Names(
    body="transformer.",
    embedding="transformer.embedding.word_embeddings",
    layer="transformer.encoder.layers",
    in_layer={
        "attention_norm": "input_layernorm",
        **dict.fromkeys(QKV, "self_attention.query_key_value"),
        "o": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        **dict.fromkeys(("gate", "up"), "mlp.dense_h_to_4h"),
        "down": "mlp.dense_4h_to_h",
    },
    final_norm="transformer.encoder.final_layernorm",
    head="transformer.output_layer",
)


def _glm(settings: DecoderSettings) -> list[Layer]:
    blocks = settings.attention(QKV * settings.flag("attention_bias"))
    return [(attention, settings.mlp()) for attention in blocks]


def _glm4(settings: DecoderSettings) -> list[Layer]:
    """GLM-4-0414."""
    return [settings.sandwiched(*layer) for layer in _glm(settings)]


def _chatglm(settings: DecoderSettings) -> list[Layer]:
    biased = settings.flag("add_bias_linear")
    blocks = settings.attention(QKV * settings.flag("add_qkv_bias") + QKVO * biased)
    return [(attention, settings.mlp(biased=biased)) for attention in blocks]


GLM = Family(
    llama.NAMES.plus(gate="mlp.gate_up_proj", up="mlp.gate_up_proj"),
    _glm,
    {
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-7,
        "head_dim": 128,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
    partial_rope=True,
    adjacent_pairs=True,
)
GLM4 = replace(
    GLM,
    names=GLM.names.plus(
        attention_output_norm="post_self_attn_layernorm", mlp_output_norm="post_mlp_layernorm"
    ),
    layers=_glm4,
    defaults={**GLM.defaults, "num_key_value_heads": 2, "eos_token_id": [151329, 151336, 151338]},
)
CHATGLM = Family(
    CHATGLM_NAMES,
    _chatglm,
    {"layernorm_epsilon": 1e-5, "partial_rotary_factor": 0.5, "rmsnorm": True, "post_layer_norm": True},
    keys={
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "head_dim": "kv_channels",
        "num_key_value_heads": "multi_query_group_num",
        "vocab_size": "padded_vocab_size",
        "rms_norm_eps": "layernorm_epsilon",
        "max_position_embeddings": "seq_length",
    },
    required={
        "rmsnorm": True,
        "post_layer_norm": True,
        "multi_query_attention": True,
        "apply_residual_connection_post_layernorm": False,
        "quantization_bit": False,
        "pre_seq_len": False,
    },
    partial_rope=True,
    adjacent_pairs=True,
)
