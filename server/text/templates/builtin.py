"""The chat formats of families whose checkpoints may not state theirs, or the token that ends a turn."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .lmdeploy import BUILT_IN, Markers


@dataclass(frozen=True, slots=True)
class BuiltInTemplate:
    source: str  # Jinja
    end_of_turn: tuple[str, ...]  # tokens. A vocabulary that lacks them was not trained on this format.


_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + (message.content or '') + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_GLM4 = (
    "[gMASK]<sop>"
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>' + (message.metadata or '') + '\n' + (message.content or '') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_INTERNLM = (
    "{% set speakers = {'system': 'System', 'user': 'User', 'assistant': 'Bot'} %}"
    "{% for message in messages %}"
    "{% if message.role not in speakers %}"
    "{{ raise_exception('there is no role ' + message.role) }}{% endif %}"
    "{{ '<|' + speakers[message.role] + '|>:' + (message.content or '') }}"
    "{{ '<eoa>\n' if message.role == 'assistant' else '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|Bot|>:{% endif %}"
)
_LLAMA3 = (
    "<|begin_of_text|>"
    "{% for message in messages %}"
    "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' }}"
    "{{ (message.content or '') | trim + '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
_MISTRAL = (  # it has no system role, so that text is prepended to the next instruction
    "{% set held = namespace(text='') %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{% set held.text = held.text + message.content + '\n\n' %}"
    "{% elif message.role == 'user' %}"
    "{{ '[INST] ' + held.text + message.content + ' [/INST]' }}{% set held.text = '' %}"
    "{% elif message.role == 'assistant' %}{{ ' ' + (message.content or '') + '</s>' }}"
    "{% else %}{{ raise_exception('there is no role ' + message.role) }}{% endif %}"
    "{% endfor %}"
    "{% if held.text %}{{ raise_exception('a user message must follow the system message') }}{% endif %}"
)

TEMPLATES = {
    "chatml": BuiltInTemplate(_CHATML, ("<|im_end|>",)),
    "glm4": BuiltInTemplate(_GLM4, ("<|user|>", "<|observation|>")),
    "internlm": BuiltInTemplate("<s>" + _INTERNLM, ("<eoa>",)),
    "internlm2": BuiltInTemplate("<s>" + _CHATML, ("<|im_end|>",)),
    "mistral": BuiltInTemplate("<s>" + _MISTRAL, ("</s>",)),
}
OF_FAMILY = {  # by `model_type`. Llama's many fine-tunes share no format.
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), TEMPLATES["chatml"]),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), TEMPLATES["chatml"]),
    **dict.fromkeys(("glm", "chatglm"), TEMPLATES["glm4"]),
    **dict.fromkeys(("mistral", "mixtral"), TEMPLATES["mistral"]),
    "internlm": TEMPLATES["internlm"],
    "internlm2": TEMPLATES["internlm2"],
    "minicpmv": BuiltInTemplate(_LLAMA3, ("<|eot_id|>",)),
}

# InternVL was trained with exactly these system prompts. Before 2.5, no newline follows the end of a turn.
_SYSTEM_PROMPT = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型\uff0c"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_SYSTEM_PROMPT_2_5 = (
    "你是书生·万象\uff0c英文名是InternVL\uff0c"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)


def _internvl2(base: Markers) -> Markers:
    return replace(base, eosys=base.eoa, eoh=base.eoa, separator="", meta_instruction=_SYSTEM_PROMPT)


INTERNVL = {  # by the `template` of its config.json, in lower case, and by LMDeploy's names
    **dict.fromkeys(("internlm2-chat", "hermes-2", "internvl2-internlm2"), _internvl2(BUILT_IN["chatml"])),
    **dict.fromkeys(("phi3-chat", "internvl2-phi3"), _internvl2(BUILT_IN["phi-3"])),
    "internvl2_5": replace(BUILT_IN["chatml"], meta_instruction=_SYSTEM_PROMPT_2_5),
}
