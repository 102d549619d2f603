"""Earlier calls, results and reasoning, in the shape that one template wants them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from ..tokenizer.control_tokens import unescape
from ..tools.formats import as_json

Json = dict[str, Any]

AS_PART = "content"  # as `reasoning_key`: reasoning is a part of the content, of the type "thinking"


@dataclass(frozen=True, slots=True)
class HistoryShape:
    """The default is OpenAI's shape, with arguments as an object."""

    text_arguments: bool = False  # as JSON text
    object_arguments: bool = False  # only: text that is no object is wrapped in one
    null_content: bool = False  # calls are written only where the content is None
    text_of_calls: Literal["beside", "before", "left out"] = "beside"  # "before" is in a turn of its own
    ids: Literal["given", "short", "named"] = "given"  # nine letters and digits, or functions.NAME:INDEX
    one_call_a_turn: bool = False
    results_follow_calls: bool = False  # a result is taken for that of the last call
    named_results: bool = False
    reasoning_key: str = "reasoning_content"
    reasoning_or_text: bool = False  # a message with calls may not have both

    def with_calls(self, messages: Sequence[Json]) -> list[Json]:
        adapted: list[Json] = []
        waiting: dict[str, list[Json]] = {}  # turns of one call, by its id, to put just before its result
        calls: dict[str, Json] = {}  # by the id that was given
        count = 0
        for message in messages:
            if message["role"] == "tool":
                message = self._result(message, calls.get(message.get("tool_call_id", "")))
                adapted += [*waiting.pop(message.get("tool_call_id", ""), ()), message]
                continue
            adapted += chain(*waiting.values())
            given = message.get("tool_calls") or ()
            own = [self._call(call, index) for index, call in enumerate(given, count)]
            calls |= {call["id"]: each for call, each in zip(given, own, strict=True)}
            count += len(own)
            turns = list(self._turns(message, own))
            later = len(own) - 1 if own and self.one_call_a_turn and self.results_follow_calls else 0
            adapted += turns[: len(turns) - later]
            waiting = {}
            for turn in turns[len(turns) - later :]:
                waiting.setdefault(turn["tool_calls"][0]["id"], []).append(turn)
        return [*adapted, *chain(*waiting.values())]

    def with_reasoning(self, message: Json) -> Json:
        key, reasoning = self.reasoning_key, message.get("reasoning_content")
        if not reasoning or message["role"] != "assistant":
            return message
        content = message["content"] or ""
        if key == AS_PART:
            parts = (
                content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)
            )
            return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
        if self.reasoning_or_text and content and isinstance(content, str) and message.get("tool_calls"):
            return message | {key: f"{reasoning}\n\n{content}", "content": ""}
        return {key: reasoning} | message

    def _turns(self, message: Json, calls: list[Json]) -> Iterator[Json]:
        if not calls:
            yield message
            return
        empty = None if self.null_content else ""
        if message["content"] and self.text_of_calls == "before":
            yield {"role": "assistant", "content": message["content"]}
        if not message["content"] or self.text_of_calls != "beside":
            message = message | {"content": empty}
        first = 1 if self.one_call_a_turn else len(calls)
        yield message | {"tool_calls": calls[:first]}
        yield from ({"role": "assistant", "content": empty, "tool_calls": [call]} for call in calls[first:])

    def _call(self, call: Json, index: int) -> Json:
        function, arguments = call["function"], call["function"]["arguments"]
        if self.text_arguments and not isinstance(arguments, str):
            arguments = as_json(arguments)
        elif self.object_arguments and isinstance(arguments, str):
            arguments = {"arguments": arguments}
        id = f"functions.{function['name']}:{index}" if self.ids == "named" else self._id(call["id"])
        return call | {"id": id, "function": function | {"arguments": arguments}}

    def _result(self, message: Json, call: Json | None) -> Json:
        if "tool_call_id" in message:
            message = message | {"tool_call_id": call["id"] if call else self._id(message["tool_call_id"])}
        return {"name": call["function"]["name"]} | message if call and self.named_results else message

    def _id(self, given: str) -> str:
        return hashlib.sha256(unescape(given).encode()).hexdigest()[:9] if self.ids == "short" else given
