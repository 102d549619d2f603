"""What the bodies of Anthropic's API and of Responses have in common: a chat's fields, for one answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..generate.errors import RequestError, unsupported
from ..generate.request import Conversation, GenerationRequest, Json
from .openai.formats import ResponseFormat
from .openai.requests import ChatFields


class TurnFields(ChatFields, kw_only=True):
    """So vLLM's extra fields, such as `top_k` and `chat_template_kwargs`, mean the same on every route."""

    n: Annotated[int, Meta(ge=1, le=1)] = 1
    return_token_ids: Literal[False] = False

    def turn(
        self, chat: Conversation, format: ResponseFormat | None, names: dict[str, str], **more: Any
    ) -> GenerationRequest:
        """`names` are this API's, of the neutral request's fields.

        Agents ask for as many tokens as their makers' own models allow, so the limit is cut to fit.
        """
        if format and self.response_format:
            reason = f"`{names['constraint']}` and another field both give a format. Send one."
            raise RequestError(reason, param=names["constraint"])
        self.response_format = format or self.response_format
        request = self.answering(chat, clamp_max_tokens=True, **more)
        request.field_names = {**request.field_names, **names}
        return request


def refuse(body: Json, remedies: Mapping[str, str]) -> None:
    """For an API's own fields that nothing here honours. One that is false or empty asks for nothing."""
    for name, remedy in remedies.items():
        if body.get(name):
            raise unsupported(name, remedy)
