"""Replies and their chunks. A field left UNSET is not sent. None of these is ever in a reference cycle."""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from ...generate.parts import FinishReason

AnyChoice = TypeVar("AnyChoice")


class FunctionCall(msgspec.Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(msgspec.Struct, kw_only=True):
    """In a stream, a piece of one: it has an `index`, and only the first has the id, type and name."""

    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(msgspec.Struct, gc=False):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET  # vLLM's name for the same text


class TokenLogprob(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list[TokenLogprob] | UnsetType = UNSET


class ChatLogprobs(msgspec.Struct):
    content: list[TokenLogprob]
    refusal: None = None


class TextLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(msgspec.Struct):
    logprob: float
    rank: int | None  # from 1, if it is among the alternatives
    decoded_token: str


# Encoded already: see prompt_logprobs.py.
PromptPositions = list[dict[int, RankedLogprob] | None] | UnsetType


class TextChoice(msgspec.Struct, gc=False):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptPositions = UNSET


class ChatChoice(msgspec.Struct, gc=False):
    """A plain reply's has the `message`, and a chunk's the `delta`."""

    index: int
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: list[int] | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET
    message: AssistantMessage | UnsetType = UNSET


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Completion(msgspec.Struct, Generic[AnyChoice], gc=False):
    """A plain reply, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[AnyChoice]
    usage: Usage | UnsetType = UNSET
    prompt_logprobs: PromptPositions = UNSET  # of a chat
