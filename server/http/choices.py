"""A part of an answer as the `choice` of a chat or of a completion."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from ..engine.messages import Token
from .answer import FinishReason, Part

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(msgspec.Struct, kw_only=True):
    """A field left UNSET is not sent. Each choice has just one of `text`, `delta` and `message`."""

    index: int = 0
    text: str | UnsetType = UNSET
    delta: dict[str, str] | UnsetType = UNSET
    message: dict[str, str | None] | UnsetType = UNSET
    logprobs: dict[str, Any] | None = None
    finish_reason: FinishReason | None = None
    token_ids: list[int] | UnsetType = UNSET


class Choices:
    """Writes a completion's choices. A plain reply's is that of one chunk holding everything."""

    id_prefix: ClassVar[str] = "cmpl"
    whole_object: ClassVar[str] = "text_completion"
    chunk_object: ClassVar[str] = "text_completion"

    def __init__(self, pieces: list[bytes], *, logprobs: bool, token_ids: bool) -> None:
        self._pieces = pieces
        self._with_logprobs = logprobs
        self._with_token_ids = token_ids

    def whole(self, part: Part) -> Choice:
        return self.chunk(part, first=True)

    def chunk(self, part: Part, *, first: bool) -> Choice:
        choice = self._without_text(part, first)
        choice.text = part.text
        return choice

    def _without_text(self, part: Part, first: bool) -> Choice:
        choice = Choice(finish_reason=part.finish)
        if self._with_logprobs:
            choice.logprobs = self._logprobs(part, first)
        if self._with_token_ids:
            choice.token_ids = [token.id for token in part.tokens[part.echoed :]]
        return choice

    def _logprobs(self, part: Part, first: bool) -> dict[str, Any]:
        values: list[float | None] = [max(token.logprob, LOWEST_LOGPROB) for token in part.tokens]
        tops: list[dict[str, float] | None] = [self._top(token) for token in part.tokens]
        if first and part.echoed:  # nothing predicts the prompt's first token
            values[0] = tops[0] = None
        names = [self._name(token.id) for token in part.tokens]
        return {"tokens": names, "token_logprobs": values, "top_logprobs": tops, "text_offset": part.offsets}

    def _top(self, token: Token) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Where two share a name, the likelier keeps it."""
        top: dict[str, float] = {}
        for token_id, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._name(token_id), max(logprob, LOWEST_LOGPROB))
        return top

    def _name(self, token_id: int) -> str:
        """A token's text, or OpenAI's spelling of one that is not whole characters."""
        piece = self._pieces[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, part: Part) -> Choice:
        choice = self._without_text(part, True)
        choice.message = {"role": "assistant", "content": part.text, "refusal": None}
        return choice

    def chunk(self, part: Part, *, first: bool) -> Choice:
        # The role goes with the first token and not before it: load generators time the first chunk.
        choice = self._without_text(part, first)
        choice.delta = {"role": "assistant", "content": part.text} if first else {"content": part.text}
        return choice

    def _logprobs(self, part: Part, first: bool) -> dict[str, Any]:
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.top]}
            for token in part.tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._name(token_id),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._pieces[token_id]),
        }
