"""Phi-3 to Phi-4: Mistral with fused projections, and RoPE that may be partial and may be LongRoPE."""

from __future__ import annotations

from . import llama
from .family import Family
from .settings import QKV

PHI3 = Family(
    llama.NAMES.plus(
        **dict.fromkeys(QKV, "self_attn.qkv_proj"), **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")
    ),
    llama.MISTRAL.layers,
    {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 32000,
    },
    partial_rope=True,
)
