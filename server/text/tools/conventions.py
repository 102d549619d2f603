"""What rendering a template cannot show, from publishers' guides and from what their models write.

Some templates never write a call or a thought, and some models write more forms than their template does.
Both go by markers. Neither is needed to read the form that a template writes.
"""

from __future__ import annotations

import re
from collections.abc import Container
from dataclasses import replace
from itertools import product

from .formats import (
    ID,
    INDEX,
    KEY,
    MARKER,
    NAME,
    THINK,
    Pairs,
    Tag,
    Tags,
    Thought,
    ToolFormat,
    json_in_tags,
    json_objects,
    words,
)

_BAR, _LOW = "\uff5c", "\u2581"
_THOUGHT_CLOSING = re.compile(r"</(?:\w+:)?(?:think|thought)(?::\w+)?>|\[/THINK\]|\u25c1/think\u25b7")


def _deepseek(lead: str, head: str, end: str) -> ToolFormat:
    def spell(pattern: str) -> str:
        return re.sub(r"<(.+?)>", lambda tag: f"<{_BAR}tool {tag[1]}{_BAR}>".replace(" ", _LOW), pattern)

    one = f"<call begin>{lead}"
    patterns = f"<calls begin>{one}", head, "", f"{end}<call end>\n{one}", f"{end}<call end><calls end>"
    opening, head, tail, between, closing = map(spell, patterns)
    return ToolFormat(opening, head, tail, between, closing)


QWEN = json_in_tags("<tool_call>\n", "\n</tool_call>")
QWEN_CODER = ToolFormat(
    "<tool_call>\n<function=",
    f"{NAME}>",
    between="\n</function>\n</tool_call>\n<tool_call>\n<function=",
    closing="\n</function>\n</tool_call>",
    arguments=Tags((Tag(f"\n<parameter={KEY}>\n", "\n</parameter>"),)),
)
LLAMA3 = json_objects("", "; ", "", "parameters")
PYTHON = ToolFormat("[", NAME, "", ", ", "]", Pairs())
MISTRAL = json_objects("[TOOL_CALLS] [", ", ", "]")
MISTRAL_ARGS = ToolFormat("[TOOL_CALLS]", f"{NAME}[ARGS]", between="[TOOL_CALLS]")
MISTRAL_ID = replace(MISTRAL_ARGS, head=f"{NAME}[CALL_ID]{ID}[ARGS]")
DEEPSEEK = _deepseek("function<sep>", f"{NAME}\n```json\n", "\n```")
KIMI = ToolFormat(
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
    f"{NAME}:{INDEX}<|tool_call_argument_begin|>",
    between="<|tool_call_end|><|tool_call_begin|>functions.",
    closing="<|tool_call_end|><|tool_calls_section_end|>",
)
LFM2 = replace(PYTHON, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>", result_role="tool")
PHI4 = replace(json_objects("<|tool_call|>[", ", ", "]<|/tool_call|>"), result_role="tool")
FUNCTOOLS = json_objects("functools[", ", ", "]")
INTERNLM = replace(
    json_in_tags("<|action_start|><|plugin|>\n", "<|action_end|>", "parameters"),
    tools_role="system name=<|plugin|>",
    result_role="environment name=<|plugin|>",
)
GLM4 = ToolFormat("", f"{NAME}\n", between="<|assistant|>", result_role="observation")

# Harmony's header has a channel and a recipient in either order, and then perhaps a type. ID is any word.
_HARMONY = (
    ToolFormat("<|channel|>commentary to=functions.", f"{NAME} <|constrain|>json<|message|>"),
    *(
        ToolFormat(f"{before} to=functions.", f"{NAME}{after} {type}{ID}<|message|>")
        for before, after, type in product(*[("", f"<|channel|>{ID}")] * 2, ("", "<|constrain|>"))
    ),
)
_HARMONY_HEADERS = (f"<|channel|>{ID}<|message|>", f"<|channel|>{ID} <|constrain|>{ID}<|message|>")
_LLAMA = (
    LLAMA3,
    PYTHON,
    replace(LLAMA3, opening="<|python_tag|>"),
    replace(PYTHON, opening="<|python_tag|>["),
    ToolFormat("<function=", f"{NAME}>", between="</function><function=", closing="</function>"),
)
_VARIANTS = {  # by the first word of a call
    "<tool_call>": (QWEN, QWEN_CODER),
    "{": _LLAMA,
    "[": _LLAMA,
    "[TOOL_CALLS]": (MISTRAL, MISTRAL_ARGS, MISTRAL_ID, replace(MISTRAL_ARGS, head=NAME)),
    words(DEEPSEEK.opening)[0]: (DEEPSEEK, _deepseek("", f"{NAME}<sep>", "")),
    "<|tool_calls_section_begin|>": (
        replace(
            KIMI,
            opening=KIMI.opening.removesuffix("functions."),
            between="<|tool_call_end|><|tool_call_begin|>",
        ),
    ),
    "<|tool_call_start|>": (json_objects(LFM2.opening, ", ", LFM2.closing),),
    "<|tool_call|>": (PHI4, FUNCTOOLS),
    "functools": (PHI4,),
    "to=functions.": _HARMONY,
    "<|channel|>": _HARMONY,
}
# These models' templates never write a call, and may not even mention its markers.
_BY_TOKEN = {"<|action_start|>": INTERNLM, "<|observation|>": GLM4, "<|tool_call_start|>": LFM2}
_BY_MENTION = {  # for a template that leaves calls to the content, or fails on them
    "<tool_call>": QWEN,
    "[CALL_ID]": MISTRAL_ID,
    "[ARGS]": MISTRAL_ARGS,
    "[TOOL_CALLS]": MISTRAL,
    words(DEEPSEEK.opening)[0]: DEEPSEEK,
    "<|tool_calls_section_begin|>": KIMI,
    "functools": FUNCTOOLS,
    "<|/tool|>": PHI4,
    "<|tool_call|>": replace(PHI4, closing="]"),
    "<|start_header_id|>": LLAMA3,
    "<|tool_list_start|>": LFM2,
    **_BY_TOKEN,
}
MARKERS = frozenset(marker for format in _BY_MENTION.values() for marker in format.markers)


def assumed_format(source: str, pieces: Container[bytes]) -> ToolFormat:
    """For a template that neither writes a call nor describes one."""
    for marker, format in _BY_MENTION.items():
        if marker in source or (marker in _BY_TOKEN and marker.encode() in pieces):
            return format
    return QWEN  # the one that other models most likely saw in training


def assumed_thought(source: str, pieces: Container[bytes]) -> Thought | None:
    """For a template that writes no reasoning."""
    if mentioned := _THOUGHT_CLOSING.search(source):
        closing = mentioned[0]
        return Thought(closing.replace("/", ""), closing, "" if closing == "[/THINK]" else "\n\n")
    if "<channel|>" in source:
        return Thought("<|channel>thought", "<channel|>", "")
    return THINK if THINK.closing.encode() in pieces else None


def with_variants(format: ToolFormat) -> ToolFormat:
    variants = _VARIANTS.get(words(format.opening + format.head)[0], ())
    if format.between is None and format.keys and not MARKER.search(format.opening + format.closing):
        format = replace(format, between=LLAMA3.between)
    assumed = (
        () if "<" in format.opening or variants is _HARMONY or MARKER.search(format.opening) else (QWEN,)
    )
    others = tuple(each for each in (*variants, *assumed) if each != format)
    # Harmony's models write the guide's order, and forcing the template's would keep them from calling.
    return replace(format, variants=others, enforced_variants=int(variants is _HARMONY))


def other_headers(opening: str) -> tuple[str, ...]:
    """Harmony has text on other channels too, such as what the model says before a call."""
    return _HARMONY_HEADERS if opening.startswith("<|channel|>") else ()
