"""What a chat template supports, found by rendering probe conversations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..tokenizer.control_tokens import ControlTokens
from .history import HistoryShape
from .template import PROBE, ChatTemplate

Json = dict[str, Any]

# What templates write for a part of type "image".
IMAGES = ("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
_SECOND = "nybble_second"
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_RESULT = {"role": "tool", "content": "!", "tool_call_id": "123456789"}


@dataclass(frozen=True, slots=True)
class Capabilities:
    supports_system_role: bool
    supports_tools: bool
    supports_tools_in_message: bool
    supports_tools_as_text: bool  # in a message too
    supports_tool_calls: bool
    supports_tool_calls_given_tools: bool
    supports_string_arguments: bool
    supports_tool_role: bool  # even after an answer that has no `tool_calls`
    image: str | None  # the one of IMAGES that it writes
    joins_parts: set[str]  # in these kinds of message
    # The control tokens that it writes:
    turn_tokens: set[str]  # in a chat with no tools
    answer_tokens: set[str]  # in one whose answer has reasoning and a tool call
    tool_tokens: set[str]  # only to list tools or to give their results


def probe_capabilities(template: ChatTemplate, control: ControlTokens, shape: HistoryShape) -> Capabilities:
    def render(messages: Sequence[Json], tools: list[Json] | None = None, **named: Any) -> str:
        return template.probe(shape.with_calls(messages), tools, **named)

    def tokens(messages: Sequence[Json], tools: list[Json] | None = None) -> set[str]:
        return {*control.find(render(messages, tools, add_generation_prompt=False))}

    tools, system = _tools("f"), {"role": "system", "content": PROBE}
    with_image = render([_USER | {"content": [{"type": "image"}, {"type": "text", "text": PROBE}]}])
    answer_tokens = tokens([_USER, _calling("f", {"a": "b"}) | {"reasoning_content": "."}])
    plain_chats = (
        [*first, _USER, _ANSWER, _USER] for first in ([], [system], [system | {"role": "developer"}])
    )
    return Capabilities(
        supports_system_role=PROBE in render([system, _USER]),
        supports_tools=PROBE in render([_USER], _tools(PROBE)),
        supports_tools_in_message=PROBE in render([tools_message(_tools(PROBE)), _USER]),
        supports_tools_as_text=PROBE in render([tools_message(PROBE), _USER]),
        supports_tool_calls=PROBE in render([_USER, _calling(PROBE, {}), _RESULT]),
        supports_tool_calls_given_tools=PROBE in render([_USER, _calling(PROBE, {}), _RESULT], tools),
        supports_string_arguments=PROBE in render([_USER, _calling("f", PROBE), _RESULT], tools),
        supports_tool_role=_knows_tool_role(template),
        image=next((image for image in IMAGES if image + PROBE in with_image), None),
        joins_parts=_kinds_that_join_parts(template, shape),
        turn_tokens=set[str]().union(*map(tokens, plain_chats), tokens([_USER, _ANSWER])),
        answer_tokens=answer_tokens,
        tool_tokens=tokens([_USER, _calling("f", {"a": "b"}), _RESULT], tools) - answer_tokens,
    )


def kind_of(message: Json, index: int) -> str:
    """Templates often have a separate branch for each of these kinds."""
    if message["role"] in ("system", "developer"):
        return f"later {message['role']}" if index else str(message["role"])
    return "calling" if message.get("tool_calls") else str(message["role"])


def tools_message(tools: list[Json] | str) -> Json:
    """GLM-4's first template looks for them here, and so does Phi-4's."""
    return {"role": "system", "content": "", "tools": tools}


def _knows_tool_role(template: ChatTemplate) -> bool:
    """Many templates write any role that they are given. One that knows this role treats it differently."""

    def with_results(role: str) -> str:
        return template.probe([_USER, _ANSWER, *[{"role": role, "content": PROBE}] * 2], None)

    written, as_any_role = with_results("tool"), with_results(_SECOND).lower().replace(_SECOND, "tool")
    return written.count(PROBE) == 2 and written.lower() != as_any_role


def _kinds_that_join_parts(template: ChatTemplate, shape: HistoryShape) -> set[str]:
    """It joins parts if it writes them all, and does not print the list as Python or JSON would."""
    parts = [{"type": "text", "text": PROBE}, {"type": "text", "text": _SECOND}]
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
            template.probe(shape.with_calls([*before, message | {"content": content}, *after]), tools)
            for content in (parts, PROBE)
        )
        if PROBE in listed and _SECOND in listed and listed.count("text") == plain.count("text"):
            kinds.add(kind_of(message, index))
    return kinds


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
