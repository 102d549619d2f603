"""A conversation with tools in it, as the prompt of any model.

A template that can list tools and write calls does so. What it cannot do is found by trying it once, and is
then written into ordinary messages.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .message_parser import END_THINK, THINK, Thinking
from .template import ChatTemplate, ConversationRefused
from .tool_formats import GLM4, as_json, choose_format
from .vocabulary import Vocabulary

Json = dict[str, Any]

_PROBE = "nybble_probe"  # put in a trial conversation, and looked for in its prompt
_PICTURE = "<image>"  # what a template writes for a part of type "image"
_USER = {"role": "user", "content": "?"}
_FUNCTION = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": _PROBE, "arguments": {}}}


class ChatFormat:
    """Messages and tools are in OpenAI's shape, with content as a string and arguments as an object."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template = template
        self.tool_format = choose_format(template.source, vocabulary.pieces)
        self._thinks = END_THINK in template.source or END_THINK.encode() in vocabulary.pieces
        ours = {marker.encode() for marker in (THINK, END_THINK, *self.tool_format.markers)}
        pieces = vocabulary.pieces
        # The markers that are special tokens: a grammar names them by id, and the parser must be shown them.
        self.special_markers = {
            pieces[token].decode(): token
            for token in vocabulary.special_ids
            if token < len(pieces) and pieces[token] in ours
        }
        self._takes_system = self._shows([{"role": "system", "content": _PROBE}, _USER])
        self._takes_tools = self._shows([_USER], _TOOLS)
        self._takes_tools_in_a_message = self._shows([_tools_message(_TOOLS), _USER])
        called = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "!", "tool_call_id": _CALL["id"]}
        self._takes_calls = self._shows([_USER, called, result])
        pictured = _USER | {"content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}
        self._takes_pictures = self._shows([pictured], before=_PICTURE)

    def render(
        self, messages: Sequence[Json], tools: list[Json], variables: Mapping[str, Any], mark: str = ""
    ) -> str:
        """If there are pictures, `mark` stands for each of them, in the messages and in the prompt."""
        adapt = self._fit_calls if self._takes_calls else self._spell_calls
        messages = list(adapt(messages))
        if tools and not self._takes_tools:
            messages, tools = self._with_tools(messages, tools), []
        if not (mark and self._takes_pictures):
            return self._template.render(messages, tools or None, variables)
        messages = [_in_parts(message, mark) for message in messages]
        return self._template.render(messages, tools or None, variables).replace(_PICTURE + mark, mark)

    def thinking(self, prompt: str) -> Thinking:
        """Whether the answer starts inside a thought, may open one, or has none."""
        end = prompt.rstrip()
        if end.endswith(THINK):
            return "begun"
        return "maybe" if self._thinks and not end.endswith(END_THINK) else "never"

    def _shows(self, messages: Sequence[Json], tools: list[Json] | None = None, before: str = "") -> bool:
        """Whether the probe reaches the prompt, straight after `before`."""
        try:
            return before + _PROBE in self._template.render(messages, tools)
        except ConversationRefused:
            return False

    def _with_tools(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        if self._takes_tools_in_a_message:
            return [_tools_message(tools), *messages]
        functions = [tool["function"] for tool in tools]
        first = messages[0]
        instructed = first["role"] in ("system", "developer")
        if role := self.tool_format.tools_role:
            listing = {"role": role, "content": as_json(functions)}
            return [*messages[:instructed], listing, *messages[instructed:]]
        example = self.tool_format.write([("FUNCTION", {"PARAMETER": "VALUE"})])
        lines = "\n".join(map(as_json, functions))
        text = f"You can call these functions:\n{lines}\n\nTo call one, answer in this form:\n{example}"
        if instructed:
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self._takes_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _fit_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Keep within what the template accepts."""
        for message in messages:
            calls = [call | {"id": self._id(call["id"])} for call in message.get("tool_calls", ())]
            if "tool_call_id" in message:
                yield message | {"tool_call_id": self._id(message["tool_call_id"])}
            elif calls and self.tool_format.one_call_a_turn:
                yield from (message | {"tool_calls": [call]} for call in calls)
            else:
                yield message | {"tool_calls": calls} if calls else message

    def _id(self, given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9] if self.tool_format.short_ids else given

    def _spell_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Results with no role of their own share one user turn, since templates want turns to alternate."""
        results = []
        for message, following in zip(messages, [*messages[1:], _USER], strict=True):
            if message.get("tool_calls"):
                yield from self._calling_turns(message)
            elif message["role"] != "tool":
                yield message
            elif role := self.tool_format.result_role:
                yield {"role": role, "content": message["content"]}
            else:
                results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
                if following["role"] != "tool":
                    yield {"role": "user", "content": "\n".join(results)}
                    results = []

    def _calling_turns(self, message: Json) -> Iterator[Json]:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        said = [message["content"]] if message["content"] else []
        if self.tool_format is GLM4:  # the name goes in the turn's heading
            yield from ({"role": "assistant", "content": text} for text in said)
            for name, arguments in calls:
                yield {"role": "assistant", "metadata": name, "content": as_json(arguments)}
        else:
            yield {"role": "assistant", "content": "\n".join([*said, self.tool_format.write(calls)])}


def _in_parts(message: Json, mark: str) -> Json:
    """For a template that lays out pictures itself. The marks stay, to tell its <image> from a typed one."""
    first, *others = message["content"].split(mark)
    parts = [{"type": "text", "text": first}] if first else []
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": mark + text}]
    return message | {"content": parts} if others else message


def _tools_message(tools: list[Json]) -> Json:
    """GLM-4's first template looks for them here."""
    return {"role": "system", "content": "", "tools": tools}
