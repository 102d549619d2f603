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
from ..engine.messages import View
from ..text.chosen_tokenizer import open_tokenizer, with_named_template
from ..text.conversation import ChatFormat
from ..text.template import ConversationRefused
from ..text.template_choice import TemplateChoice
from .errors import ApiError
from .fields import read_defaults
from .messages import FunctionTool, ImageUrl, Message
from .requests import ChatRequest, Request, TokenizeRequest

if TYPE_CHECKING:
    from ..images.intake import Intake, Picture
    from ..images.prompt import PictureFormat, Place

# Borrows a prompt's views for as long as one choice is being answered. Until then, it holds only their files.
Views = Callable[[], AbstractAsyncContextManager[tuple[View, ...]]]

PICTURE_BODY_BYTES = 64 << 20


def no_views() -> AbstractAsyncContextManager[tuple[View, ...]]:
    return nullcontext(())


class ChatPrompt(NamedTuple):
    text: str
    ids: list[int]
    views: Views = no_views


class Model:
    """Never changed once loaded, so threads can share it. Its coroutines are for one event loop."""

    def __init__(
        self,
        folder: Path,
        template_choice: TemplateChoice | None = None,
        media_domains: Sequence[str] | None = (),
    ) -> None:
        """Pictures are fetched only from `media_domains`, or from any host if that is None."""
        config = read_config(folder)
        self.template_choice = with_named_template(folder, config, template_choice or TemplateChoice())
        self.tokenizer, self.chat_stops = open_tokenizer(folder, config, self.template_choice)
        self.defaults = read_defaults(folder)
        template = self.tokenizer.template
        self._chat = ChatFormat(template, self.tokenizer.vocabulary) if template else None
        self._pictures: PictureFormat | None = None
        self._intake: Intake | None = None
        if config.vision:
            from ..images import intake, prompt, tiling

            tiles = tiling.read_tiling(folder, config.vision)
            self._pictures = prompt.PictureFormat(tiles, config.vision.tokens, self.tokenizer)
            self._intake = intake.Intake(tiles, media_domains)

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
    def picture_bytes(self) -> int:
        """How much larger a body may be for its pictures."""
        return PICTURE_BODY_BYTES if self.sees else 0

    async def open_pictures(self, request: Request) -> list[Picture]:
        """Fetched and measured, which is all that the prompt needs."""
        if not (images := _images_of(request)):
            return []
        if self._intake is None:
            raise ApiError("This is a text model, so it cannot take an `image_url`.", param="messages")
        with _blaming_messages():
            return await self._intake.open([(image.url, image.most_tiles) for image in images])

    async def check_pictures(self, pictures: Sequence[Picture]) -> None:
        """This decodes them, so it comes after every cheaper check."""
        if pictures and self._intake:
            with _blaming_messages():
                await self._intake.check(pictures)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[FunctionTool],
        variables: Mapping[str, Any],
        pictures: Sequence[Picture] = (),
    ) -> ChatPrompt:
        if self._pictures is None:
            text = self.render(messages, tools, variables)
            return ChatPrompt(text, self._encode_chat(text))
        mark = secrets.token_hex()  # see images/prompt.py
        text = self.render(messages, tools, variables, mark)
        first, *others = text.split(mark)
        if len(others) != len(pictures):
            raise ApiError(
                f"The model's chat template wrote {len(others)} of the {len(pictures)} images.",
                param="messages",
            )
        ids, places = self._pictures.encode(self._encode_chat(first), others, [p.layout for p in pictures])
        return ChatPrompt(text, ids, partial(self._views, pictures, places) if pictures else no_views)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[FunctionTool],
        variables: Mapping[str, Any],
        mark: str = "",
    ) -> str:
        """`mark` is what stands for a picture."""
        join = partial(self._pictures.join, mark) if self._pictures else None
        try:
            turns = [message.for_template(join) for message in messages]
            return self.chat.render(turns, msgspec.to_builtins(tools), variables, mark)
        except ConversationRefused as error:
            raise ApiError(
                f"The model's chat template refused the messages: {error}", param="messages"
            ) from None

    def _encode_chat(self, rendered: str) -> list[int]:
        ids = self.tokenizer.encode(rendered)
        return self.tokenizer.missing_opening(ids) + ids if self.template_choice.needs_opening else ids

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        size = len(self.tokenizer.vocabulary.pieces)
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise ApiError(f"Token id {token} is outside the model's vocabulary of {size}.", param=param)

    @asynccontextmanager
    async def _views(
        self, pictures: Sequence[Picture], places: Sequence[Place]
    ) -> AsyncIterator[tuple[View, ...]]:
        assert self._intake
        with _blaming_messages():
            async with self._intake.views(pictures, places) as views:
                yield views


def url_bytes(request: Request) -> int:
    """How much of its body is pictures."""
    return sum(len(image.url) for image in _images_of(request) if isinstance(image.url, str))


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
