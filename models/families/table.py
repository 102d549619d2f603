"""The families, by the `model_type` of config.json."""

from . import gemma3, gemma4, glm, glm4_moe, gpt_oss, internlm, llama, phi, qwen, qwen3_5, smollm3

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_text": qwen3_5.QWEN3_5_TEXT,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE_TEXT,
    "glm": glm.GLM,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm4": glm.GLM4,
    "chatglm": glm.CHATGLM,
    "gemma3": gemma3.GEMMA3,
    "gemma3_text": gemma3.GEMMA3_TEXT,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4_TEXT,
    "gpt_oss": gpt_oss.GPT_OSS,
    "internlm": internlm.INTERNLM,
    "internlm2": internlm.INTERNLM2,
    "phi3": phi.PHI3,
    "smollm3": smollm3.SMOLLM3,
}
