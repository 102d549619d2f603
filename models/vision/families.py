"""What sets one family of vision models apart from another: where its parts are stored, and its options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..families.family import Names
from ..families.settings import QKV

LANGUAGE_FAMILIES = ("llama", "qwen2", "internlm2")
Colour = tuple[float, float, float]


@dataclass(frozen=True, slots=True)
class TowerNames:
    """The names in a vision transformer. It has a class token, gains or a final norm if it names them."""

    patches: str  # a module
    positions: str  # a tensor
    in_layer: Mapping[str, str]  # modules, by role. Roles that name the same one are fused in it.
    gains: Mapping[str, str] = field(default_factory=dict)  # tensors that scale a role's outputs
    class_token: str | None = None
    final_norm: str | None = None
    layers: str = "encoder.layers"


@dataclass(frozen=True, slots=True)
class VisionFamily:
    tower: TowerNames
    tower_prefix: str
    connector_prefix: str
    body: str | None  # in place of the language model's `model.`, unless its family has the right names
    head_prefix: str
    language_key: str | None  # the section of config.json for the language model, unless that is all of it
    language_defaults: Mapping[str, Any]
    tower_defaults: Mapping[str, Any]
    mean: Colour = (0.5, 0.5, 0.5)
    deviation: Colour = (0.5, 0.5, 0.5)

    def in_layer(self, layer: int, name: str = "") -> str:
        return f"{self.tower_prefix}{self.tower.layers}.{layer}.{name}"

    def language_names(self, names: Names) -> Names:
        """From those that the language model has on its own."""
        if self.body is None:
            return names
        inside = {key: getattr(names, key) for key in ("body", "embedding", "layer", "final_norm")}
        moved: dict[str, Any] = {k: self.body + name.removeprefix(names.body) for k, name in inside.items()}
        return replace(names, head=self.head_prefix + names.head, **moved)


INTERN_VIT = TowerNames(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    class_token="embeddings.class_embedding",
    in_layer={
        "attention_norm": "norm1",
        **dict.fromkeys(QKV, "attn.qkv"),
        "q_norm": "attn.q_norm",
        "k_norm": "attn.k_norm",
        "o": "attn.proj",
        "mlp_norm": "norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
    gains={"o": "ls1", "down": "ls2"},
)
SIGLIP = TowerNames(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding.weight",
    in_layer={
        "attention_norm": "layer_norm1",
        **{role: f"self_attn.{role}_proj" for role in QKV},
        "o": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
    final_norm="post_layernorm",
)
QWEN_VIT = TowerNames(
    patches="patch_embed.proj",
    positions="pos_embed.weight",
    in_layer={
        "attention_norm": "norm1",
        **dict.fromkeys(QKV, "attn.qkv"),
        "o": "attn.proj",
        "mlp_norm": "norm2",
        "up": "mlp.linear_fc1",
        "down": "mlp.linear_fc2",
    },
    final_norm="merger.norm",
    layers="blocks",
)

# transformers leaves out of a section whatever equals its default.
_LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "intermediate_size": 3072, "num_hidden_layers": 12}
_QWEN_VIT = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}

VISION_FAMILIES = {  # by `model_type`
    "internvl_chat": VisionFamily(
        INTERN_VIT,
        tower_prefix="vision_model.",
        connector_prefix="mlp1.",
        body="language_model.model.",
        head_prefix="language_model.",
        language_key="llm_config",
        language_defaults={},
        tower_defaults={"hidden_act": "gelu"},
        mean=(0.485, 0.456, 0.406),
        deviation=(0.229, 0.224, 0.225),
    ),
    "minicpmv": VisionFamily(
        SIGLIP,
        tower_prefix="vpm.",
        connector_prefix="resampler.",
        body="llm.model.",
        head_prefix="llm.",
        language_key=None,
        language_defaults=_LLAMA,
        tower_defaults=_SIGLIP | {"hidden_size": 768, "num_attention_heads": 12},
    ),
    "idefics3": VisionFamily(
        SIGLIP,
        tower_prefix="model.vision_model.",
        connector_prefix="model.connector.",
        body="model.text_model.",
        head_prefix="",
        language_key="text_config",
        language_defaults=_LLAMA,
        tower_defaults=_SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16},
    ),
    "qwen3_5": VisionFamily(  # and `qwen3_5_moe`
        QWEN_VIT,
        tower_prefix="model.visual.",
        connector_prefix="model.visual.merger.",
        body=None,
        head_prefix="",
        language_key="text_config",
        language_defaults={},
        tower_defaults=_QWEN_VIT,
    ),
}
