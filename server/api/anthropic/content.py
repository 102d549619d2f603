"""The parts of a request that are objects of their own: messages, their content blocks, and tools."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from ...generate.errors import RequestError, unsupported
from ...generate.request import ImageInput, Json
from ..blocks import unseal
from ..transcript import Content, Transcript, check_callers, function_tool, hosted_tool

# Claude Code begins its system prompt with this and a hash of the request, which would defeat the cache.
BILLING_HEADER = "x-anthropic-billing-header"
FAILED = "Error: "  # before a failed tool's result, since templates have no flag for it


def _invalid(reason: str) -> RequestError:
    return RequestError(reason, param="messages")


class BlockSource(msgspec.Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: str | list[ContentBlock] = ""


class ContentBlock(msgspec.Struct):
    """It has the fields of every type, so that another type can be refused by its name."""

    type: str
    text: str | None = None
    source: BlockSource | str | None = None  # of an image or a document
    transformations: Json | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None  # of a call
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None  # of a result
    content: str | list[ContentBlock] | Json | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None

    def need(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise _invalid(f"A block of type '{self.type}' needs `{name}`.")
        return value

    def parts(self) -> Content:
        if self.type == "text":
            return [self.need("text")]
        if self.type not in ("image", "document"):
            raise _invalid(
                f"A block of type {self.type[:64]!r} is not served. Any message may have 'text'; a user's "
                "also 'image', 'document' and 'tool_result'; and an assistant's 'thinking' and 'tool_use'."
            )
        if not isinstance(source := self.source, BlockSource):
            raise _invalid(f"A block of type '{self.type}' needs an object as its `source`.")
        return [self._image(source)] if self.type == "image" else self._document(source)

    def result(self) -> Content:
        if isinstance(self.content, dict):
            raise _invalid("The `content` of a 'tool_result' is a string or a list of blocks.")
        parts = _parts(self.content or "")
        if not (self.is_error or self.status == "failed"):
            return parts
        return [FAILED + parts[0], *parts[1:]] if isinstance(parts[0], str) else [FAILED, *parts]

    def _image(self, source: BlockSource) -> ImageInput:
        if (self.transformations or {}).get("oversized_image") == "error":
            raise unsupported("messages.transformations", "An image is always scaled to the model's size.")
        if source.type not in ("base64", "url"):
            raise _invalid(f"An image's source is 'base64' or 'url', not {source.type[:64]!r}.")
        inline = source.type == "base64"
        return ImageInput(f"data:{source.media_type};base64,{source.data}" if inline else source.url)

    def _document(self, source: BlockSource) -> Content:
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            raise unsupported("messages.citations", "Ask for quotations in the prompt.")
        if source.type not in ("text", "content"):
            raise _invalid(
                "A document's source is 'text' or 'content'. Send a PDF as its text, or as images."
            )
        body = _parts(source.data if source.type == "text" else source.content)
        heading = "\n".join(filter(None, [self.title, self.context]))
        return [heading, *body]


def _parts(content: str | Iterable[ContentBlock]) -> Content:
    return [content] if isinstance(content, str) else [part for block in content for part in block.parts()]


def system_text(content: str | list[ContentBlock]) -> Content:
    if isinstance(content, str):
        return [content]
    return _parts(block for block in content if not (block.text or "").startswith(BILLING_HEADER))


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]
    clear_at: Literal["never"] | None = None
    output_config: None = None

    def blocks(self, kind: str) -> Iterator[ContentBlock]:
        return (block for block in self.content if isinstance(block, ContentBlock) and block.type == kind)

    def add_to(self, transcript: Transcript) -> None:
        if self.role == "system" or isinstance(self.content, str):
            transcript.say(self.role, system_text(self.content))
            return
        if self.role == "user":
            for block in self.blocks("tool_result"):  # first, as they must follow their calls
                transcript.result(block.need("tool_use_id"), block.result())
            taken: tuple[str, ...] = ("tool_result",)
        else:
            for block in self.blocks("thinking"):
                transcript.think(block.need("thinking") or unseal(block.signature))
            for block in self.blocks("tool_use"):
                transcript.call(block.need("id"), block.need("name"), block.need("input"))
            taken = ("thinking", "redacted_thinking", "tool_use")  # only Anthropic can read a redacted one
        rest = [block for block in self.content if block.type not in taken]
        if rest or not self.content:
            transcript.say(self.role, _parts(rest))


class ToolDefinition(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    eager_input_streaming: bool | None = None

    def neutral(self) -> Json:
        if self.type not in (None, "custom"):
            raise hosted_tool(self.type or "")
        if self.input_schema is None:
            raise RequestError(f"The tool {self.name[:128]!r} needs an `input_schema`.", param="tools")
        check_callers(self.name, self.allowed_callers)
        examples = (f"Example: {msgspec.json.encode(each).decode()}" for each in self.input_examples or ())
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        return function_tool(
            self.name, description, self.input_schema, strict=self.strict, deferred=self.defer_loading
        )
