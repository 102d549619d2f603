"""What sets one family of decoders apart from another: the names of its tensors, and its options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Names:
    """Module names, to which a checkpoint adds `.weight`, `.bias`, `.qweight` and so on."""

    body: str  # what every name but the head's starts with
    embedding: str
    layer: str
    in_layer: Mapping[str, str]  # by role: a field of LayerWeights
    final_norm: str
    head: str

    def of(self, layer: int, role: str) -> str:
        return f"{self.layer}.{layer}.{self.in_layer[role]}"


@dataclass(frozen=True, slots=True)
class Family:
    names: Names
    default_context: int
    biases: tuple[str, ...] = ()  # roles that always have one
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # config key: roles
    window_switch: str | None = None  # the config key without which `sliding_window` means nothing


LLAMA_NAMES = Names(
    body="model.",
    embedding="model.embed_tokens",
    layer="model.layers",
    in_layer={
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "o": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    final_norm="model.norm",
    head="lm_head",
)

FAMILIES = {  # by `model_type`
    "llama": Family(
        LLAMA_NAMES,
        default_context=2048,
        bias_switches={"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")},
    ),
    "qwen2": Family(
        LLAMA_NAMES, default_context=32768, biases=("q", "k", "v"), window_switch="use_sliding_window"
    ),
}
