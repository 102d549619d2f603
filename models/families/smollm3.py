"""SmolLM3: Llama, but every few layers one has no position embedding (NoPE; Kazemnejad et al., 2023)."""

from __future__ import annotations

from dataclasses import replace

from . import llama
from .family import Family, Layer
from .settings import QKVO, DecoderSettings


def _layers(settings: DecoderSettings) -> list[Layer]:
    json, interval = settings.json, settings.json.count("no_rope_layer_interval", 4)
    usual = [(layer + 1) % interval > 0 for layer in range(settings.layers)]
    has_rope = json.values.get("no_rope_layers") or usual  # despite the name, 1 means RoPE
    if not isinstance(has_rope, list) or len(has_rope) < len(usual) or any(n not in (0, 1) for n in has_rope):
        raise json.fault("no_rope_layers", f"a list of 0 or 1 for each of {settings.layers} layers")
    windows = settings.windows("use_sliding_window", lambda layer: not has_rope[layer])
    blocks = settings.attention(QKVO * settings.flag("attention_bias"), windows)
    nope = replace(settings.rope, pairs=0, attention_factor=1.0)
    mlp = settings.mlp(biased=settings.flag("mlp_bias"))
    return [(block if has_rope[n] else replace(block, rope=nope), mlp) for n, block in enumerate(blocks)]


SMOLLM3 = Family(
    llama.NAMES,
    _layers,
    {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
