"""What a chat template supports, found by rendering probe conversations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..tokenizer.control_tokens import ControlTokens
from .template import ChatTemplate, ConversationRefused

Json = dict[str, Any]

IMAGE = "<image>"  # what a template writes for a part of type "image"
_PROBE, _SECOND = "nybble_probe", "nybble_second"  # put in a conversation, and looked for in its prompt
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_RESULT = {"role": "tool", "content": "!", "tool_call_id": "123456789"}


@dataclass(frozen=True, slots=True)
class Capabilities:
    supports_system_role: bool
    supports_tools: bool
    supports_tools_in_message: bool
    supports_tool_calls: bool
    supports_tool_calls_given_tools: bool
    supports_string_arguments: bool
    supports_images: bool
    joins_parts: set[str]  # in these kinds of message
    # The control tokens that it writes:
    turn_tokens: set[str]  # in a chat with no tools
    answer_tokens: set[str]  # in one whose answer has reasoning and a tool call
    tool_tokens: set[str]  # only to list tools or to give their results


def probe_capabilities(template: ChatTemplate, control: ControlTokens) -> Capabilities:
    render = partial(_render_or_empty, template)

    def tokens(messages: Sequence[Json], tools: list[Json] | None = None) -> set[str]:
        return {*control.find(render(messages, tools, add_generation_prompt=False))}

    tools, system = _tools("f"), {"role": "system", "content": _PROBE}
    with_image = _USER | {"content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}
    answer_tokens = tokens([_USER, _calling("f", {"a": "b"}) | {"reasoning_content": "."}])
    plain_chats = (
        [*first, _USER, _ANSWER, _USER] for first in ([], [system], [system | {"role": "developer"}])
    )
    return Capabilities(
        supports_system_role=_PROBE in render([system, _USER]),
        supports_tools=_PROBE in render([_USER], _tools(_PROBE)),
        supports_tools_in_message=_PROBE in render([tools_message(_tools(_PROBE)), _USER]),
        supports_tool_calls=_PROBE in render([_USER, _calling(_PROBE, {}), _RESULT]),
        supports_tool_calls_given_tools=_PROBE in render([_USER, _calling(_PROBE, {}), _RESULT], tools),
        supports_string_arguments=_PROBE in render([_USER, _calling("f", _PROBE), _RESULT], tools),
        supports_images=IMAGE + _PROBE in render([with_image]),
        joins_parts=_kinds_that_join_parts(template),
        turn_tokens=set[str]().union(*map(tokens, plain_chats), tokens([_USER, _ANSWER])),
        answer_tokens=answer_tokens,
        tool_tokens=tokens([_USER, _calling("f", {"a": "b"}), _RESULT], tools) - answer_tokens,
    )


def kind_of(message: Json, index: int) -> str:
    """Templates often have a separate branch for each of these kinds."""
    if message["role"] in ("system", "developer"):
        return f"later {message['role']}" if index else str(message["role"])
    return "calling" if message.get("tool_calls") else str(message["role"])


def tools_message(tools: list[Json]) -> Json:
    """GLM-4's first template looks for them here."""
    return {"role": "system", "content": "", "tools": tools}


def _kinds_that_join_parts(template: ChatTemplate) -> set[str]:
    """It joins parts if it writes them all, and does not print the list as Python or JSON would."""
    parts = [{"type": "text", "text": _PROBE}, {"type": "text", "text": _SECOND}]
    instructions = [{"role": role, "content": "."} for role in ("system", "developer")]
    round_trip = [_USER, _calling("f", {}), _RESULT]
    probes = [
        *(([message, _USER], 0) for message in instructions),
        *(([_USER, _ANSWER, message, _USER], 2) for message in instructions),
        ([_USER], 0),
        ([_USER, _ANSWER, _USER], 1),
        (round_trip, 1),
        (round_trip, 2),
    ]
    kinds = set()
    for messages, index in probes:
        tools = _tools("f") if messages is round_trip else None
        before, message, after = messages[:index], messages[index], messages[index + 1 :]
        listed, plain = (
            _render_or_empty(template, [*before, message | {"content": content}, *after], tools)
            for content in (parts, _PROBE)
        )
        if _PROBE in listed and _SECOND in listed and listed.count("text") == plain.count("text"):
            kinds.add(kind_of(message, index))
    return kinds


def _render_or_empty(
    template: ChatTemplate,
    messages: Sequence[Json],
    tools: list[Json] | None = None,
    add_generation_prompt: bool = True,
) -> str:
    try:
        return template.render(messages, tools, add_generation_prompt=add_generation_prompt)
    except ConversationRefused:
        return ""


def _tools(name: str) -> list[Json]:
    function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
    return [{"type": "function", "function": function}]


def _calling(name: str, arguments: Json | str) -> Json:
    call = {
        "id": _RESULT["tool_call_id"],
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}
