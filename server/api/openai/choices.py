"""A part of an answer as the `choice` of a chat or of a completion."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import astuple

from ...engine.ipc.messages import Token
from ...generate.parts import Part, ToolCallDelta
from .responses import (
    AssistantMessage,
    ChatChoice,
    ChatLogprobs,
    FunctionCall,
    TextChoice,
    TextLogprobs,
    TokenLogprob,
    ToolCall,
)

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _Choices:
    """`token_lists` gives a choice's lists that have an item for each token, in the order of its JSON.

    `whole` gives a choice with `gap` in place of each.
    """

    def __init__(self, pieces: list[bytes], *, logprobs: int | None, token_ids: bool) -> None:
        """`logprobs` is the number of alternatives. A token may have more, for `prompt_logprobs`."""
        self._with_logprobs, self._alternatives = logprobs is not None, logprobs
        self.has_token_lists = self._with_logprobs or token_ids
        self._pieces, self._with_token_ids = pieces, token_ids

    def _token_ids(self, part: Part) -> list[int] | UnsetType:
        return [token.id for token in part.tokens[part.from_prompt :]] if self._with_token_ids else UNSET

    def _id_lists(self, part: Part) -> list[list[Any]]:
        return [ids] if isinstance(ids := self._token_ids(part), list) else []


class TextChoices(_Choices):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    logprob_bytes = 40  # of JSON, about

    def whole(self, index: int, part: Part, gap: list[Any]) -> TextChoice:
        logprobs = TextLogprobs(gap, gap, gap, gap) if self._with_logprobs else None
        return TextChoice(index, part.text, logprobs, part.finish, gap if self._with_token_ids else UNSET)

    def token_lists(self, part: Part, *, first: bool) -> list[list[Any]]:
        return [*(astuple(self._logprobs(part, first)) if self._with_logprobs else ()), *self._id_lists(part)]

    def chunk(self, index: int, part: Part, *, first: bool) -> TextChoice:
        logprobs = self._logprobs(part, first) if self._with_logprobs else None
        return TextChoice(index, part.text, logprobs, part.finish, self._token_ids(part))

    def _logprobs(self, part: Part, first: bool) -> TextLogprobs:
        values: list[float | None] = [max(token.logprob, LOWEST_LOGPROB) for token in part.tokens]
        tops: list[dict[str, float] | None] = [self._top(token) for token in part.tokens]
        if first and part.from_prompt:  # nothing predicts the prompt's first token
            values[0] = tops[0] = None
        names = [token_name(self._pieces[token.id]) for token in part.tokens]
        return TextLogprobs(names, values, tops, list(part.offsets))

    def _top(self, token: Token) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Where two share a name, the likelier keeps it."""
        top: dict[str, float] = {}
        for token_id, logprob in (*token.top[: self._alternatives], (token.id, token.logprob)):
            top.setdefault(token_name(self._pieces[token_id]), max(logprob, LOWEST_LOGPROB))
        return top


class ChatChoices(_Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    logprob_bytes = 80

    def whole(self, index: int, part: Part, gap: list[Any]) -> ChatChoice:
        content = None if part.calls and not part.text else part.text
        calls = [_tool_call(call, UNSET) for call in part.calls]
        reasoning = part.reasoning or UNSET
        message = AssistantMessage("assistant", content, reasoning, calls or UNSET, None, reasoning)
        logprobs = ChatLogprobs(gap) if self._with_logprobs else None
        token_ids = gap if self._with_token_ids else UNSET
        return ChatChoice(index, logprobs, part.finish, token_ids, message=message)

    def token_lists(self, part: Part, *, first: bool) -> list[list[Any]]:
        logprobs = self._logprobs(part)
        return [*([logprobs.content] if logprobs else ()), *self._id_lists(part)]

    def chunk(self, index: int, part: Part, *, first: bool) -> ChatChoice:
        # The role goes with the first token and not before it: load generators time the first chunk.
        delta = AssistantMessage("assistant" if first else UNSET)
        if part.reasoning:
            delta.reasoning_content = delta.reasoning = part.reasoning
        elif part.calls:
            delta.tool_calls = [_tool_call(call, call.index) for call in part.calls]
        else:
            delta.content = part.text
        return ChatChoice(index, self._logprobs(part), part.finish, self._token_ids(part), delta)

    def _logprobs(self, part: Part) -> ChatLogprobs | None:
        if not self._with_logprobs:
            return None
        return ChatLogprobs(token_logprobs(self._pieces, part.tokens, self._alternatives))


Choices = ChatChoices | TextChoices


def token_logprobs(
    pieces: list[bytes], tokens: Sequence[Token], alternatives: int | None = None
) -> list[TokenLogprob]:
    def entry(token_id: int, logprob: float) -> TokenLogprob:
        piece = pieces[token_id]
        return TokenLogprob(token_name(piece), max(logprob, LOWEST_LOGPROB), list(piece))

    entries = [entry(token.id, token.logprob) for token in tokens]
    for each, token in zip(entries, tokens, strict=True):
        each.top_logprobs = [entry(*top) for top in token.top[:alternatives]]
    return entries


def _tool_call(delta: ToolCallDelta, index: int | UnsetType) -> ToolCall:
    if delta.name is None:
        return ToolCall(index=index, function=FunctionCall(arguments=delta.arguments))
    function = FunctionCall(name=delta.name, arguments=delta.arguments)
    return ToolCall(index=index, id=f"call_{secrets.token_hex(12)}", type="function", function=function)


def token_name(piece: bytes) -> str:
    """A token's text, or OpenAI's spelling of one that is not whole characters."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
