"""The fields of each request, with their types and bounds."""

from __future__ import annotations

import secrets
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from ....gpu.sampling import MAX_BIASES, MAX_TOP_LOGPROBS, Sampling
from ...limits import MAX_CHOICES, MAX_MESSAGES, MAX_SAMPLES, MAX_STOP_CHARACTERS, MAX_STOPS, MAX_TOOLS
from ...text.templates.template import OWN_VARIABLES
from .errors import ApiError
from .messages import ContentPart, FunctionTool, Message, ResponseFormat, ToolChoice

GREEDY_BELOW = 1e-3  # dividing logits by less could overflow, and would only ever choose between ties
RANDOM_SEED = -1  # as in vLLM and llama.cpp
MAX_SALT_CHARACTERS = 1024
MAX_BAD_WORD_CHARACTERS = 128

Count = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_CHARACTERS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARACTERS)]
Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(msgspec.Struct, kw_only=True):
    renamed: ClassVar[dict[str, str]] = {}  # what other routes call its fields

    model: str = ""


class ScheduledRequest(Request, kw_only=True):
    """One that the engine works on."""

    priority: Priority = 0  # among one caller's requests, the lowest goes first
    cache_salt: Salt = ""  # cached prefixes are shared only by requests of one caller and one salt


class GenerationRequest(ScheduledRequest, kw_only=True):
    """What chat and completions share."""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    stop: Stops = ""
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    min_tokens: Count = 0
    min_new_tokens: Count = 0
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=MAX_BIASES)] = {}
    bad_token_ids: Annotated[list[int], Meta(max_length=MAX_BIASES)] = []
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BIASES)] = []
    thinking_token_budget: Annotated[int, Meta(ge=-1)] = -1  # none
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int = RANDOM_SEED

    def __post_init__(self) -> None:
        if not self.do_sample:
            self.temperature = 0.0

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
            seed=secrets.randbits(64) if self.seed == RANDOM_SEED else self.seed % 2**64,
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
    system: str = ""
    enable_thinking: bool | None = None
    reasoning_effort: str | float | None = None
    verbosity: str | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        self.messages = _with_system(self.messages, self.system)
        self.chat_template_kwargs = _variables(self)


class TokenizeRequest(Request, kw_only=True):
    """It has every field that a chat's prompt depends on."""

    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default, to a prompt and not to messages
    messages: Messages | None = None
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    system: str = ""
    enable_thinking: bool | None = None
    reasoning_effort: str | float | None = None
    verbosity: str | None = None
    return_token_strs: bool = False

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError("Give either `prompt` or `messages`.", param="prompt")
        if self.messages:
            self.messages = _with_system(self.messages, self.system)
        elif self.system:
            raise ApiError("`system` goes with `messages`, and not with `prompt`.", param="system")
        if self.add_special_tokens is None:
            self.add_special_tokens = not self.messages
        if self.tool_choice == "none":
            self.tools = []
        self.chat_template_kwargs = _variables(self)


class DetokenizeRequest(Request, kw_only=True):
    tokens: list[int]
    skip_special_tokens: bool = False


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


def _variables(request: ChatRequest | TokenizeRequest) -> dict[str, Any]:
    """Those of the template. One that it does not read is one that the model was not trained with."""
    given, effort, thinks = request.chat_template_kwargs, request.reasoning_effort, request.enable_thinking
    options = [name for name in ("chat_template", "continue_final_message") if given.get(name)]  # to vLLM
    if name := next((name for name in (*OWN_VARIABLES, *options) if name in given), None):
        raise ApiError(f"`chat_template_kwargs` cannot set `{name}`.", param="chat_template_kwargs")
    if thinks is None and effort is not None:
        thinks = effort != "none"
    fields = {"reasoning_effort": effort, "verbosity": request.verbosity}
    fields |= dict.fromkeys(["enable_thinking", "thinking"], thinks)  # Qwen's name, and DeepSeek's
    return {name: value for name, value in fields.items() if value is not None} | given


RequestType = type[ChatRequest] | type[CompletionRequest]
