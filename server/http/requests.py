"""The fields of a request: their types and bounds, and which ones are refused."""

from __future__ import annotations

import logging
import re
import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...gpu.sampling import MAX_TOP_LOGPROBS, Sampling
from .errors import ApiError

log = logging.getLogger(__name__)

MAX_MESSAGES = 16_384
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGGED_FIELDS = 100
GREEDY_BELOW = 1e-3  # dividing logits by less could overflow, and would only ever choose between ties

# Fields of OpenAI's API and its common extensions that change what a request means and are not supported.
# Each is refused unless it has one of the values that change nothing.
UNSUPPORTED: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "suffix": [""],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "add_generation_prompt": [True],
    "add_special_tokens": [],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    "do_sample": [True],
    "documents": [[]],
    "grammar": [""],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "include_stop_str_in_output": [False],
    "json_schema": [],
    "min_new_tokens": [0],
    "min_tokens": [0],
    "prompt_logprobs": [],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
    "structured_outputs": [],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
}

Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Request(msgspec.Struct, kw_only=True):
    """What chat and completions share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = ""
    ignore_eos: bool = False
    return_token_ids: bool = False
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int | None = None

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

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


class CompletionRequest(Request, kw_only=True):
    # A union may hold only one kind of list, so `single_prompt` tells the four forms apart.
    prompt: str | list[str | int | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=0)] | None = None
    echo: bool = False
    logprobs: TopCount | None = None

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        ids = [item for item in self.prompt if isinstance(item, int)]
        if len(ids) < len(self.prompt):
            raise ApiError("Give one prompt in a request: a string or a list of token ids.", param="prompt")
        return ids


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None

    def for_template(self) -> dict[str, str]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise ApiError("Tool calls and their results are not supported.", param="messages")
        if self.content is None and self.role != "assistant":
            raise ApiError(f"A {self.role} message needs content.", param="messages")
        text = "".join(map(_text_of, self.content)) if isinstance(self.content, list) else self.content
        return {"role": self.role, "content": text or ""} | ({"name": self.name} if self.name else {})


def _text_of(part: ContentPart) -> str:
    if part.type != "text":
        raise ApiError(f"Only text content is supported, not {part.type[:64]!r}.", param="messages")
    if part.text is None:
        raise ApiError("A content part of type 'text' needs `text`.", param="messages")
    return part.text


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    echo: bool = False

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        if self.echo:
            raise ApiError("`echo` is supported only by /v1/completions.", param="echo")


RequestType = type[ChatRequest] | type[CompletionRequest]


class RequestReader:
    """Checks requests, and logs the name of each unknown field the first time that it is sent."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def read(self, body: dict[str, Any], shape: RequestType) -> ChatRequest | CompletionRequest:
        fields = {}
        for name, value in body.items():
            if value is None:
                continue
            if name in shape.__struct_fields__:
                # JSON has one kind of number, and some clients write 100 as 100.0.
                fields[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif name not in UNSUPPORTED:
                self._log_once(name[:64])
            elif value not in UNSUPPORTED[name]:
                raise ApiError(f"`{name}` is not supported.", param=name, code="unsupported_parameter")
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError as error:
            field = re.search(r"at `\$\.(\w+)[^`]*`$", str(error))
            raise ApiError(str(error), param=field[1] if field else None) from None

    def _log_once(self, name: str) -> None:
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            log.info("ignoring the unknown request field %a", name)
