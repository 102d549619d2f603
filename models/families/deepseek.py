"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts behind a sigmoid router."""

from __future__ import annotations

from dataclasses import replace

from ...gpu.latent_cache import LATENT, TURNED
from ..blocks.latent_attention import LatentAttentionConfig
from ..checkpoint.json_file import JsonSettings
from . import sigmoid_moe
from .family import Family, Layer
from .settings import DecoderSettings

MAX_HEADS = 1024
NAMES = sigmoid_moe.NAMES.plus(
    q_ab="self_attn.q_proj",
    q_a="self_attn.q_a_proj",
    q_a_norm="self_attn.q_a_layernorm",
    q_b="self_attn.q_b_proj",
    kv_a="self_attn.kv_a_proj_with_mqa",
    kv_a_norm="self_attn.kv_a_layernorm",
    kv_b="self_attn.kv_b_proj",
)


def _deepseek(settings: DecoderSettings) -> list[Layer]:
    json = settings.json
    for key, size in (("kv_lora_rank", LATENT), ("qk_rope_head_dim", TURNED)):
        if json.count(key, size) != size:
            raise json.fault(key, str(size))
    settings.attention()  # refuses a window
    for scaling in map(json.section, ("rope_scaling", "rope_parameters")):
        if settings.rope.kind not in ("default", "yarn") and scaling.number("mscale_all_dim", 0):
            raise scaling.fault("mscale_all_dim", f"0 with {settings.rope.kind} scaling: it belongs to yarn")
    plain, rank = _size(json, "qk_nope_head_dim", LATENT), None
    if "q_lora_rank" in json:
        rank = _size(json, "q_lora_rank", settings.hidden)
    attention = LatentAttentionConfig(
        hidden=settings.hidden,
        norm_eps=settings.norm_eps,
        heads=range(json.count("num_attention_heads", most=MAX_HEADS)),
        rope=settings.rope,
        score_scale=settings.rope.all_dim_factor**2 / (plain + TURNED) ** 0.5,
        biases=frozenset(("q_a", "kv_a", "o") * settings.flag("attention_bias")),
        query_rank=rank,
        plain_size=plain,
        value_size=_size(json, "v_head_dim", LATENT),
        adjacent_pairs=settings.flag("rope_interleave"),
    )
    return [(attention, mlp) for mlp in sigmoid_moe.mlps(settings)]


def _size(json: JsonSettings, key: str, most: int) -> int:
    if (size := json.count(key, most=most)) % 16:
        raise json.fault(key, "a multiple of 16")
    return size


DEEPSEEK_V3 = Family(
    NAMES,
    _deepseek,
    {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": TURNED,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    keys={"head_dim": "qk_rope_head_dim"},  # the part of a head that RoPE's settings are about
    draft=sigmoid_moe.DRAFT,
)
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    defaults={
        **DEEPSEEK_V3.defaults,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    },
)
