"""A conversation with tools in it, as the prompt of any model.

A template that can list tools, write calls and join text parts does so. Whatever it does not support is
written into ordinary messages instead.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..tokenizer.control_tokens import ControlTokens, Rendered
from ..tokenizer.vocabulary import Vocabulary
from ..tools.formats import NAME, RESULT_TAGS, THINK, Thinking, ToolUse, as_json
from .capabilities import kind_of, probe_capabilities, tools_message
from .examples import learn
from .template import ChatTemplate, ConversationRefused

Json = dict[str, Any]

_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "thinking")


class ChatFormat:
    """Messages and tools are in OpenAI's shape. Arguments are an object, or else the text that is not one."""

    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        control: ControlTokens,
        stop_ids: Collection[int] = (),
    ) -> None:
        self._template, self._control, pieces = template, control, vocabulary.pieces
        specials = {
            pieces[token].decode(errors="replace"): token
            for token in vocabulary.special_ids
            if token < len(pieces) and pieces[token].strip()
        }
        stops = [text for text, token in specials.items() if token in stop_ids]
        learnt = learn(template, pieces, {*stops, *filter(None, [template.special_tokens.get("eos_token")])})
        self.tool_format, self.message_format, self.reasons = learnt.calls, learnt.message, learnt.reasons
        self.stop_ids = frozenset(pieces.index(stop.encode()) for stop in learnt.stops)  # besides the model's
        self._capabilities = caps = probe_capabilities(template, control, learnt.history)
        self._history = replace(learnt.history, object_arguments=not caps.supports_string_arguments)

        def special_in(*patterns: str) -> dict[str, int]:
            text = "\0".join(patterns)
            return {marker: token for marker, token in specials.items() if marker in text}

        thought = learnt.message.thought
        self._of_calls = special_in(*(each.text for each in (learnt.calls, *learnt.calls.variants)))
        self._of_thought = special_in(thought.opening, thought.closing, thought.gap)
        self._of_text = special_in(*learnt.message.frames)
        # The markers that are special tokens: a grammar names them by id, and the parser must be shown them.
        self.special_markers = self._of_calls | self._of_thought | self._of_text
        self._assistant_tokens = self._find_assistant_tokens(specials) - {*stops, *learnt.stops}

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
        messages = list(self._history.with_calls(messages) if writes_calls else self._inline_calls(messages))
        if tools and not caps.supports_tools:
            messages, tools = self._with_tools(messages, tools), []
        if image := placeholder and caps.image:
            messages = [_in_parts(message, placeholder) for message in messages]
        messages = list(map(self._history.with_reasoning, messages))
        text = self._template.render(messages, tools or None, variables, escaped=escaped)
        return text.replace(image + placeholder, placeholder) if image else text

    def thinking(self, prompt: str, continued: Json | None = None) -> Thinking:
        """Whether the answer starts inside its reasoning, may begin with some, or has none.

        The prompt ends with the text of any `continued` message. Earlier ones may only mention a marker.
        """
        thought, end = self.message_format.thought, prompt.rstrip()
        opening = thought.opening.strip()
        if continued:
            parts = [content] if isinstance(content := continued["content"], str) else content
            own = sum(len(part) + 1 for part in parts if isinstance(part, str))
            end = end[-(own + len(opening) + 1) :]
            return "begun" if end.rfind(opening) > end.rfind(thought.closing) else "never"
        if end.endswith(opening):
            return "begun"
        closed = end.endswith(thought.closing) and not self.message_format.has_channels
        return "maybe" if self.reasons and not closed else "never"

    def marker_ids(self, thinking: Thinking, use: ToolUse | None) -> frozenset[int]:
        """The special tokens that the parser of an answer must see."""
        markers = (
            self._of_text
            | (self._of_calls if use else {})
            | ({} if thinking == "never" else self._of_thought)
        )
        return frozenset(markers.values())

    def _find_assistant_tokens(self, specials: Collection[str]) -> set[str]:
        """The control tokens that an earlier answer keeps: those of reasoning or a call, never a turn's.

        An answer prints the ones that are not special, so clients send them back.
        """
        literals, caps = "\0".join(self._template.literals), self._capabilities
        tags = set(caps.answer_tokens)
        if caps.turn_tokens:  # or else the probes failed, and the template's own turns are not known
            tags |= {t for t in self._control.tokens if t not in specials and t in literals}
        tags -= caps.tool_tokens | {*RESULT_TAGS}
        tags |= {*self.tool_format.markers}
        opening, closing = self.message_format.thought.opening.strip(), self.message_format.thought.closing
        pair = {opening, closing} if closing.replace("/", "") == opening else set()
        # These stay even if a system prompt spells them, as Mistral's does.
        return (tags - caps.turn_tokens) | {THINK.opening, THINK.closing, *pair}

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
        if self._capabilities.supports_tools_as_text:
            system = tools_message(as_json(functions)) | {"content": first["content"] if has_system else ""}
            return [system, *messages[has_system:]]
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

    def _inline_calls(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Results with no role of their own share one user turn, since templates want roles to alternate."""
        results = []
        role = self.tool_format.result_role or ("tool" if self._capabilities.supports_tool_role else None)
        for message, following in zip(messages, [*messages[1:], {"role": "user"}], strict=True):
            if message.get("tool_calls"):
                yield from self._calling_turns(_joined(message))
            elif message["role"] != "tool":
                yield message
            elif role:
                yield {"role": role, "content": _joined(message)["content"]}
            else:
                results.append(f"\n{_joined(message)['content']}\n".join(RESULT_TAGS))
                if following["role"] != "tool":
                    yield {"role": "user", "content": "\n".join(results)}
                    results = []

    def _calling_turns(self, message: Json) -> Iterator[Json]:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        texts = [message["content"]] if message["content"] else []
        if self.tool_format.opening + self.tool_format.head == f"{NAME}\n":  # which is in the turn's header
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
