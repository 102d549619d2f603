"""The chat formats of families whose checkpoints may not state theirs, or the token that ends a turn."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BuiltIn:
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
_MISTRAL = (  # it has no system role, so those words open the next instruction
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
    "chatml": BuiltIn(_CHATML, ("<|im_end|>",)),
    "glm4": BuiltIn(_GLM4, ("<|user|>", "<|observation|>")),
    "internlm": BuiltIn("<s>" + _INTERNLM, ("<eoa>",)),
    "internlm2": BuiltIn("<s>" + _CHATML, ("<|im_end|>",)),
    "mistral": BuiltIn("<s>" + _MISTRAL, ("</s>",)),
}
OF_FAMILY = {  # by `model_type`. Llama's many fine-tunes share no format.
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), TEMPLATES["chatml"]),
    **dict.fromkeys(("glm", "chatglm"), TEMPLATES["glm4"]),
    **dict.fromkeys(("mistral", "mixtral"), TEMPLATES["mistral"]),
    "internlm": TEMPLATES["internlm"],
    "internlm2": TEMPLATES["internlm2"],
}
