"""The checkpoints under `golden/` of NYBBLE_FIXTURES."""

CASES = [
    "chatglm",
    "glm",
    "internlm",
    "internlm2",
    "llama3_rope_tied_bf16",
    "llama_awq_g64",
    "llama_ct_w4a16",
    "llama_ct_w8a8",
    "llama_gptq_asym",
    "llama_gqa_odd_vocab_sharded",
    "llama_mha",
    "mistral_sliding_window",
    "qwen2",
    "qwen2_awq_g128_odd_groups",
    "qwen2_gptq_sym",
    "qwen2_yarn",
    "qwen3",
    "qwen3_moe",
    "smollm3",
]
