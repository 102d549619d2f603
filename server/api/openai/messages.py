"""The parts of a chat request that are objects of their own: messages, tools and the response format."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .errors import ApiError

MAX_TILES = 128
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PIXEL_FIELDS = (
    "max_long_side_pixel",
    "min_pixels",
    "max_pixels",
    "max_slice_nums",
    "resized_height",
    "resized_width",
)

Join = Callable[[Sequence[str | None]], list[str]]


class ImageUrl(msgspec.Struct):
    # A string, but from `pipeline` also a path, a file's bytes or a PIL image.
    url: Annotated[Any, Meta(extra_json_schema={"type": "string"})]
    detail: str | None = None
    max_dynamic_patch: Annotated[int, Meta(ge=1, le=MAX_TILES)] | None = None  # LMDeploy's name
    # Other servers' ways to size an image
    min_dynamic_patch: Literal[1] | None = None
    max_long_side_pixel: Any = None
    min_pixels: Any = None
    max_pixels: Any = None
    max_slice_nums: Any = None
    resized_height: Any = None
    resized_width: Any = None

    def __post_init__(self) -> None:
        for name in _PIXEL_FIELDS:
            _refuse(self, name, "Use `max_dynamic_patch` or `detail`")

    @property
    def max_tiles(self) -> int | None:
        return self.max_dynamic_patch or (1 if self.detail == "low" else None)


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def as_image(self) -> ImageUrl:
        if self.image_url is None:
            raise ApiError("A content part of type 'image_url' needs `image_url`.", param="messages")
        return ImageUrl(self.image_url) if isinstance(self.image_url, str) else self.image_url

    def as_text(self) -> str:
        if self.type not in ("text", "refusal"):
            raise ApiError(
                f"A content part's type is 'text' or 'image_url', not {self.type[:64]!r}.", param="messages"
            )
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise ApiError(f"A content part of type '{self.type}' needs `{self.type}`.", param="messages")
        return text


class EarlierFunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class EarlierToolCall(msgspec.Struct):
    function: EarlierFunctionCall
    id: str | None = None
    type: Literal["function"] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates write the arguments as JSON themselves, so a string would be quoted twice.

        Arguments that are no object stay text: a model wrote them, and the conversation must go on.
        """
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments, type=dict[str, Any] | None) or {}
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id or "", "type": "function", "function": function}


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None  # vLLM's name for `reasoning_content`
    thinking: str | None = None  # Ollama's
    function_call: Any = None
    prefix: Any = None
    tools: Any = None
    task: Any = None
    audio: Any = None

    def __post_init__(self) -> None:
        _refuse(self, "prefix", "A message cannot be continued: use /v1/completions")
        _refuse(self, "tools", "Put them in the request's `tools`")
        _refuse(self, "task", "Say it in `content`")
        _refuse(self, "audio", "Send its transcript as `content`")

    def images(self) -> list[ImageUrl]:
        parts = self.content if isinstance(self.content, list) else ()
        images = [part.as_image() for part in parts if part.type == "image_url"]
        if images and self.role not in ("user", "tool"):
            raise ApiError(f"Images go in user and tool messages, not in {self.role} ones.", param="messages")
        return images

    def for_template(self, join: Join | None = None) -> dict[str, Any]:
        """`join` makes the text parts of a message that has images, which it is given as None."""
        if self.function_call:
            raise ApiError("`function_call` is not supported. Use `tool_calls`.", param="messages")
        if self.role != "assistant" and self.tool_calls:
            raise ApiError("Only an assistant message can have `tool_calls`.", param="messages")
        if self.role != "assistant" and self.content is None:
            raise ApiError(f"A {self.role} message needs content.", param="messages")
        message: dict[str, Any] = {"role": self.role, "content": self._content(join) or self.refusal or ""}
        if self.name:
            message["name"] = self.name
        # Templates read it by any of these names.
        thoughts = {name: text for name in _REASONING_FIELDS if (text := getattr(self, name))}
        if thoughts:
            message |= {"reasoning_content": next(iter(thoughts.values())), **thoughts}
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id or ""
        return message

    def _content(self, join: Join | None) -> str | list[dict[str, str]] | None:
        if not isinstance(self.content, list):
            return self.content
        if join and self.images():
            texts = join([None if part.type == "image_url" else part.as_text() for part in self.content])
        else:
            texts = [text for part in self.content if (text := part.as_text())]
        return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        _load_at_once(self)
        if not _TOOL_NAME.fullmatch(self.name):
            raise ValueError("A function's name is 1 to 128 letters, digits or any of _ . : / -")


class FunctionTool(msgspec.Struct, omit_defaults=True):
    type: Literal["function"]
    function: Function
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        _load_at_once(self)


class FunctionName(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct, tag="function"):
    function: FunctionName


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedToolsChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice


class TextFormat(msgspec.Struct, tag="text"):
    pass


class JsonObjectFormat(msgspec.Struct, tag="json_object"):
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put one


class JsonSchema(msgspec.Struct):
    """A schema is always enforced, so `strict` changes nothing."""

    schema: dict[str, Any]


class JsonSchemaFormat(msgspec.Struct, tag="json_schema"):
    json_schema: JsonSchema


class RegexFormat(msgspec.Struct, tag="regex_schema"):
    regex_schema: Annotated[str, Meta(min_length=1)]


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat | RegexFormat


def _refuse(fields: msgspec.Struct, name: str, remedy: str) -> None:
    """For a field that changes the answer at another server."""
    if getattr(fields, name):
        raise ValueError(f"`{name}` is not supported. {remedy}")


def _load_at_once(tool: Function | FunctionTool) -> None:
    _refuse(tool, "defer_loading", "Send a tool only when the model is to see it")
    tool.defer_loading = None  # or a template would print it
