"""Gemma 4: Gemma 3's layer, with larger heads where there is no window, and a scalar after each layer.

26B-A4B has experts beside each MLP. E2B and E4B have per-layer embeddings, and their last layers share KV.
"""

from __future__ import annotations

from dataclasses import replace

from ...gpu.norm import MAX_SANDWICH_WIDTH
from ..blocks.attention import HEAD_SIZES, AttentionConfig
from ..blocks.block import BlockConfig
from ..blocks.branches import BranchesConfig
from ..blocks.moe import MoeConfig
from ..blocks.per_layer import PerLayerConfig
from ..checkpoint.json_file import JsonSettings
from . import gemma3
from .family import Layer
from .gemma3 import FULL, SLIDING
from .settings import MAX_EXPERTS, DecoderSettings

MLP = ("gate", "up", "down")
NAMES = replace(
    gemma3.NAMES.plus(
        layer_scalar="layer_scalar",
        **{f"dense_{role}": f"mlp.{role}_proj" for role in MLP},
        dense_branch_norm="post_feedforward_layernorm_1",
        experts_norm="pre_feedforward_layernorm_2",
        experts_branch_norm="post_feedforward_layernorm_2",
        router="router.proj",
        router_scale="router.scale",
        expert_scales="router.per_expert_scale",
        per_layer_gate="per_layer_input_gate",
        per_layer_out="per_layer_projection",
        per_layer_norm="post_per_layer_input_norm",
    ),
    in_expert={role: f"experts.{{}}.{role}_proj" for role in MLP},
    respelled={".moe.experts.": ".experts."},  # as some quantizers save them
    per_layer=("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"),
)
TOWERS = ("vision_tower", "embed_vision", "audio_tower", "embed_audio")
DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _heads(settings: DecoderSettings, layer: int, kind: str) -> tuple[int, int]:
    """A layer's head size and KV heads. transformers writes them in `per_layer_config`, by layer number."""
    json, size_key, kv_key = settings.json, "head_dim", "num_key_value_heads"
    if "per_layer_config" in json:
        listed = json.section("per_layer_config")
        own = [key for key in listed.values if key.lstrip("0") == str(layer).lstrip("0")]
        json = listed.section(own[0]) if own else JsonSettings({}, json.place)
        for key in json.values.keys() - {size_key, kv_key}:
            raise json.fault(key, f"only {size_key} and {kv_key} for a layer")
    elif kind == FULL:
        size_key = "global_head_dim"
        kv_key = "num_global_key_value_heads" if settings.flag("attention_k_eq_v") else kv_key
    size = json.count(size_key, settings.head_size if size_key == "head_dim" else 512)
    if size not in HEAD_SIZES:
        raise json.fault(size_key, " or ".join(map(str, HEAD_SIZES)))
    if settings.heads % (kv_heads := json.count(kv_key, settings.kv_heads)):
        raise json.fault(kv_key, f"a divisor of num_attention_heads, {settings.heads}")
    return size, kv_heads


def _attention(settings: DecoderSettings) -> list[AttentionConfig]:
    json, key = settings.json, "num_kv_shared_layers"
    if json.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise json.fault("use_bidirectional_attention", 'null or "vision"')
    if "rope_parameters" not in json:
        raise json.fault("rope_parameters", f"an object for each of {FULL} and {SLIDING}")
    owners = settings.layers - (json.count(key, most=settings.layers) if json.number(key, 0) else 0)
    blocks, latest = [], dict[str, AttentionConfig]()
    for layer, kind in enumerate([*gemma3.layer_types(settings, 6)[:-1], FULL]):  # as transformers ends it
        size, kv_heads = _heads(settings, layer, kind)
        block = replace(gemma3.attention(settings, kind, size, scale=1.0), kv_heads=range(kv_heads))
        if layer < owners:
            latest[kind], k_is_v = block, kind == FULL and settings.flag("attention_k_eq_v")
            blocks.append(replace(block, value_norm=True, k_is_v=k_is_v))
        elif latest.get(kind) == block:
            blocks.append(replace(block, shares_kv=True))
        else:
            raise json.fault(key, f"an earlier {kind} layer with the same heads, for layer {layer} to share")
    return blocks


def _mlp(settings: DecoderSettings, shares_kv: bool) -> BlockConfig:
    json, mlp = settings.json, settings.mlp()
    if shares_kv and settings.flag("use_double_wide_mlp"):
        mlp = replace(mlp, channels=range(2 * len(mlp.channels)))
    if not settings.flag("enable_moe_block"):
        return mlp
    count, hidden, eps = json.count("num_experts", most=MAX_EXPERTS), settings.hidden, settings.norm_eps
    expert = settings.mlp(json.spelling("moe_intermediate_size", "expert_intermediate_size"))
    top_k = json.count("top_k_experts", most=count)
    moe = MoeConfig(hidden=hidden, norm_eps=eps, expert=expert, count=count, top_k=top_k, learnt_scales=True)
    return BranchesConfig(hidden=hidden, norm_eps=eps, mlp=mlp, moe=moe)


def _per_layer(settings: DecoderSettings, layer: int) -> list[BlockConfig]:
    json, key = settings.json, "hidden_size_per_layer_input"
    if not json.number(key, 256):
        return []
    if (width := json.count(key, 256, most=MAX_SANDWICH_WIDTH)) % 8:
        raise json.fault(key, "a multiple of 8")
    if json.count("vocab_size_per_layer_input", 262144) != settings.vocab_size:
        raise json.fault("vocab_size_per_layer_input", f"vocab_size, {settings.vocab_size}")
    hidden, eps, layers = settings.hidden, settings.norm_eps, settings.layers
    block = PerLayerConfig(hidden=hidden, norm_eps=eps, width=width, layer=layer, layers=layers)
    return [replace(block, output_norm="per_layer_norm")]


def _gemma4(settings: DecoderSettings) -> list[Layer]:
    layers: list[Layer] = []
    for index, attention in enumerate(_attention(settings)):
        blocks = [*settings.sandwiched(attention, _mlp(settings, attention.shares_kv))]
        blocks += _per_layer(settings, index)
        layers.append((*blocks[:-1], replace(blocks[-1], scales_residual=True)))
    return layers


GEMMA4_TEXT = replace(
    gemma3.GEMMA3_TEXT,
    names=NAMES,
    layers=_gemma4,
    defaults={**DEFAULTS, "rope_parameters": ROPE},
    required={},
    zero_centred=frozenset(),
)
GEMMA4 = replace(
    GEMMA4_TEXT, names=NAMES.wrapped("model.language_model.", "lm_head", TOWERS), section="text_config"
)
