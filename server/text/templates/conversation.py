"""A conversation with tools in it, as the prompt of any model.

A template that can list tools, write calls and join text parts does so. What it cannot do is then written
into ordinary messages.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..tokenizer.control_tokens import ControlTokens, Rendered, unescape
from ..tokenizer.vocabulary import Vocabulary
from ..tools.formats import GLM4, RESULT_TAGS, as_json, choose_format
from ..tools.parser import END_THINK, THINK, Thinking
from .capabilities import IMAGE, find_abilities, kind_of, tools_message
from .template import ChatTemplate, ConversationRefused

Json = dict[str, Any]

_SAID = ("content", "reasoning_content", "reasoning", "thinking")


class ChatFormat:
    """Messages and tools are in OpenAI's shape. Arguments are an object, or else the text that is not one."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, control: ControlTokens) -> None:
        self._template, self._control = template, control
        self.tool_format = choose_format(template.source, vocabulary.pieces)
        self._thinks = END_THINK in template.source or END_THINK.encode() in vocabulary.pieces
        ours = {marker.encode() for marker in (THINK, END_THINK, *self.tool_format.markers)}
        pieces = vocabulary.pieces
        specials = {pieces[token]: token for token in vocabulary.special_ids if token < len(pieces)}
        # The markers that are special tokens: a grammar names them by id, and the parser must be shown them.
        self.special_markers = {piece.decode(): token for piece, token in specials.items() if piece in ours}
        self._can = find_abilities(template, control)
        self._assistants_tags = self._find_assistants_tags(specials)

    def prompt(
        self, messages: Sequence[Json], tools: list[Json], variables: Mapping[str, Any], mark: str = ""
    ) -> Rendered:
        """If there are images, `mark` stands for each of them, in the messages and in the prompt."""
        text, escape = self.render(messages, tools, variables, mark), self._control.escape
        try:
            escaped = (
                [self._escape(message) for message in messages],
                escape(tools),
                {name: escape(value) for name, value in variables.items()},
            )
            if escaped == (messages, tools, variables):
                return Rendered(text, text)
        except RecursionError:
            raise ConversationRefused("they are nested too deeply") from None
        return Rendered.of(text, self.render(*escaped, mark, escaped=True))

    def render(
        self,
        messages: Sequence[Json],
        tools: list[Json],
        variables: Mapping[str, Any],
        mark: str = "",
        *,
        escaped: bool = False,
    ) -> str:
        can = self._can
        writes_calls = can.write_calls or bool(tools and can.list_tools and can.write_calls_given_tools)
        messages = [
            message if kind_of(message, place) in can.join_parts else _joined(message)
            for place, message in enumerate(messages)
        ]
        messages = list(self._fit_calls(messages) if writes_calls else self._spell_calls(messages))
        if tools and not can.list_tools:
            messages, tools = self._with_tools(messages, tools), []
        if not (mark and can.lay_out_images):
            return self._template.render(messages, tools or None, variables, escaped=escaped)
        messages = [_in_parts(message, mark) for message in messages]
        text = self._template.render(messages, tools or None, variables, escaped=escaped)
        return text.replace(IMAGE + mark, mark)

    def thinking(self, prompt: str) -> Thinking:
        """Whether the answer starts inside a thought, may open one, or has none."""
        end = prompt.rstrip()
        if end.endswith(THINK):
            return "begun"
        return "maybe" if self._thinks and not end.endswith(END_THINK) else "never"

    def _find_assistants_tags(self, specials: Collection[bytes]) -> set[str]:
        """The control tokens that an earlier answer keeps: those of a thought or a call, and never a turn's.

        An answer prints the ones that are not special, so clients send them back.
        """
        literals, can = "\0".join(self._template.literals), self._can
        tags = set(can.answer_tokens)
        if can.turn_tokens:  # or else the trials failed, and the template's own turns are not known
            tags |= {t for t in self._control.tokens if t.encode() not in specials and t in literals}
        tags -= can.tool_tokens | {*RESULT_TAGS}
        tags |= {*self.tool_format.markers}
        return (tags - can.turn_tokens) | {THINK, END_THINK}

    def _escape(self, message: Json) -> Json:
        kept = self._assistants_tags if message["role"] == "assistant" else ()
        return {
            key: value if key == "role" else self._control.escape(value, kept if key in _SAID else ())
            for key, value in message.items()
        }

    def _with_tools(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        if self._can.list_tools_of_a_message:
            return [tools_message(tools), *messages]
        functions = [tool["function"] for tool in tools]
        first = _joined(messages[0])
        instructed = first["role"] in ("system", "developer")
        if role := self.tool_format.tools_role:
            listing = {"role": role, "content": as_json(functions)}
            return [*messages[:instructed], listing, *messages[instructed:]]
        example = self.tool_format.write([("FUNCTION", {"PARAMETER": "VALUE"})])
        lines = "\n".join(map(as_json, functions))
        text = f"You can call these functions:\n{lines}\n\nTo call one, answer in this form:\n{example}"
        if instructed:
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self._can.take_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _fit_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Keep within what the template accepts."""
        for message in messages:
            calls = [self._fit_call(call) for call in message.get("tool_calls", ())]
            if "tool_call_id" in message:
                yield message | {"tool_call_id": self._id(message["tool_call_id"])}
            elif calls and self.tool_format.one_call_a_turn:
                yield from (message | {"tool_calls": [call]} for call in calls)
            else:
                yield message | {"tool_calls": calls} if calls else message

    def _fit_call(self, call: Json) -> Json:
        function = call["function"]
        if isinstance(function["arguments"], str) and not self._can.write_text_arguments:
            function = function | {"arguments": {"arguments": function["arguments"]}}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        if not self.tool_format.short_ids:
            return given
        return hashlib.sha256(unescape(given).encode()).hexdigest()[:9]

    def _spell_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Results with no role of their own share one user turn, since templates want turns to alternate."""
        results = []
        for message, following in zip(messages, [*messages[1:], {"role": "user"}], strict=True):
            if message.get("tool_calls"):
                yield from self._calling_turns(_joined(message))
            elif message["role"] != "tool":
                yield message
            elif role := self.tool_format.result_role:
                yield {"role": role, "content": _joined(message)["content"]}
            else:
                results.append(f"\n{_joined(message)['content']}\n".join(RESULT_TAGS))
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


def _texts(message: Json) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _joined(message: Json) -> Json:
    """With a newline between text parts, as in vLLM."""
    return (
        message if isinstance(message["content"], str) else message | {"content": "\n".join(_texts(message))}
    )


def _in_parts(message: Json, mark: str) -> Json:
    """For a template that lays out images itself. The marks stay, to tell its <image> from a typed one."""
    if not any(mark in text for text in _texts(message)):
        return message
    parts = []
    for first, *others in (text.split(mark) for text in _texts(message)):
        parts += [{"type": "text", "text": first}] if first else []
        for text in others:
            parts += [{"type": "image"}, {"type": "text", "text": mark + text}]
    return message | {"content": parts}
