"""What the front process knows of a checkpoint."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ...models.config import read_config
from ..api.openai.errors import ApiError
from ..api.openai.fields import read_defaults
from ..api.openai.messages import FunctionTool, ImageUrl, Message
from ..api.openai.requests import ChatRequest, Request, TokenizeRequest
from ..engine.ipc.messages import ImageTile
from ..text.templates.choice import TemplateChoice
from ..text.templates.conversation import ChatFormat
from ..text.templates.template import ConversationRefused
from ..text.tokenizer.chosen import open_tokenizer, with_named_template
from ..text.tokenizer.control_tokens import Rendered

if TYPE_CHECKING:
    from ..images.intake import ImageIntake, TiledImage
    from ..images.prompt import ImageFormat, Place

# Borrows a prompt's tiles for as long as it is being answered. Until then, it holds only their files.
ImageTiles = Callable[[], AbstractAsyncContextManager[tuple[ImageTile, ...]]]

IMAGE_BODY_BYTES = 64 << 20


def no_tiles() -> AbstractAsyncContextManager[tuple[ImageTile, ...]]:
    return nullcontext(())


class ChatPrompt(NamedTuple):
    text: str
    ids: list[int]
    tiles: ImageTiles = no_tiles


class Model:
    """Never changed once loaded, so threads can share it. Its coroutines are for one event loop."""

    def __init__(
        self,
        folder: Path,
        template_choice: TemplateChoice | None = None,
        media_domains: Sequence[str] | None = (),
    ) -> None:
        """Images are fetched only from `media_domains`. With None, only the program's own URLs are."""
        config = read_config(folder)
        self.template_choice = with_named_template(folder, config, template_choice or TemplateChoice())
        self.tokenizer, self.chat_stops = open_tokenizer(folder, config, self.template_choice)
        self.defaults = read_defaults(folder)
        template = self.tokenizer.template
        self._chat = (
            ChatFormat(template, self.tokenizer.vocabulary, self.tokenizer.control) if template else None
        )
        self._images: ImageFormat | None = None
        self._intake: ImageIntake | None = None
        if config.vision:
            from ..images import intake, prompt, tiling

            tiles = tiling.read_tiling(folder, config.vision)
            self._images = prompt.ImageFormat(tiles, config.vision.tokens, self.tokenizer)
            self._intake = intake.ImageIntake(tiles, media_domains)

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise ApiError(
                "This model has no chat template. Use /v1/completions, or --chat-template.", param="messages"
            )
        return self._chat

    @property
    def sees(self) -> bool:
        """Whether it is a vision model."""
        return self._intake is not None

    @property
    def image_bytes(self) -> int:
        """How much larger a body may be for its images."""
        return IMAGE_BODY_BYTES if self.sees else 0

    async def open_images(self, request: Request, caller: bytes, scope: bytes) -> list[TiledImage]:
        """Fetched and measured, which is all that the prompt needs."""
        if not (images := _images_of(request)):
            return []
        if self._intake is None:
            raise ApiError("This is a text model, so it cannot take an `image_url`.", param="messages")
        with _blaming_messages():
            return await self._intake.open([(image.url, image.max_tiles) for image in images], caller, scope)

    async def check_images(self, images: Sequence[TiledImage]) -> None:
        """This decodes them, so it comes after every cheaper check."""
        if images and self._intake:
            with _blaming_messages():
                await self._intake.check(images)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[FunctionTool],
        variables: Mapping[str, Any],
        images: Sequence[TiledImage] = (),
        *,
        add_opening: bool = True,
    ) -> ChatPrompt:
        """`add_opening` puts BOS before the prompt of a template that leaves that to the tokenizer."""
        mark = secrets.token_hex() if self._images else ""  # see images/prompt.py
        prompt = self._render(messages, tools, variables, mark)
        first, *others = _cut_at_images(prompt, mark, len(images)) if mark else [prompt]
        ids = self.tokenizer.encode_chat(first)
        if add_opening and self.template_choice.needs_opening:
            ids = self.tokenizer.missing_opening(ids) + ids
        if self._images is None:
            return ChatPrompt(prompt.text, ids)
        ids, places = self._images.encode(ids, others, [image.layout for image in images])
        return ChatPrompt(prompt.text, ids, partial(self._tiles, images, places) if images else no_tiles)

    def render(
        self, messages: Sequence[Message], tools: Sequence[FunctionTool], variables: Mapping[str, Any]
    ) -> str:
        """To read. Encoding it would make control tokens of what the messages spell."""
        return self._render(messages, tools, variables, "").text

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[FunctionTool],
        variables: Mapping[str, Any],
        mark: str,
    ) -> Rendered:
        join = partial(self._images.join, mark) if self._images and mark else None
        try:
            turns = [message.for_template(join) for message in messages]
            return self.chat.prompt(turns, msgspec.to_builtins(tools), variables, mark)
        except ConversationRefused as error:
            raise ApiError(
                f"The model's chat template refused the messages: {error}", param="messages"
            ) from None

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        size = len(self.tokenizer.vocabulary.pieces)
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise ApiError(f"Token id {token} is outside the model's vocabulary of {size}.", param=param)

    @asynccontextmanager
    async def _tiles(
        self, images: Sequence[TiledImage], places: Sequence[Place]
    ) -> AsyncIterator[tuple[ImageTile, ...]]:
        assert self._intake
        with _blaming_messages():
            async with self._intake.tiles(images, places) as tiles:
                yield tiles


def url_bytes(request: Request) -> int:
    """How much of its body is images."""
    return sum(len(image.url) for image in _images_of(request) if isinstance(image.url, str))


def _cut_at_images(prompt: Rendered, mark: str, count: int) -> list[Rendered]:
    texts, escaped = (each.split(mark) for each in prompt)
    for written in (len(texts) - 1, len(escaped) - 1):
        if written != count:
            raise ApiError(
                f"The model's chat template wrote {written} of the {count} images.", param="messages"
            )
    return list(map(Rendered, texts, escaped))


def _images_of(request: Request) -> list[ImageUrl]:
    messages = request.messages if isinstance(request, ChatRequest | TokenizeRequest) else None
    return [image for message in messages or () for image in message.images()]


@contextmanager
def _blaming_messages() -> Iterator[None]:
    from ..images.intake import IntakeFull
    from ..images.reading import ImageRefused

    try:
        yield
    except ImageRefused as refusal:
        raise ApiError(str(refusal), param="messages") from None
    except IntakeFull as full:
        raise ApiError(str(full), status=429, code="queue_full") from None
