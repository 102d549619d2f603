"""DeepSeek-V3's mixture of experts (DeepSeek-AI, 2024), which GLM-4.5 and Kimi K2 share."""

from __future__ import annotations

from dataclasses import replace

from ...gpu.routing import MAX_GROUPS, Router
from ..blocks.mlp import GatedMlpConfig
from ..blocks.moe import MoeConfig
from . import llama, qwen
from .family import DraftLayout
from .settings import MAX_EXPERTS, DecoderSettings

NAMES = replace(
    llama.NAMES.plus(
        router="mlp.gate",
        router_bias="mlp.gate.e_score_correction_bias",
        **{f"shared_{role}": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")},
    ),
    in_expert=qwen.MOE_NAMES.in_expert,
)
DRAFT = DraftLayout(
    ("num_nextn_predict_layers", "num_mtp_layers"), None, "eh_proj", "enorm", "hnorm", "shared_head.norm"
)


def mlps(settings: DecoderSettings) -> list[MoeConfig | GatedMlpConfig]:
    """For each layer: a plain MLP in the first few, and then experts."""
    json, layers = settings.json, settings.layers
    if json.count("moe_layer_freq", 1) != 1:
        raise json.fault("moe_layer_freq", "1")
    usual = ["dense" if n < json.number("first_k_dense_replace", 1) else "sparse" for n in range(layers)]
    kinds = json.values.get("mlp_layer_types") or usual
    if (
        not isinstance(kinds, list)
        or len(kinds) != layers
        or any(k not in ("dense", "sparse") for k in kinds)
    ):
        raise json.fault("mlp_layer_types", f"a list of dense or sparse for each of {layers} layers")
    moe = _moe(settings)
    return [moe if kind == "sparse" else settings.mlp() for kind in kinds]


def _moe(settings: DecoderSettings) -> MoeConfig:
    json, expert = settings.json, settings.mlp("moe_intermediate_size")
    json.choice("scoring_func", ("sigmoid",), "sigmoid")
    json.choice("topk_method", ("noaux_tc",), "noaux_tc")
    count = json.count(json.spelling("num_local_experts", "n_routed_experts"), most=MAX_EXPERTS - 1)
    groups = json.count("n_group", 1, most=MAX_GROUPS)
    if groups > 1 and (count % groups or count == groups):
        raise json.fault("n_group", f"a number that divides the {count} experts into groups of two or more")
    top_groups = json.count("topk_group", 1, most=groups)
    shared = json.count("n_shared_experts", most=count) if json.number("n_shared_experts", 0) else 0
    return MoeConfig(
        hidden=settings.hidden,
        norm_eps=settings.norm_eps,
        expert=expert,
        count=count,
        top_k=json.count("num_experts_per_tok", most=count // groups * top_groups),
        router=Router(
            normalise=json.flag("norm_topk_prob", True),
            sigmoid=True,
            groups=groups,
            top_groups=top_groups,
            scale=json.positive("routed_scaling_factor", 1),
        ),
        shared=replace(expert, channels=range(shared * len(expert.channels))) if shared else None,
    )
