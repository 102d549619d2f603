"""The parts of a request that are objects of their own: input items and tools."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...generate.errors import RequestError
from ...generate.request import ImageInput, Json
from ...limits import MAX_TOOLS
from ..blocks import unseal
from ..transcript import Content, Role, Transcript, check_callers, function_tool, hosted_tool

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def _invalid(reason: str) -> RequestError:
    return RequestError(reason, param="input")


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a function: templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class InputPart(msgspec.Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None

    def neutral(self) -> str | ImageInput:
        if self.type == "input_image":
            if not self.image_url:
                raise _invalid("An 'input_image' needs `image_url`. The server keeps no files.")
            return ImageInput(self.image_url, 1 if self.detail == "low" else None)
        if self.type not in (*_TEXT_TYPES, "refusal"):
            kind = self.type[:64]
            raise _invalid(f"A part of type {kind!r} is not served. Send 'input_text' or 'input_image'.")
        name = "refusal" if self.type == "refusal" else "text"
        if (text := self.refusal if self.type == "refusal" else self.text) is None:
            raise _invalid(f"A part of type '{self.type}' needs `{name}`.")
        return text


def _parts(content: str | list[InputPart]) -> Content:
    return [content] if isinstance(content, str) else [part.neutral() for part in content]


class InputItem(msgspec.Struct, omit_defaults=True):
    """It has the fields of every type, since `type` itself may be left out. An output item reads as one."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None  # of reasoning
    encrypted_content: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Json | None = None
    output: str | list[InputPart] | Json | None = None

    @property
    def kind(self) -> str:
        bare = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if bare else "message")

    @property
    def is_unfinished_answer(self) -> bool:
        return self.role == "assistant" and self.status in ("in_progress", "incomplete")

    def need(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise _invalid(f"An item of type '{self.kind}' needs `{name}`.")
        return value

    def add_to(self, transcript: Transcript, *, continues: bool) -> None:
        match self.kind:
            case "message":
                role: Role = "system" if self.role == "developer" else self.need("role")
                transcript.say(role, _parts(self.need("content")), continues=continues)
            case "reasoning":
                sealed = unseal(self.encrypted_content)
                transcript.think(_text(self.content or "") or sealed or _text(self.summary or ""))
            case "function_call":
                name = full_name(self.namespace, self.need("name"))
                transcript.call(self.need("call_id"), name, self.need("arguments"))
            case "function_call_output":
                if isinstance(output := self.need("output"), dict):
                    raise _invalid("A function's `output` is a string or a list of parts.")
                transcript.result(self.need("call_id"), _parts(output))
            case other:
                raise _invalid(
                    f"An item of type {other[:64]!r} is not served. The types are 'message', 'reasoning', "
                    "'function_call', 'function_call_output' and 'item_reference'."
                )


def add_items(transcript: Transcript, items: Sequence[InputItem]) -> None:
    """A call that broke off is left out unless it was answered: the next item has its text."""
    answered = {item.call_id for item in items if item.kind == "function_call_output"}
    unfinished = False
    for item in items:
        if item.kind != "function_call" or item.status != "incomplete" or item.call_id in answered:
            item.add_to(transcript, continues=unfinished and item.role == "assistant")
            unfinished = item.is_unfinished_answer


def _text(content: str | list[InputPart]) -> str:
    return "\n".join(part for part in _parts(content) if isinstance(part, str))


class ResponseTool(msgspec.Struct, omit_defaults=True):
    """A function, or a namespace of them."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] | None = None

    def neutral(self) -> Iterator[Json]:
        if self.type != "namespace":
            yield self._function()
            return
        about = self.description and f"About all the {self.name} functions: {self.description}"
        for index, tool in enumerate(self.tools or ()):
            yield tool._function(self.name, None if index else about)  # once, as it can be long

    def _function(self, namespace: str | None = None, more: str | None = None) -> Json:
        if self.type != "function":
            raise hosted_tool(self.type)
        check_callers(self.name, self.allowed_callers)
        description = "\n\n".join(filter(None, [self.description, more])) or self.description
        name = full_name(namespace, self.name)
        return function_tool(
            name, description, self.parameters, strict=self.strict, deferred=self.defer_loading
        )


class ChosenTools(msgspec.Struct, omit_defaults=True):
    """One function, or `allowed_tools`."""

    type: Literal["function", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ChosenTools] | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name or "")
