"""The fields of a body, and what they become in the neutral request."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, field

from ...generate.errors import RequestError, unsupported
from ...generate.request import Conversation, Count, GenerationRequest, Json, Stops
from ...limits import MAX_MESSAGES, MAX_TOOLS
from ...text.templates.template import ChatTemplate
from ..openai.formats import JsonSchema, JsonSchemaFormat
from ..openai.requests import conversation_of
from ..transcript import Transcript
from ..turn_fields import TurnFields
from .content import ContentBlock, InputMessage, ToolDefinition, system_text

REFUSED = {
    "container": "The server runs no tool itself.",
    "mcp_servers": "Call them from the client, and list their tools in `tools`.",
    **dict.fromkeys(
        ["compaction", "resumption", "thread"], "Send all that the model is to see in `messages`."
    ),
}


class ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # the last is none, in one call
    budget_tokens: Count | None = None
    display: str | None = None


class SchemaFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: SchemaFormat | None = None
    task_budget: Json | None = None


class ToolSelection(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ContextManagement(msgspec.Struct):
    edits: list[Json] = []

    @property
    def changes_nothing(self) -> bool:
        """Claude Code asks to keep all thinking."""
        return all(edit.get("keep") in ("all", {"type": "all"}) for edit in self.edits)


class CountTokensRequest(TurnFields, kw_only=True):
    own_names: ClassVar[tuple[str, ...]] = ("system", "thinking")

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] = ""
    tools: Annotated[list[ToolDefinition], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolSelection = field(default_factory=ToolSelection)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: SchemaFormat | None = None  # the beta's name for `output_config.format`
    context_management: ContextManagement = field(default_factory=ContextManagement)
    cache_control: Any = None  # every prefix is cached

    def translate(self, template: ChatTemplate | None) -> GenerationRequest:
        config = self.output_config
        if config.task_budget:
            raise unsupported("output_config.task_budget", "Use `max_tokens`.")
        if not self.context_management.changes_nothing:
            raise unsupported("context_management", "Shorten `messages` in the client.")
        self.reasoning_effort = config.effort or self.reasoning_effort
        if thinking := self.thinking:  # without it, the template decides
            self.enable_thinking = thinking.type in ("enabled", "adaptive")
            if not self.enable_thinking:
                self.reasoning_effort = "none"  # for a model that has no switch
            elif thinking.budget_tokens is not None:
                self.thinking_token_budget = thinking.budget_tokens
        given = config.format or self.output_format
        format = JsonSchemaFormat(JsonSchema(given.schema)) if given else None
        names = {"constraint": "output_config.format"}
        request = self.turn(self._conversation(template), format, names)
        # Clients complete unfinished JSON, and so would run a call that broke off, short of some arguments.
        request.streams_calls &= all(tool.eager_input_streaming for tool in self.tools)
        return request

    def _conversation(self, template: ChatTemplate | None) -> Conversation:
        transcript = Transcript(template, "messages")
        transcript.say("system", system_text(self.system))
        for message in self.messages:
            message.add_to(transcript)
        prefill, choice = transcript.ends_in_prefill(), self.tool_choice
        tools = [tool.neutral() for tool in self.tools]
        chat = conversation_of(self, transcript.messages(), tools, prefill=prefill)
        chat.parallel_tool_calls = not choice.disable_parallel_tool_use
        if choice.type != "tool":
            chat.tool_choice = "required" if choice.type == "any" else choice.type
        elif choice.name is None:
            raise RequestError("A `tool_choice` of type 'tool' needs a `name`.", param="tool_choice")
        else:
            chat.require_call(choice.name)
        return chat


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stop_sequences: Stops = field(default_factory=list)  # it arrives as `stop`
    metadata: Any = None
    service_tier: Any = None
