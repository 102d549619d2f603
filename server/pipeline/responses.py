"""What a pipeline returns."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(slots=True, kw_only=True)
class Response:
    """An answer. In a stream, the text, ids and log-probabilities are only what is new."""

    text: str = ""
    generate_token_len: int = 0  # so far
    input_token_len: int = 0
    finish_reason: Literal["stop", "length", "error"] | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None  # for each token, of the likeliest ids and of itself
    index: int = 0  # of the prompt
    cached_tokens: int = 0
    error_message: str | None = None

    def extend(self, later: Response) -> Response:
        """Add the next delta of a stream to this one."""
        self.text += later.text
        self.token_ids += later.token_ids
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.generate_token_len, self.input_token_len = later.generate_token_len, later.input_token_len
        self.finish_reason, self.error_message = later.finish_reason, later.error_message
        self.index, self.cached_tokens = later.index, later.cached_tokens
        return self


@dataclass(slots=True)
class Session(AbstractContextManager["Session"]):
    """A conversation. It lives here and not in the engine, whose prefix cache makes a further turn cheap."""

    history: list[tuple[str | tuple[Any, Any], str]] = field(default_factory=list)  # prompts and replies
    response: Response | None = None  # the latest

    def close(self) -> None:
        self.history, self.response = [], None

    def __exit__(self, *error: object) -> None:
        self.close()
