"""What sets one family of decoders apart from another: the names of its tensors, and its options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

QKV, ATTENTION, MLP = ("q", "k", "v"), ("q", "k", "v", "o"), ("gate", "up", "down")
# transformers 5 keeps a layer's experts in two tensors of [experts][outputs][inputs], with gate's rows first.
STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


@dataclass(frozen=True, slots=True)
class Names:
    """Module names, to which a checkpoint adds `.weight`, `.bias`, `.qweight` and so on.

    Roles that name the same module are fused in it. A family has a router or head norms if it names them.
    """

    body: str  # what every name but the head's starts with
    embedding: str
    layer: str
    in_layer: Mapping[str, str]  # by role: a field of LayerWeights
    final_norm: str
    head: str
    in_expert: Mapping[str, str] = field(default_factory=dict)  # {} stands for the expert's number
    respelled: Mapping[str, str] = field(default_factory=dict)  # transformers 5's part of a name: ours

    def of(self, layer: int, role: str, expert: int | None = None) -> str:
        module = self.in_layer[role] if expert is None else self.in_expert[role].format(expert)
        return f"{self.layer}.{layer}.{module}"

    def stack(self, layer: int, name: str) -> str:
        """The tensor that a key of STACKS names. It stands where the experts' numbers would."""
        return f"{self.layer}.{layer}.{self.in_expert['down'].partition('{}')[0]}{name}"

    def plus(self, **roles: str) -> Names:
        return replace(self, in_layer={**self.in_layer, **roles})


@dataclass(frozen=True, slots=True)
class Family:
    names: Names
    defaults: Mapping[str, Any]  # for keys that config.json leaves out, where they are not Llama's
    keys: Mapping[str, str] = field(default_factory=dict)  # its spellings of Llama's keys
    required: Mapping[str, bool] = field(default_factory=dict)  # switches whose other side we do not run
    biases: tuple[str, ...] = ()  # roles that always have one
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # config key: roles
    windowed: bool = False  # it knows `sliding_window`
    window_switch: str | None = None  # the config key without which `sliding_window` means nothing
    adjacent_pairs: bool = False  # RoPE turns elements 2i and 2i + 1, and may leave the end of a head alone
    qkv_by_kv_head: bool = False  # fused rows go q..q k v for each KV head, not all q, all k, all v

    def key(self, llama_key: str) -> str:
        return self.keys.get(llama_key, llama_key)


LLAMA = Names(
    body="model.",
    embedding="model.embed_tokens",
    layer="model.layers",
    in_layer={
        "attention_norm": "input_layernorm",
        **{role: f"self_attn.{role}_proj" for role in ATTENTION},
        "mlp_norm": "post_attention_layernorm",
        **{role: f"mlp.{role}_proj" for role in MLP},
    },
    final_norm="model.norm",
    head="lm_head",
)
QWEN3 = LLAMA.plus(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
QWEN3_MOE = replace(
    QWEN3.plus(router="mlp.gate"), in_expert={role: f"mlp.experts.{{}}.{role}_proj" for role in MLP}
)
MIXTRAL = replace(
    LLAMA.plus(router="block_sparse_moe.gate"),
    in_expert={role: f"block_sparse_moe.experts.{{}}.w{n}" for role, n in zip(MLP, (1, 3, 2), strict=True)},
    respelled={".mlp.": ".block_sparse_moe."},
)
INTERNLM2 = Names(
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
CHATGLM = Names(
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

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}

FAMILIES = {  # by `model_type`
    "llama": Family(LLAMA, {}, bias_switches={"attention_bias": ATTENTION, "mlp_bias": MLP}),
    "mistral": Family(LLAMA, {"max_position_embeddings": 131072, "sliding_window": 4096}, windowed=True),
    "mixtral": Family(
        MIXTRAL,
        {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "norm_topk_prob": True},
        required={"norm_topk_prob": True},
        windowed=True,
    ),
    "qwen2": Family(
        LLAMA,
        _QWEN | {"max_window_layers": 28},
        biases=QKV,
        windowed=True,
        window_switch="use_sliding_window",
    ),
    "qwen3": Family(
        QWEN3,
        _QWEN | {"max_window_layers": 28, "head_dim": 128},
        bias_switches={"attention_bias": ATTENTION},
        windowed=True,
        window_switch="use_sliding_window",
    ),
    "qwen3_moe": Family(
        QWEN3_MOE,
        _QWEN,
        keys={"intermediate_size": "moe_intermediate_size"},
        bias_switches={"attention_bias": ATTENTION},
        windowed=True,
        window_switch="use_sliding_window",
    ),
    "glm": Family(
        LLAMA.plus(gate="mlp.gate_up_proj", up="mlp.gate_up_proj"),
        {
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1.5625e-7,
            "head_dim": 128,
            "attention_bias": True,
            "partial_rotary_factor": 0.5,
        },
        bias_switches={"attention_bias": QKV},
        adjacent_pairs=True,
    ),
    "chatglm": Family(
        CHATGLM,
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
        bias_switches={"add_qkv_bias": QKV, "add_bias_linear": ATTENTION + MLP},
        adjacent_pairs=True,
    ),
    "internlm": Family(
        LLAMA, {"bias": True, "rotary": {"type": "dynamic"}}, bias_switches={"bias": ATTENTION}
    ),
    "internlm2": Family(INTERNLM2, {"bias": True}, bias_switches={"bias": ATTENTION}, qkv_by_kv_head=True),
}
