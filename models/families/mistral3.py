"""Ministral 3, and the wrapper that puts it or Mistral beside a vision tower (Mistral Small 3.1)."""

from __future__ import annotations

from dataclasses import replace

from . import llama
from .family import Family, Layer
from .settings import DecoderSettings


def _ministral3(settings: DecoderSettings) -> list[Layer]:
    """Mistral, whose queries grow with the logarithm of the position, as Llama 4's do."""
    json = settings.json
    rope = json.section(json.spelling("rope_scaling", "rope_parameters"))
    beta = rope.number("llama_4_scaling_beta", 0)
    span = rope.count("original_max_position_embeddings", settings.rope.original_context) if beta else 1
    blocks = settings.attention(windows=settings.windows())
    return [(replace(each, position_beta=beta, position_span=span), settings.mlp()) for each in blocks]


MINISTRAL3 = Family(
    llama.NAMES,
    _ministral3,
    {
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    },
)
MISTRAL3 = Family(
    llama.NAMES.wrapped(
        "language_model.model.", "language_model.lm_head", ("vision_tower", "multi_modal_projector")
    ),
    _ministral3,
    {"tie_word_embeddings": True},
    section="text_config",
    wraps=("mistral", "ministral3"),
)
