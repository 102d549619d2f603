"""The fields of each request, with their types and bounds."""

from __future__ import annotations

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...gpu.sampling import MAX_BIASES, MAX_TOP_LOGPROBS, Sampling
from ..limits import MAX_CHOICES, MAX_MESSAGES, MAX_SAMPLES, MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOOLS
from ..text.template import OWN_VARIABLES
from .errors import ApiError
from .messages import FunctionTool, Message, ResponseFormat, ToolChoice

GREEDY_BELOW = 1e-3  # dividing logits by less could overflow, and would only ever choose between ties
MAX_SALT_CHARACTERS = 1024

Count = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARACTERS)]
Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(msgspec.Struct, kw_only=True):
    model: str = ""


class GenerationRequest(Request, kw_only=True):
    """What chat and completions share."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    best_of: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = ""
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    min_tokens: Count = 0
    min_new_tokens: Count = 0
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=MAX_BIASES)] = {}
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int | None = None
    priority: Priority = 0  # among one caller's requests, the lowest goes first
    cache_salt: Salt = ""  # cached prefixes are shared only by requests of one caller and one salt

    def __post_init__(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise ApiError(
                "`best_of` is not supported unless it equals `n`.",
                param="best_of",
                code="unsupported_parameter",
            )

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def biases(self) -> dict[int, float]:
        try:
            return {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise ApiError("The keys of `logit_bias` must be token ids.", param="logit_bias") from None

    def sampling(self, vocab_size: int, top_logprobs: int) -> Sampling:
        return Sampling(
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            temperature=0.0 if self.temperature < GREEDY_BELOW else self.temperature,
            top_k=self.top_k if 0 < self.top_k < vocab_size else 0,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            top_logprobs=top_logprobs,
        )


class CompletionRequest(GenerationRequest, kw_only=True):
    # A union may hold only one kind of list, so `prompts` tells the four forms apart.
    prompt: str | list[str | int | list[int]]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopCount | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompts = [item for item in self.prompt if not isinstance(item, int)]
        if not prompts:
            return [[item for item in self.prompt if isinstance(item, int)]]
        if len(prompts) < len(self.prompt):
            raise ApiError("`prompt` is a list of token ids or a list of prompts, not both.", param="prompt")
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"The number of prompts times `n` must be at most {MAX_CHOICES}.", param="prompt")
        return prompts


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Messages
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        _check_variables(self.chat_template_kwargs)
        if self.enable_thinking is not None:
            self.chat_template_kwargs.setdefault("enable_thinking", self.enable_thinking)


class TokenizeRequest(Request, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    chat_template_kwargs: dict[str, Any] = {}
    return_token_strs: bool = False

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either `prompt` or `messages`.", param="prompt")
        _check_variables(self.chat_template_kwargs)


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]


def _check_variables(variables: dict[str, Any]) -> None:
    if name := next((name for name in OWN_VARIABLES if name in variables), None):
        raise ApiError(f"`chat_template_kwargs` cannot set `{name}`.", param="chat_template_kwargs")


RequestType = type[ChatRequest] | type[CompletionRequest]
