"""The fields of each body, with their types and bounds, and what they become in the neutral request."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from ....gpu.sampling import MAX_BIASES
from ...generate.errors import RequestError
from ...generate.request import (
    Conversation,
    Count,
    GenerationRequest,
    Json,
    SamplingParams,
    Stop,
    Stops,
    TopCount,
)
from ...limits import MAX_CHOICES, MAX_SALT_CHARACTERS, MAX_TOOLS
from ...text.templates.template import OWN_VARIABLES
from .formats import ResponseFormat, constraint_of
from .messages import ContentPart, FunctionTool, Message, Messages, NamedTool, ToolChoice

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default but the end of the session

Bias = Annotated[float, Meta(ge=-100, le=100)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARACTERS)]
# A union may hold only one kind of list, so `each_prompt` tells the four forms apart.
Prompts = str | list[str | int | list[int]]
Truncation = Annotated[int, Meta(ge=-1)]  # -1 is to what fits
Tools = Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationFields(SamplingParams, kw_only=True):
    """What the bodies that generate have in common."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    return_token_ids: bool = False
    stop: Stop | Stops = ""
    min_new_tokens: Count = 0
    response_format: ResponseFormat | None = None
    guided_whitespace_pattern: str | None = None  # between the tokens of a JSON format
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=MAX_BIASES)] = field(default_factory=dict)
    priority: Priority = 0
    cache_salt: Salt = ""
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Literal["left", "right"] = "left"

    def neutral(self, **more: Any) -> GenerationRequest:
        sampling = SamplingParams(**{name: getattr(self, name) for name in SamplingParams.__struct_fields__})
        names = {"constraint": "response_format", "truncate_to": "truncate_prompt_tokens"}
        if self.min_new_tokens >= self.min_tokens:
            sampling.min_tokens, names["min_tokens"] = self.min_new_tokens, "min_new_tokens"
        try:
            biases = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("The keys of `logit_bias` must be token ids.", param="logit_bias") from None
        return GenerationRequest(
            model=self.model,
            sampling=sampling,
            logit_bias=biases,
            constraint=constraint_of(self.response_format, self.guided_whitespace_pattern),
            stops=[self.stop] if isinstance(self.stop, str) else self.stop,
            priority=self.priority,
            cache_salt=self.cache_salt.encode(),
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            field_names=names,
            **more,
        )


class CompletionRequest(GenerationFields, kw_only=True):
    prompt: Prompts
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def translate(self) -> GenerationRequest:
        default = max(DEFAULT_COMPLETION_TOKENS, self.min_tokens, self.min_new_tokens)
        return self.neutral(
            inputs=self._prompts(),
            add_special_tokens=self.add_special_tokens,
            max_tokens=default if self.limit is None else self.limit,
            clamp_max_tokens=self.limit is None,
            logprobs=self.logprobs,
            echo=self.echo,
            **_scoring(self, echoed=self.echo and self.logprobs is not None),
        )

    def _prompts(self) -> list[str | list[int]]:
        prompts = each_prompt(self.prompt, "prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            reason = f"The number of prompts times `n` must be at most {MAX_CHOICES}."
            raise RequestError(reason, param="prompt")
        return prompts


class ChatFields(GenerationFields, kw_only=True):
    """What the bodies that answer a conversation have in common, on every API."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: str | float | None = None
    verbosity: str | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    include_reasoning: bool = True
    separate_reasoning: bool = True

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def answering(self, chat: Conversation, **more: Any) -> GenerationRequest:
        chat.parallel_tool_calls &= self.parallel_tool_calls
        shown = "separate" if self.separate_reasoning else "inline"
        reasoning = shown if self.include_reasoning else "hidden"
        return self.neutral(
            inputs=chat, max_tokens=self.limit, reasoning=reasoning, streams_calls=self.stream, **more
        )


class ChatRequest(ChatFields, kw_only=True):
    messages: Messages
    system: str = ""
    logprobs: bool = False
    top_logprobs: TopCount = 0
    prompt_logprobs: TopCount | None = None
    tools: Tools = field(default_factory=list)
    tool_choice: ToolChoice = "auto"

    def translate(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        chat, choice = _conversation(self, self.messages), self.tool_choice
        if isinstance(choice, str):
            chat.tool_choice = choice
        elif isinstance(choice, NamedTool):
            chat.require_call(choice.function.name)
        else:
            chat.tool_choice = choice.allowed_tools.mode
            chat.allowed_tools = {tool.function.name for tool in choice.allowed_tools.tools}
        return self.answering(chat, logprobs=self.top_logprobs if self.logprobs else None, **_scoring(self))


class TokenizeRequest(msgspec.Struct, kw_only=True):
    """It has every field that a chat's prompt depends on."""

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default, to a prompt and not to messages
    messages: Messages | None = None
    tools: Tools = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    chat_template_kwargs: Json = field(default_factory=dict)
    system: str = ""
    enable_thinking: bool | None = None
    reasoning_effort: str | float | None = None
    verbosity: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False

    def conversation(self) -> Conversation | None:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either `prompt` or `messages`.", param="prompt")
        if self.system and not self.messages:
            raise RequestError("`system` goes with `messages`, and not with `prompt`.", param="system")
        if self.tool_choice == "none":
            self.tools = []
        return _conversation(self, self.messages) if self.messages else None


class DetokenizeRequest(msgspec.Struct, kw_only=True):
    model: str = ""
    tokens: list[int]
    skip_special_tokens: bool = False


def each_prompt(given: Prompts, param: str) -> list[str | list[int]]:
    if isinstance(given, str):
        return [given]
    prompts = [item for item in given if not isinstance(item, int)]
    if not prompts:
        return [[item for item in given if isinstance(item, int)]]
    if len(prompts) < len(given):
        raise RequestError(f"`{param}` is a list of token ids or a list of prompts, not both.", param=param)
    return prompts


def _conversation(fields: ChatRequest | TokenizeRequest, messages: list[Message]) -> Conversation:
    listed = [message.for_template() for message in _with_system(messages, fields.system)]
    return conversation_of(
        fields, listed, msgspec.to_builtins(fields.tools), prefill=bool(messages[-1].prefix)
    )


def conversation_of(
    fields: ChatFields | TokenizeRequest, messages: list[Json], tools: list[Json], *, prefill: bool
) -> Conversation:
    continues = fields.continue_final_message or prefill
    if continues and fields.add_generation_prompt:
        reason = "`continue_final_message` and `add_generation_prompt` cannot both be true."
        raise RequestError(reason, param="continue_final_message")
    return Conversation(
        messages,
        tools,
        template_kwargs=_template_kwargs(fields),
        enable_thinking=fields.enable_thinking,
        reasoning_effort=fields.reasoning_effort,
        add_generation_prompt=fields.add_generation_prompt is not False,
        continue_final_message=continues,
    )


def _scoring(fields: ChatRequest | CompletionRequest, *, echoed: bool = False) -> Json:
    """A token's rank is known only among the alternatives, so there is always one."""
    if fields.prompt_logprobs is None:
        return {"score_prompt": echoed}
    if fields.stream:
        raise RequestError("`prompt_logprobs` come only in a plain reply.", param="prompt_logprobs")
    return {"score_prompt": True, "prompt_logprobs": max(fields.prompt_logprobs, 1)}


def _with_system(messages: list[Message], system: str) -> list[Message]:
    """It joins a system message that is there already, since many templates write only one."""
    if not system:
        return messages
    first = messages[0]
    if first.role not in ("system", "developer") or first.content is None:
        return [Message("system", system), *messages]
    given = first.content
    content = f"{system}\n\n{given}" if isinstance(given, str) else [ContentPart("text", system), *given]
    return [msgspec.structs.replace(first, content=content), *messages[1:]]


def _template_kwargs(fields: ChatFields | TokenizeRequest) -> Json:
    given = fields.chat_template_kwargs
    options = [name for name in ("chat_template", "continue_final_message") if given.get(name)]  # to vLLM
    if name := next((name for name in (*OWN_VARIABLES, *options) if name in given), None):
        raise RequestError(f"`chat_template_kwargs` cannot set `{name}`.", param="chat_template_kwargs")
    return given if fields.verbosity is None else {"verbosity": fields.verbosity} | given
