"""The sizes of published models, as settings of a config.json."""

GEMMA_4 = {
    **{"model_type": "gemma4_text", "vocab_size": 262144, "max_position_embeddings": 262144},
    **{"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "sliding_window": 1024},
    **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "tie_word_embeddings": True},
}
GEMMA_4_31B = GEMMA_4 | {
    **{"num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504},
    **{"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4},
}
GEMMA_4_26B_A4B = GEMMA_4 | {
    **{"num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
    **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64},  # 128 divides neither MLP
}
GPT_OSS_20B = {
    **{"model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    **{"num_local_experts": 32, "num_experts_per_tok": 4},
    **{"vocab_size": 201088, "max_position_embeddings": 131072},
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
GLM_4_7_FLASH = {
    **{"model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048},
    **{"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    **{"intermediate_size": 10240, "vocab_size": 154880, "max_position_embeddings": 202752},
}
