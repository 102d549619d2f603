"""The former interface of `InputProcessor`, for the tests that still call it. The product does not."""

from __future__ import annotations

from typing import Any

from .inputs import ChatPrompt, InputProcessor


class Model(InputProcessor):
    def chat_prompt(self, messages: Any, *rest: Any, **named: Any) -> ChatPrompt:
        listed = [each if isinstance(each, dict) else each.for_template() for each in messages]
        return super().chat_prompt(listed, *rest, **named)

    def render(self, *arguments: Any) -> str:
        return self.chat_prompt(*arguments).text
