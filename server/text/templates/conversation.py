"""A conversation with tools in it, as the prompt of any model.

A template that can list tools, write calls and join text parts does so. Whatever it does not support is
written into ordinary messages instead.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..tokenizer.control_tokens import ControlTokens, Rendered, unescape
from ..tokenizer.vocabulary import Vocabulary
from ..tools.formats import GLM4, RESULT_TAGS, as_json, choose_format
from ..tools.parser import END_THINK, THINK, Thinking
from .capabilities import kind_of, probe_capabilities, tools_message
from .template import ChatTemplate, ConversationRefused

Json = dict[str, Any]

_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")


class ChatFormat:
    """Messages and tools are in OpenAI's shape. Arguments are an object, or else the text that is not one."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, control: ControlTokens) -> None:
        self._template, self._control = template, control
        self.tool_format = choose_format(template.source, vocabulary.pieces)
        self._reasons = END_THINK in template.source or END_THINK.encode() in vocabulary.pieces
        ours = {marker.encode() for marker in (THINK, END_THINK, *self.tool_format.markers)}
        pieces = vocabulary.pieces
        specials = {pieces[token]: token for token in vocabulary.special_ids if token < len(pieces)}
        # The markers that are special tokens: a grammar names them by id, and the parser must be shown them.
        self.special_markers = {piece.decode(): token for piece, token in specials.items() if piece in ours}
        self._capabilities = probe_capabilities(template, control)
        self._assistant_tokens = self._find_assistant_tokens(specials)

    def prompt(
        self, messages: Sequence[Json], tools: list[Json], variables: Mapping[str, Any], placeholder: str = ""
    ) -> Rendered:
        """If there are images, `placeholder` stands for each of them, in the messages and in the prompt."""
        text, escape = self.render(messages, tools, variables, placeholder), self._control.escape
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
        return Rendered.of(text, self.render(*escaped, placeholder, escaped=True))

    def render(
        self,
        messages: Sequence[Json],
        tools: list[Json],
        variables: Mapping[str, Any],
        placeholder: str = "",
        *,
        escaped: bool = False,
    ) -> str:
        caps = self._capabilities
        lists_tools = tools and caps.supports_tools
        writes_calls = caps.supports_tool_calls or (lists_tools and caps.supports_tool_calls_given_tools)
        messages = [
            message if kind_of(message, index) in caps.joins_parts else _joined(message)
            for index, message in enumerate(messages)
        ]
        messages = list(self._adapt_calls(messages) if writes_calls else self._inline_calls(messages))
        if tools and not caps.supports_tools:
            messages, tools = self._with_tools(messages, tools), []
        if image := placeholder and caps.image:
            messages = [_in_parts(message, placeholder) for message in messages]
        text = self._template.render(messages, tools or None, variables, escaped=escaped)
        return text.replace(image + placeholder, placeholder) if image else text

    def thinking(self, prompt: str) -> Thinking:
        """Whether the answer starts inside its reasoning, may begin with some, or has none."""
        end = prompt.rstrip()
        if end.endswith(THINK):
            return "begun"
        return "maybe" if self._reasons and not end.endswith(END_THINK) else "never"

    def _find_assistant_tokens(self, specials: Collection[bytes]) -> set[str]:
        """The control tokens that an earlier answer keeps: those of reasoning or a call, never a turn's.

        An answer prints the ones that are not special, so clients send them back.
        """
        literals, caps = "\0".join(self._template.literals), self._capabilities
        tags = set(caps.answer_tokens)
        if caps.turn_tokens:  # or else the probes failed, and the template's own turns are not known
            tags |= {t for t in self._control.tokens if t.encode() not in specials and t in literals}
        tags -= caps.tool_tokens | {*RESULT_TAGS}
        tags |= {*self.tool_format.markers}
        return (tags - caps.turn_tokens) | {THINK, END_THINK}

    def _escape(self, message: Json) -> Json:
        kept = self._assistant_tokens if message["role"] == "assistant" else ()
        return {
            key: value if key == "role" else self._control.escape(value, kept if key in _TEXT_KEYS else ())
            for key, value in message.items()
        }

    def _with_tools(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        if self._capabilities.supports_tools_in_message:
            return [tools_message(tools), *messages]
        functions = [tool["function"] for tool in tools]
        first = _joined(messages[0])
        has_system = first["role"] in ("system", "developer")
        if role := self.tool_format.tools_role:
            listing = {"role": role, "content": as_json(functions)}
            return [*messages[:has_system], listing, *messages[has_system:]]
        example = self.tool_format.write([("FUNCTION", {"PARAMETER": "VALUE"})])
        lines = "\n".join(map(as_json, functions))
        text = f"You can call these functions:\n{lines}\n\nTo call one, answer in this form:\n{example}"
        if has_system:
            return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
        if self._capabilities.supports_system_role:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _adapt_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Reshapes tool calls and their ids to what the template accepts."""
        for message in messages:
            calls = [self._adapt_call(call) for call in message.get("tool_calls", ())]
            if "tool_call_id" in message:
                yield message | {"tool_call_id": self._id(message["tool_call_id"])}
            elif calls and self.tool_format.one_call_a_turn:
                yield from (message | {"tool_calls": [call]} for call in calls)
            else:
                yield message | {"tool_calls": calls} if calls else message

    def _adapt_call(self, call: Json) -> Json:
        function = call["function"]
        if isinstance(function["arguments"], str) and not self._capabilities.supports_string_arguments:
            function = function | {"arguments": {"arguments": function["arguments"]}}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, given: str) -> str:
        if not self.tool_format.short_ids:
            return given
        return hashlib.sha256(unescape(given).encode()).hexdigest()[:9]

    def _inline_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Results with no role of their own share one user turn, since templates want roles to alternate."""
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
        texts = [message["content"]] if message["content"] else []
        if self.tool_format is GLM4:  # the name goes in the turn's header
            yield from ({"role": "assistant", "content": text} for text in texts)
            for name, arguments in calls:
                yield {"role": "assistant", "metadata": name, "content": as_json(arguments)}
        else:
            yield {"role": "assistant", "content": "\n".join([*texts, self.tool_format.write(calls)])}


def _texts(message: Json) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _joined(message: Json) -> Json:
    """With a newline between text parts, as in vLLM."""
    return (
        message if isinstance(message["content"], str) else message | {"content": "\n".join(_texts(message))}
    )


def _in_parts(message: Json, placeholder: str) -> Json:
    """For a template that lays out images itself. Placeholders stay, to tell its <image> from a user's."""
    if not any(placeholder in text for text in _texts(message)):
        return message
    parts = []
    for first, *others in (text.split(placeholder) for text in _texts(message)):
        parts += [{"type": "text", "text": first}] if first else []
        for text in others:
            parts += [{"type": "image"}, {"type": "text", "text": placeholder + text}]
    return message | {"content": parts}
