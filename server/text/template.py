"""Jinja chat templates, rendered as transformers renders them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ... import NybbleError

OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")  # a caller cannot set these


class ConversationRefused(Exception):
    """The template would not or could not render these messages."""


class ChatTemplate:
    """A template comes with the checkpoint, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_strftime_now)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise NybbleError(f"the chat template has an error on line {error.lineno}: {error}") from None
        # OpenAI renamed the system role. A template that does not know the new name may drop the message.
        self._developer_role = "developer" if "'developer'" in source.replace('"', "'") else "system"

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt after which the model speaks as the assistant, or else the messages alone."""
        messages = [
            {**message, "role": self._developer_role} if message["role"] == "developer" else message
            for message in messages
        ]
        try:
            return self._template.render(
                variables or {},
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template's expressions can raise anything that Python's can
            raise ConversationRefused(str(error)) from error


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by Jinja as an instance attribute)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
