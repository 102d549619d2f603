"""gpt-oss (OpenAI, 2025): attention with sinks, a window in alternate layers, and experts with biases."""

from __future__ import annotations

from dataclasses import replace

from ...gpu.device import Epilogue
from ..blocks.moe import MoeConfig
from . import llama, qwen
from .family import Family, Layer
from .settings import MAX_EXPERTS, QKVO, DecoderSettings

NAMES = replace(
    llama.NAMES.plus(router="mlp.router", sinks="self_attn.sinks"),
    in_expert=qwen.MOE_NAMES.in_expert,  # as quantizers save them, when they take the stacks apart
    respelled={".experts.experts.": ".experts."},
)
CLAMPED_SWIGLU = {"swiglu_limit": 7, "swiglu_alpha": 1.702}  # the kernels' constants
YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": YARN,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "torch_dtype": "bfloat16",  # the published configs name none
}


def _moe(settings: DecoderSettings) -> MoeConfig:
    json = settings.json
    for key, value in CLAMPED_SWIGLU.items():
        if json.number(key, value) != value:
            raise json.fault(key, str(value))
    count = json.count(json.spelling("num_experts", "num_local_experts"), most=MAX_EXPERTS)
    return MoeConfig(
        hidden=settings.hidden,
        norm_eps=settings.norm_eps,
        expert=replace(settings.mlp(biased=True), activation=Epilogue.CLAMPED_SWIGLU),
        count=count,
        top_k=json.count("num_experts_per_tok", most=count),
        biased_logits=True,
    )


def _layers(settings: DecoderSettings) -> list[Layer]:
    windows, moe = settings.windows(slides=lambda layer: layer % 2 == 0), _moe(settings)
    blocks = settings.attention(QKVO * settings.flag("attention_bias"), windows)
    return [(replace(attention, sinks=True), moe) for attention in blocks]


GPT_OSS = Family(NAMES, _layers, DEFAULTS, interleaved_stacks=True)
