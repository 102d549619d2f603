"""What a chat template can do, found by trying each thing once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..tokenizer.control_tokens import ControlTokens
from .template import ChatTemplate, ConversationRefused

Json = dict[str, Any]

IMAGE = "<image>"  # what a template writes for a part of type "image"
_PROBE, _SECOND = "nybble_probe", "nybble_second"  # put in a trial conversation, and sought in its prompt
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
_RESULT = {"role": "tool", "content": "!", "tool_call_id": "123456789"}


@dataclass(frozen=True, slots=True)
class Capabilities:
    take_system: bool
    list_tools: bool
    list_tools_of_a_message: bool
    write_calls: bool
    write_calls_given_tools: bool
    write_text_arguments: bool  # that are not an object
    lay_out_images: bool
    join_parts: set[str]  # in these kinds of message
    # The control tokens that it writes:
    turn_tokens: set[str]  # in a chat with no tools
    answer_tokens: set[str]  # in one whose answer has a thought and a call
    tool_tokens: set[str]  # only to list tools or to give their results


def find_abilities(template: ChatTemplate, control: ControlTokens) -> Capabilities:
    render = partial(_try, template)

    def tokens(messages: Sequence[Json], tools: list[Json] | None = None) -> set[str]:
        return {*control.find(render(messages, tools, add_generation_prompt=False))}

    tools, system = _tools("f"), {"role": "system", "content": _PROBE}
    with_image = _USER | {"content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}
    answer_tokens = tokens([_USER, _calling("f", {"a": "b"}) | {"reasoning_content": "."}])
    plain_chats = (
        [*first, _USER, _ANSWER, _USER] for first in ([], [system], [system | {"role": "developer"}])
    )
    return Capabilities(
        take_system=_PROBE in render([system, _USER]),
        list_tools=_PROBE in render([_USER], _tools(_PROBE)),
        list_tools_of_a_message=_PROBE in render([tools_message(_tools(_PROBE)), _USER]),
        write_calls=_PROBE in render([_USER, _calling(_PROBE, {}), _RESULT]),
        write_calls_given_tools=_PROBE in render([_USER, _calling(_PROBE, {}), _RESULT], tools),
        write_text_arguments=_PROBE in render([_USER, _calling("f", _PROBE), _RESULT], tools),
        lay_out_images=IMAGE + _PROBE in render([with_image]),
        join_parts=_find_joins(template),
        turn_tokens=set[str]().union(*map(tokens, plain_chats), tokens([_USER, _ANSWER])),
        answer_tokens=answer_tokens,
        tool_tokens=tokens([_USER, _calling("f", {"a": "b"}), _RESULT], tools) - answer_tokens,
    )


def kind_of(message: Json, place: int) -> str:
    """Templates often have code of their own for each of these."""
    if message["role"] in ("system", "developer"):
        return f"later {message['role']}" if place else str(message["role"])
    return "calling" if message.get("tool_calls") else str(message["role"])


def tools_message(tools: list[Json]) -> Json:
    """GLM-4's first template looks for them here."""
    return {"role": "system", "content": "", "tools": tools}


def _find_joins(template: ChatTemplate) -> set[str]:
    """It joins parts if it writes them all, and does not print the list as Python or JSON would."""
    parts = [{"type": "text", "text": _PROBE}, {"type": "text", "text": _SECOND}]
    instructions = [{"role": role, "content": "."} for role in ("system", "developer")]
    round_trip = [_USER, _calling("f", {}), _RESULT]
    trials = [
        *(([message, _USER], 0) for message in instructions),
        *(([_USER, _ANSWER, message, _USER], 2) for message in instructions),
        ([_USER], 0),
        ([_USER, _ANSWER, _USER], 1),
        (round_trip, 1),
        (round_trip, 2),
    ]
    kinds = set()
    for messages, place in trials:
        tools = _tools("f") if messages is round_trip else None
        listed, plain = (
            _try(
                template,
                [*messages[:place], messages[place] | {"content": content}, *messages[place + 1 :]],
                tools,
            )
            for content in (parts, _PROBE)
        )
        if _PROBE in listed and _SECOND in listed and listed.count("text") == plain.count("text"):
            kinds.add(kind_of(messages[place], place))
    return kinds


def _try(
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
