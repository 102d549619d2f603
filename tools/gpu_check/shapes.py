"""The synthetic models of the GPU check, and the builds that a GPU can run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...gpu.cuda.kernel import BFLOAT16
from ...gpu.device import Epilogue
from ...gpu.driver import BFLOAT16_ARCH, Card
from ...gpu.formats import WEIGHT_FORMATS
from ...gpu.formats.base import WeightFormat
from ...gpu.routing import Router
from ...models.blocks.mlp import GatedMlpConfig
from ...models.blocks.moe import MoeConfig
from ...models.config import ModelConfig
from ..dev.synthetic.decoder import write_checkpoint
from ..dev.synthetic.formats import FORMATS
from .check import Target

HALF_TYPES = (np.dtype(np.float16), BFLOAT16)
QUANTIZED_INPUT_FORMATS = [format for format in WEIGHT_FORMATS if format.quantizes_input]


def half_types(card: Card) -> tuple[np.dtype[Any], ...]:
    return HALF_TYPES if card.arch >= BFLOAT16_ARCH else HALF_TYPES[:1]


def older_archs(card: Card) -> list[int]:
    """The older architectures with their own code paths that this GPU can also run."""
    return [arch for arch in (75, 70) if arch < card.arch and card.can_run(arch)]


LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
LLAMA_3_1B = LLAMA_3_8B | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 8192,
}
QWEN3_6_27B = {  # two of its 64 layers, one of each kind, and a tiny vocabulary
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "head_dim": 256,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 320,
}
# Small enough to emulate, and large enough to split K and to sample in two slices.
STAND_IN = {"intermediate_size": 1024, "vocab_size": 4200}
# The hidden size, an expert's intermediate size, the number of experts, top-k, and the family of its router.
MIXTURES = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8, "mixtral"),
    "Mixtral-8x7B": (4096, 14336, 8, 2, "mixtral"),
    "gpt-oss-20b": (2880, 2880, 32, 4, "gpt_oss"),
    "an eighth of DeepSeek-V3's": (7168, 256, 256, 8, "glm4_moe"),
}


def large_model(target: Target, format: WeightFormat | None = None) -> Path:
    """The config and a tokenizer of Llama-3-8B AWQ, or of its stand-in on the emulator, with no weights."""
    settings = {"quantization_config": FORMATS[format.name]} if format else {}
    name = f"large-{format.name}" if format else "large"
    return _without_weights(target, name, (LLAMA_3_8B if target.on_gpu else STAND_IN) | settings)


def long_model(target: Target) -> Path:
    """The same, with the context of Llama 3.1."""
    sizes = LLAMA_3_8B if target.on_gpu else STAND_IN
    return _without_weights(target, "long", sizes | {"max_position_embeddings": 131072})


def draft_model(target: Target) -> Path:
    """For the large model: Llama-3.2-1B, in 4 bits."""
    sizes = LLAMA_3_1B if target.on_gpu else STAND_IN | {"num_hidden_layers": 1, "intermediate_size": 256}
    return _without_weights(target, "draft", sizes | {"tie_word_embeddings": True})


def large_mixture(target: Target) -> Path:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    stand_in = {"model_type": "qwen3_moe", "head_dim": 64, "vocab_size": 320, **experts}
    return _without_weights(target, "mixture", QWEN3_30B_A3B if target.on_gpu else stand_in)


def large_hybrid(target: Target) -> Path:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_attention_heads": 4}
    stand_in = sizes | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    return _without_weights(target, "hybrid", QWEN3_6_27B | ({} if target.on_gpu else stand_in))


def _without_weights(target: Target, name: str, settings: Mapping[str, Any]) -> Path:
    if not (folder := target.scratch / name).exists():
        draft = write_checkpoint(target.new_folder(), group_size=128, vocab_size=settings["vocab_size"])
        config = draft / "config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), **settings}))
        (draft / "model.safetensors").unlink()
        draft.rename(folder)
    return folder


def mixtures(config: ModelConfig, on_gpu: bool) -> dict[str, ModelConfig]:
    """The large model with the MoE block of each published model, or with a small one on the emulator."""
    found = MIXTURES if on_gpu else {"stand-in": (128, 64, 5, 2, "mixtral")}
    return {name: _with_experts(config, *sizes) for name, sizes in found.items()}


def _with_experts(
    config: ModelConfig, hidden: int, width: int, count: int, top_k: int, family: str
) -> ModelConfig:
    expert = GatedMlpConfig(hidden=hidden, norm_eps=config.norm_eps, channels=range(width))
    moe = MoeConfig(hidden=hidden, norm_eps=config.norm_eps, expert=expert, count=count, top_k=top_k)
    if family == "gpt_oss":
        moe = replace(moe, expert=replace(expert, biased=True, activation=Epilogue.CLAMPED_SWIGLU))
    elif family == "glm4_moe":
        moe = replace(moe, shared=expert, router=Router(sigmoid=True, groups=8, top_groups=4, scale=2.5))
    layer = (replace(config.attention_blocks[0], hidden=hidden), moe)
    return replace(config, family=family, hidden=hidden, layers=(layer,))
