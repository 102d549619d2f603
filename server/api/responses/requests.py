"""The fields of a body, and what they become in the neutral request."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, field

from ...generate.errors import RequestError, unsupported
from ...generate.request import Conversation, GenerationRequest, Json, TopCount
from ...limits import MAX_MESSAGES, MAX_TOOLS
from ...text.templates.template import ChatTemplate
from ..openai import formats
from ..openai.requests import conversation_of
from ..transcript import Transcript
from ..turn_fields import TurnFields
from .items import ChosenTools, InputItem, ResponseTool, add_items, full_name

REFUSED = {
    "background": "Stream the response, or wait for it.",
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send `instructions` and `input`.",
    "context_management": "Shorten `input` in the client.",
    "previous_input_messages": "Put them in `input`.",
}
Metadata = Annotated[dict[str, str], Meta(max_length=16)]
ToolChoice = Literal["none", "auto", "required"] | ChosenTools


class OutputFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None  # a schema is always enforced

    def neutral(self) -> formats.ResponseFormat | None:
        if self.type != "json_schema":
            return formats.JsonObjectFormat(self.schema) if self.type == "json_object" else None
        if self.schema is None:
            raise RequestError("A format of type 'json_schema' needs a `schema`.", param="text.format")
        return formats.JsonSchemaFormat(formats.JsonSchema(self.schema))


class TextConfig(msgspec.Struct, omit_defaults=True):
    format: OutputFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(msgspec.Struct, omit_defaults=True):
    """`summary` is ignored, since the reasoning itself is sent."""

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class ResponseRequest(TurnFields, kw_only=True):
    own_names: ClassVar[tuple[str, ...]] = ("instructions", "reasoning")

    input: str | Annotated[list[InputItem], Meta(max_length=MAX_MESSAGES)] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None  # it arrives as `max_tokens`
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: list[str] = field(default_factory=list)
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Metadata = field(default_factory=dict)
    prompt_cache_options: Json = field(default_factory=dict)
    # None of these can change the answer. Every prefix is cached, and only hosted tools' calls are limited.
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    max_tool_calls: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    user: Any = None

    @property
    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def namespaced(self) -> dict[str, tuple[str, str]]:
        """The namespace and the name of each function that has both, by what the model calls it."""
        spaces = (tool for tool in self.tools if tool.type == "namespace")
        pairs = ((space.name, tool.name) for space in spaces for tool in space.tools or ())
        return {full_name(*pair): pair for pair in pairs}

    def translate(
        self, template: ChatTemplate | None, earlier: Sequence[InputItem], items: Sequence[InputItem]
    ) -> GenerationRequest:
        """`items` are its own, with each reference resolved. Earlier instructions do not carry over."""
        if self.prompt_cache_options.get("prewarm"):
            raise unsupported("prompt_cache_options.prewarm", "Ask for one token.")
        if not (earlier or items):
            raise RequestError("Give an `input` or a `previous_response_id`.", param="input")
        transcript = Transcript(template, "input")
        transcript.say("system", [self.instructions or ""])
        add_items(transcript, [*earlier, *items])
        if self.reasoning.context == "current_turn":
            transcript.forget_earlier_reasoning()
        unfinished = bool(items) and items[-1].is_unfinished_answer
        prefill = unfinished and transcript.ends_in_prefill()  # as in vLLM
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        self.verbosity = self.text.verbosity or self.verbosity
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.turn(
            self._conversation(transcript.messages(), prefill),
            self.text.format.neutral() if self.text.format else None,
            {"messages": "input", "constraint": "text.format"},
            logprobs=self.top_logprobs if scored else None,
        )

    def _conversation(self, messages: list[Json], prefill: bool) -> Conversation:
        tools = list(islice((each for tool in self.tools for each in tool.neutral()), MAX_TOOLS + 1))
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"There may be {MAX_TOOLS} functions in all.", param="tools")
        chat = conversation_of(self, messages, tools, prefill=prefill)
        if isinstance(choice := self.tool_choice, str):
            chat.tool_choice = choice
        elif choice.type == "function":
            chat.require_call(choice.full_name)
        else:
            chat.tool_choice = choice.mode or "auto"
            chat.allowed_tools = {tool.full_name for tool in choice.tools or ()}
        return chat
