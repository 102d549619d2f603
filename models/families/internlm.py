"""InternLM and InternLM2."""

from __future__ import annotations

from . import llama
from .family import Family, Layer, Names
from .settings import QKV, QKVO, DecoderSettings

INTERNLM2_NAMES = Names(
    body="model.",
    embedding="model.tok_embeddings",
    layer="model.layers",
    in_layer={
        "attention_norm": "attention_norm",
        **dict.fromkeys(QKV, "attention.wqkv"),
        "o": "attention.wo",
        "mlp_norm": "ffn_norm",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
    },
    final_norm="model.norm",
    head="output",
)


def _layers(settings: DecoderSettings) -> list[Layer]:
    return [(attention, settings.mlp()) for attention in settings.attention(QKVO * settings.flag("bias"))]


INTERNLM = Family(llama.NAMES, _layers, {"bias": True, "rotary": {"type": "dynamic"}})
INTERNLM2 = Family(INTERNLM2_NAMES, _layers, {"bias": True}, qkv_by_kv_head=True)
