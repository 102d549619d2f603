"""Qwen3.5 and its successors: hybrids in which most layers have a gated delta net in place of attention.

The published checkpoints wrap the decoder, with a vision tower beside it. The `_text` forms are it alone.
"""

from __future__ import annotations

from dataclasses import replace

from ...gpu.delta_net import CONV_TAPS, DELTA_HEAD
from ..blocks.attention import AttentionConfig
from ..blocks.block import BlockConfig
from ..blocks.delta_net import DeltaNetConfig
from . import qwen
from .family import DraftLayout, Family, Layer
from .settings import QKVO, DecoderSettings

BODY = "model.language_model."
MAX_HEADS = 1024
# Some releases of transformers 5 save a fine-tuned model with these prefixes.
MISSAVED = {f"{BODY}language_model.language_model.": BODY, f"{BODY}visual.": "model.visual."}
IN_DELTA_NET = {
    **dict.fromkeys(("delta_q", "delta_k", "delta_v"), "in_proj_qkv"),
    **{f"delta_{part}": f"in_proj_{part}" for part in "zab"},
    "delta_out": "out_proj",
    "delta_norm": "norm",
    "convolution": "conv1d.weight",
    "a_log": "A_log",
    "dt_bias": "dt_bias",
}
TEXT_NAMES = replace(
    qwen.MOE_NAMES.plus(
        q_gate="self_attn.q_proj",
        shared_router="mlp.shared_expert_gate",
        **{f"shared_{role}": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
        **{role: f"linear_attn.{name}" for role, name in IN_DELTA_NET.items()},
    ),
    respelled=MISSAVED | {BODY: "model."},  # transformers saves it under the names that it was loaded from
    skipped=("mtp.", "model.mtp.", "model.visual."),  # the draft layer, and a tower that is not served
)
NAMES = replace(
    TEXT_NAMES,
    body=BODY,
    embedding=f"{BODY}embed_tokens",
    layer=f"{BODY}layers",
    final_norm=f"{BODY}norm",
    respelled=MISSAVED,
)
DRAFT = DraftLayout(
    ("mtp_num_hidden_layers", "num_mtp_layers"),
    "mtp.",
    "fc",
    "pre_fc_norm_embedding",
    "pre_fc_norm_hidden",
    "norm",
)
DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "attn_output_gate": True,
    "norm_topk_prob": True,
}
DENSE_SIZES = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_key_value_heads": 4,
}
MOE_SIZES = {"num_hidden_layers": 40, "hidden_size": 2048, "num_key_value_heads": 2}
MOE_SIZES |= {"num_experts": 256, "num_experts_per_tok": 8}
MOE_SIZES |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _attention(settings: DecoderSettings) -> AttentionConfig:
    block = settings.full_attention((*QKVO, "q_gate") * settings.flag("attention_bias"), qk_norm=True)
    if block.head_size not in (64, 128, 256):
        raise settings.json.fault("head_dim", "64 or 128 or 256 for this model_type")
    return replace(block, gated=True)


def _delta_net(settings: DecoderSettings) -> DeltaNetConfig:
    json = settings.json
    json.choice("output_gate_type", ("silu", "swish"), "silu")
    sizes = {
        "linear_key_head_dim": DELTA_HEAD,
        "linear_value_head_dim": DELTA_HEAD,
        "linear_conv_kernel_dim": CONV_TAPS,
    }
    for key, size in sizes.items():
        if json.count(key, size) != size:
            raise json.fault(key, str(size))
    values = json.count("linear_num_value_heads", 32, most=MAX_HEADS)
    if values % (keys := json.count("linear_num_key_heads", 16)):
        raise json.fault("linear_num_key_heads", f"a divisor of linear_num_value_heads, {values}")
    return DeltaNetConfig(
        hidden=settings.hidden, norm_eps=settings.norm_eps, key_heads=range(keys), value_heads=range(values)
    )


def _token_mixers(settings: DecoderSettings) -> list[BlockConfig]:
    json, interval = settings.json, settings.json.count("full_attention_interval", 4)
    kinds = settings.layer_types("linear_attention", "full_attention")
    usual = [(layer + 1) % interval == 0 for layer in range(settings.layers)]
    full = [kind == "full_attention" for kind in kinds] or usual
    if not any(full):
        key = "layer_types" if kinds else "full_attention_interval"
        raise json.fault(key, f"full attention in at least one of the {settings.layers} layers")
    attention, delta_net = _attention(settings), _delta_net(settings)
    return [attention if each else delta_net for each in full]


def _dense(settings: DecoderSettings) -> list[Layer]:
    return [(mixer, settings.mlp()) for mixer in _token_mixers(settings)]


def _moe(settings: DecoderSettings) -> list[Layer]:
    expert, shared = map(settings.mlp, ("moe_intermediate_size", "shared_expert_intermediate_size"))
    return list(zip(_token_mixers(settings), settings.moe_or_mlp(expert, shared), strict=True))


QWEN3_5_TEXT = Family(
    TEXT_NAMES,
    _dense,
    DEFAULTS | DENSE_SIZES,
    required={"attn_output_gate": True, "norm_topk_prob": True},
    zero_centred=frozenset(("attention_norm", "mlp_norm", "q_norm", "k_norm", "final_norm")),
    partial_rope=True,
    draft=DRAFT,
)
QWEN3_5_MOE_TEXT = replace(QWEN3_5_TEXT, layers=_moe, defaults=DEFAULTS | MOE_SIZES)
QWEN3_5 = replace(QWEN3_5_TEXT, names=NAMES, section="text_config", runs_tower=True)
QWEN3_5_MOE = replace(QWEN3_5_MOE_TEXT, names=NAMES, section="text_config", runs_tower=True)
