"""Jinja chat templates, rendered as transformers renders them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from .... import NybbleError
from ..tokenizer.control_tokens import unescape
from .budget import VALUE_SIZE, RenderBudget, RenderTimeout
from .sandbox import Sandbox, current_budget

MAX_SOURCE_CHARACTERS = 256 << 10  # the longest in use have about 20,000
MAX_REASON_CHARACTERS = 1000
MAX_NESTING = 1000  # of a value that `tojson` indents; Python's stack allows no more
OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")  # a caller cannot set these
PROBE = "nybble_probe"  # put in a test conversation, and looked for in its prompt


class ConversationRefused(Exception):
    """The template would not or could not render these messages."""


class ChatTemplate:
    """A template comes with the checkpoint, so it runs in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self.special_tokens = source, special_tokens
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise NybbleError(
                f"the chat template has {len(source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}"
            )
        environment = Sandbox([loopcontrols, _GenerationBlock])
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        try:
            tree = environment.parse(source)
            self.literals = _literals(tree)
            self._template = environment.load(tree)
        except jinja2.TemplateSyntaxError as error:
            raise NybbleError(
                f"the chat template has an error on line {error.lineno}: {_reason(error)}"
            ) from None
        except Exception as error:  # Jinja generates Python, whose compiler has rules and limits of its own
            raise NybbleError(f"the chat template cannot be compiled: {_reason(error)}") from None
        # OpenAI renamed the system role. A template that does not know the new name may drop the message.
        self._developer_role = "developer" if "'developer'" in source.replace('"', "'") else "system"
        # Some vision models' templates read only a list of parts, and render nothing for a string.
        self.needs_parts = False  # while probing
        plain = {"role": "user", "content": PROBE}
        self.needs_parts = PROBE not in self.probe([plain]) and PROBE in self.probe([as_parts(plain)])

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        escaped: bool = False,
    ) -> str:
        """The prompt. With `add_generation_prompt`, it ends by opening the assistant's turn."""
        messages = [
            {**message, "role": self._developer_role} if message["role"] == "developer" else message
            for message in messages
        ]
        if self.needs_parts:
            messages = list(map(as_parts, messages))
        outer = current_budget.set(RenderBudget((messages, tools, variables), len(messages)))
        try:
            text = self._template.render(
                {"add_generation_prompt": add_generation_prompt, **(variables or {})},
                messages=messages,
                tools=tools,
                documents=None,
            )
            # A template can spell half of a surrogate pair, which no tokenizer takes.
            (unescape(text) if escaped else text).encode()
        except RenderTimeout:
            raise
        except Exception as error:  # a template's expressions can raise anything that Python's can
            raise ConversationRefused(_reason(error)) from error
        finally:
            current_budget.reset(outer)
        return text

    def probe(self, messages: Sequence[Mapping[str, Any]], *arguments: Any, **named: Any) -> str:
        """As `render`, for a test conversation. The prompt is empty if the template refuses it."""
        try:
            return self.render(messages, *arguments, **named)
        except ConversationRefused:
            return ""


def with_tool_use(default: str | None, tool_use: str | None) -> str | None:
    """One source, in which a checkpoint's template named tool_use takes the conversations with tools."""
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops a template's last newline, and the one after each of these tags.
    tool_use, default = (source.removesuffix("\n") for source in (tool_use, default))
    return "{% if tools %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"


def as_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _literals(tree: nodes.Template) -> set[str]:
    """Its text, its strings, and the attributes that it reads."""
    return {
        *(node.data for node in tree.find_all(nodes.TemplateData)),
        *(node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)),
        *(node.attr for node in tree.find_all(nodes.Getattr)),
    }


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's tokens for training. Here it renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by Jinja as an instance attribute)

    def parse(self, parser: Parser) -> list[nodes.Node]:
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
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and sum(map(len, separators or ())) <= VALUE_SIZE:
        return encoder.encode(value)
    budget = current_budget.get()
    budget.check_size(MAX_NESTING * (indent if isinstance(indent, int) else len(indent or "")))
    return budget.join(encoder.iterencode(value))  # indentation can dwarf a client's deeply nested value


def _reason(error: Exception) -> str:
    text = unescape(str(error))[:MAX_REASON_CHARACTERS] or type(error).__name__
    return text.encode(errors="replace").decode()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
