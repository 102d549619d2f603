"""LMDeploy's kind of chat template, which is the text that opens and closes each role's turn, as Jinja."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class Markers:
    """A role's name opens its turn, and "eo" is "end of": `eoh` closes the human's, `eoa` the assistant's."""

    system: str = ""
    eosys: str = ""
    user: str = ""
    eoh: str = ""
    assistant: str = ""
    eoa: str = ""
    separator: str = ""  # follows `eoa`
    tool: str = ""
    eotool: str = ""
    meta_instruction: str | None = None  # the system turn of a conversation that has none
    stop_words: tuple[str, ...] = ()

    def jinja(self) -> str:
        """A JSON string is also a Jinja string, so no marker is ever read as code."""
        texts = {name: text for name, text in asdict(self).items() if isinstance(text, str)}
        calls = _CALLS if self.tool or self.eotool else ""  # or `ChatFormat` writes them into ordinary turns
        return f"{{%- set text = {json.dumps(texts, ensure_ascii=False)} %}}" + _TURNS.replace("CALLS", calls)


# A last turn of the assistant's is left open, for the model to continue.
_TURNS = """
{%- if messages[0].role != 'system' and text.meta_instruction is defined %}
    {{- text.system + text.meta_instruction + text.eosys }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role.startswith('system') %}
        {{- text.system + message.content + text.eosys }}
    {%- elif message.role == 'assistant' %}
        {{- text.assistant + message.content }}CALLS
        {{- '' if loop.last else text.eoa + text.separator }}
    {%- elif message.role == 'tool' %}
        {{- text.tool + message.content + text.eotool }}
    {%- else %}
        {{- text.user + message.content + text.eoh }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'assistant' %}
    {{- text.assistant }}
{%- endif %}
"""
_CALLS = r"""
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
        {%- endfor %}"""

HELPFUL = "You are a helpful assistant."


def _with_header(header: str, end: str, after: str, *more_stops: str) -> Markers:
    """Every turn has the role's name in its header, and the same end."""
    return Markers(
        system=header.format("system"),
        user=header.format("user"),
        assistant=header.format("assistant"),
        eosys=end + after,
        eoh=end + after,
        eoa=end,
        separator=after,
        stop_words=tuple(filter(None, (end, *more_stops))),
    )


_CHATML = _with_header("<|im_start|>{}\n", "<|im_end|>", "\n")
_LLAMA2 = Markers(
    system="[INST] <<SYS>>\n",
    meta_instruction=HELPFUL,
    eosys="\n<</SYS>>\n\n",
    assistant=" [/INST] ",
    eoa="</s>",
    separator="<s>[INST] ",
)
_LLAMA3 = _with_header("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", "", "<|end_of_text|>")
_VICUNA = Markers(
    # Vicuna was trained with exactly this system prompt.
    meta_instruction="A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    eosys=" ",
    user="USER: ",
    eoh=" ",
    assistant="ASSISTANT: ",
    eoa="</s>",
    stop_words=("</s>",),
)
_INTERNLM = Markers(
    system="<|System|>:",
    eosys="\n",
    user="<|User|>:",
    eoh="\n",
    assistant="<|Bot|>:",
    eoa="<eoa>",
    separator="\n",
    stop_words=("<eoa>",),
)
BUILT_IN = {
    **dict.fromkeys(["base", "llama"], Markers()),
    **dict.fromkeys(["chatml", "yi", "qwen3", "internlm2", "internlm3"], _CHATML),
    **dict.fromkeys(["qwen", "qwen2d5"], replace(_CHATML, meta_instruction=HELPFUL)),
    **dict.fromkeys(["llama2", "codellama"], _LLAMA2),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], _LLAMA3),
    **dict.fromkeys(["vicuna", "wizardlm"], _VICUNA),
    **dict.fromkeys(["mistral", "mixtral"], Markers(user="[INST] ", eoh=" [/INST]", eoa="</s>")),
    "internlm": _INTERNLM,
    "glm4": _with_header("<|{}|>\n", "", "", "<|user|>", "<|observation|>", "<|endoftext|>"),
    "chatglm3": _with_header("<|{}|>\n ", "", "", "<|user|>", "<|observation|>"),
    "phi-3": _with_header("<|{}|>\n", "<|end|>", "\n", "<|endoftext|>"),
    "deepseek": Markers(
        eosys="\n\n",
        user="User: ",
        eoh="\n\n",
        assistant="Assistant: ",
        eoa="<\uff5cend▁of▁sentence\uff5c>",
    ),
}
