"""What the front process knows of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ...models.config import read_config
from ..text.chosen_tokenizer import open_tokenizer
from ..text.conversation import ChatFormat
from ..text.template import ConversationRefused
from ..text.template_choice import TemplateChoice
from .errors import ApiError
from .fields import read_defaults
from .messages import FunctionTool, Message


class Model:
    """Never changed once loaded, so threads can share it."""

    def __init__(self, folder: Path, template_choice: TemplateChoice | None = None) -> None:
        self.template_choice = template_choice or TemplateChoice()
        self.tokenizer, self.chat_stops = open_tokenizer(folder, read_config(folder), self.template_choice)
        self.defaults = read_defaults(folder)
        template = self.tokenizer.template
        self._chat = ChatFormat(template, self.tokenizer.vocabulary) if template else None

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or --chat-template.", param="messages"
            )
        return self._chat

    def render(
        self, messages: Sequence[Message], tools: Sequence[FunctionTool], variables: Mapping[str, Any]
    ) -> str:
        try:
            return self.chat.render(
                [message.for_template() for message in messages], msgspec.to_builtins(tools), variables
            )
        except ConversationRefused as error:
            raise ApiError(
                f"The model's chat template refused the messages: {error}", param="messages"
            ) from None

    def encode_chat(self, rendered: str) -> list[int]:
        ids = self.tokenizer.encode(rendered)
        return self.tokenizer.missing_opening(ids) + ids if self.template_choice.needs_opening else ids

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        size = len(self.tokenizer.vocabulary.pieces)
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise ApiError(f"Token id {token} is outside the model's vocabulary of {size}.", param=param)
