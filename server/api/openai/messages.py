"""The parts of a chat request that are objects of their own: messages and tools."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...generate.errors import RequestError
from ...generate.request import ImageInput
from ...limits import MAX_MESSAGES

MAX_TILES = 128
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_invalid = partial(RequestError, param="messages")


class _OtherSizes(msgspec.Struct, kw_only=True):
    """Other servers' ways to size an image, which are refused."""

    max_long_side_pixel: Any = None
    min_pixels: Any = None
    max_pixels: Any = None
    max_slice_nums: Any = None
    resized_height: Any = None
    resized_width: Any = None

    def __post_init__(self) -> None:
        for name in _OtherSizes.__struct_fields__:
            _refuse(self, name, "Use `max_dynamic_patch` or `detail`")


class ImageUrl(_OtherSizes):
    # A string, but from `pipeline` also a path, a file's bytes or a PIL image.
    url: Annotated[Any, Meta(extra_json_schema={"type": "string"})]
    detail: str | None = None
    max_dynamic_patch: Annotated[int, Meta(ge=1, le=MAX_TILES)] | None = None  # LMDeploy's name
    min_dynamic_patch: Literal[1] | None = None


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def neutral(self) -> str | ImageInput:
        if self.type == "image_url":
            if (image := self.image_url) is None:
                raise _invalid("A content part of type 'image_url' needs `image_url`.")
            if isinstance(image, str):
                return ImageInput(image)
            return ImageInput(image.url, image.max_dynamic_patch or (1 if image.detail == "low" else None))
        if self.type in ("video", "video_url", "input_video"):
            raise _invalid("Videos are not served. Send some of the frames, each as an 'image_url' part.")
        if self.type not in ("text", "refusal"):
            raise _invalid(f"A content part's type is 'text' or 'image_url', not {self.type[:64]!r}.")
        text = self.text if self.type == "text" else self.refusal
        if text is None:
            raise _invalid(f"A content part of type '{self.type}' needs `{self.type}`.")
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
    prefix: bool | None = None  # DeepSeek's and Mistral's `continue_final_message`
    tools: Any = None
    task: Any = None
    audio: Any = None

    def __post_init__(self) -> None:
        _refuse(self, "tools", "Put them in the request's `tools`")
        _refuse(self, "task", "Say it in `content`")
        _refuse(self, "audio", "Send its transcript as `content`")

    @property
    def has_images(self) -> bool:
        return isinstance(self.content, list) and any(part.type == "image_url" for part in self.content)

    def for_template(self) -> dict[str, Any]:
        """As a message of a `Conversation`."""
        if self.has_images and self.role not in ("user", "tool"):
            raise _invalid(f"Images go in user and tool messages, not in {self.role} ones.")
        if self.function_call:
            raise _invalid("`function_call` is not supported. Use `tool_calls`.")
        if self.role != "assistant" and self.tool_calls:
            raise _invalid("Only an assistant message can have `tool_calls`.")
        if self.role != "assistant" and self.content is None:
            raise _invalid(f"A {self.role} message needs content.")
        given = self.content
        content = list(filter(None, map(ContentPart.neutral, given))) if isinstance(given, list) else given
        message: dict[str, Any] = {"role": self.role, "content": content or self.refusal or ""}
        if self.name:
            message["name"] = self.name
        # Templates read it by any of these names.
        reasoning = {name: text for name in _REASONING_FIELDS if (text := getattr(self, name))}
        if reasoning:
            message |= {"reasoning_content": next(iter(reasoning.values())), **reasoning}
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id or ""
        return message


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class Function(msgspec.Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        _refuse_deferral(self)
        if not _TOOL_NAME.fullmatch(self.name):
            raise ValueError("A function's name is 1 to 128 letters, digits or any of _ . : / -")


class FunctionTool(msgspec.Struct, omit_defaults=True):
    type: Literal["function"]
    function: Function
    defer_loading: bool | None = None

    def __post_init__(self) -> None:
        _refuse_deferral(self)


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


def _refuse(fields: msgspec.Struct, name: str, remedy: str) -> None:
    """For a field that changes the answer at another server."""
    if getattr(fields, name):
        raise ValueError(f"`{name}` is not supported. {remedy}")


def _refuse_deferral(tool: Function | FunctionTool) -> None:
    _refuse(tool, "defer_loading", "Send a tool only when the model is to see it")
    tool.defer_loading = None  # or a template would print it
