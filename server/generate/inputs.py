"""From a conversation to a prompt: the checkpoint's chat template, tokenizer and image processor."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ... import NybbleError
from ...models.config import ModelConfig, read_config
from ..engine.ipc.messages import ImageTile
from ..limits import SLICE_TOKENS
from ..text.templates.choice import TemplateChoice
from ..text.templates.conversation import ChatFormat
from ..text.templates.template import OWN_VARIABLES, ConversationRefused
from ..text.tokenizer.chosen import open_tokenizer, with_named_template
from ..text.tokenizer.control_tokens import Rendered
from .defaults import read_defaults
from .errors import RequestError
from .request import ImageInput, Json

if TYPE_CHECKING:  # a text model imports nothing for images
    from ..images.loader import ImageLoader, TiledImage
    from ..images.prompt import ImageFormat

# Holds a prompt's tiles in memory for as long as it is being answered. Until then, only their files are.
ImageTiles = Callable[[], AbstractAsyncContextManager[tuple[ImageTile, ...]]]
no_tiles = cast(ImageTiles, partial(nullcontext, ()))

_refused = partial(RequestError, param="messages")


class ChatPrompt(NamedTuple):
    text: str  # to read: encoding it would make control tokens of what the messages spell
    ids: list[int]
    tiles: ImageTiles = no_tiles


class InputProcessor:
    """Never changed once loaded, so threads can share it. Its coroutines are for one event loop."""

    def __init__(
        self,
        folder: Path,
        template_choice: TemplateChoice | None = None,
        media_domains: Sequence[str] | None = (),
        config: ModelConfig | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        """Images are fetched only from `media_domains`. With None, only the program's own URLs are.

        The last two are defaults, for what a request leaves out.
        """
        self.config = config = config or read_config(folder)
        self.template_choice = with_named_template(folder, config, template_choice or TemplateChoice())
        self.tokenizer, self.chat_stops = open_tokenizer(folder, config, self.template_choice)
        self.defaults = read_defaults(folder, sampling or {})
        self._template_kwargs = dict(template_kwargs or {})
        if name := next(filter(self._template_kwargs.__contains__, OWN_VARIABLES), None):
            raise NybbleError(f"--default-chat-template-kwargs cannot set {name}")
        template, control = self.tokenizer.template, self.tokenizer.control
        self._chat = (
            ChatFormat(template, self.tokenizer.vocabulary, control, self.tokenizer.stop_ids)
            if template
            else None
        )
        self.is_multimodal = config.vision is not None
        self._image_format: ImageFormat | None = None
        self._image_loader: ImageLoader | None = None
        if config.vision:
            from ..images import loader, prompt, tiling

            tiler = tiling.read_tiling(folder, config.vision)
            self._image_format = prompt.ImageFormat(tiler, config.vision.tokens, self.tokenizer)
            self._image_loader = loader.ImageLoader(tiler, media_domains)

    @property
    def chat(self) -> ChatFormat:
        if self._chat is None:
            raise _refused("This model has no chat template. Use /v1/completions, or --chat-template.")
        return self._chat

    def chat_prompt(
        self,
        messages: Sequence[Json],
        tools: list[Json],
        template_kwargs: Mapping[str, Any],
        images: Sequence[TiledImage] = (),
        *,
        add_bos: bool = True,
        continues: bool = False,
    ) -> ChatPrompt:
        """`add_bos` is for a template that leaves BOS to the tokenizer. See `continue_final_message`."""
        sentinel = secrets.token_hex() if self._image_format else ""  # see images/prompt.py
        try:
            flattened = [self._flatten(message, sentinel) for message in messages]
            variables = {**self._template_kwargs, **template_kwargs}
            render = partial(self.chat.prompt, tools=tools, variables=variables, placeholder=sentinel)
            prompt = _continued(render, flattened) if continues else render(flattened)
        except ConversationRefused as error:
            raise _refused(f"The model's chat template refused the messages: {error}") from None
        first, *others = _split_at_images(prompt, sentinel, len(images)) if sentinel else [prompt]
        ids = self.tokenizer.encode_chat(first)
        if add_bos and self.template_choice.needs_prefix:
            ids[:0] = self.tokenizer.missing_prefix(ids)
        if not (self._image_format and self._image_loader):
            return ChatPrompt(prompt.text, ids)
        ids, ranges = self._image_format.encode(ids, others, [image.layout for image in images])
        tiles = partial(self._image_loader.tiles, images, ranges) if images else no_tiles
        return ChatPrompt(prompt.text, ids, tiles)

    def _flatten(self, message: Json, sentinel: str) -> Json:
        """With the sentinel in place of each image, and a content of one part as a string."""
        if not isinstance(parts := message["content"], list):
            return message
        if self._image_format and any(isinstance(part, ImageInput) for part in parts):
            parts = self._image_format.join(sentinel, [p if isinstance(p, str) else sentinel for p in parts])
        content = [{"type": "text", "text": text} for text in parts] if len(parts) > 1 else "".join(parts)
        return message | {"content": content}

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        size = len(self.tokenizer.vocabulary.pieces)
        slices = (ids[first : first + SLICE_TOKENS] for first in range(0, len(ids), SLICE_TOKENS))
        for token in (extreme(each) for each in slices for extreme in (min, max)):
            if not 0 <= token < size:
                reason = f"Token id {token} is outside the model's vocabulary of {size}."
                raise RequestError(reason, param=param)

    async def open_images(self, given: Sequence[ImageInput], caller: bytes, scope: bytes) -> list[TiledImage]:
        if not given:
            return []
        if self.config.skips_tower:
            raise _refused(
                f"The vision tower of {self.config.family} is not supported, so this model is served as text "
                "only: leave the `image_url` out."
            )
        if self._image_loader is None:
            raise _refused("This is a text model, so it cannot take an `image_url`.")
        return await self._image_loader.open(given, caller, scope)

    async def check_images(self, images: Sequence[TiledImage]) -> None:
        """This decodes them, so it comes after every cheaper check."""
        if images and self._image_loader:
            await self._image_loader.check(images)


def _continued(render: Callable[[list[Json]], Rendered], messages: list[Json]) -> Rendered:
    """The prompt up to the end of the last message's text, which a mark finds."""
    *earlier, last = messages
    if last.get("tool_calls"):
        raise _refused("A message with tool calls cannot be continued.")
    mark, given = secrets.token_hex(), last["content"]
    if isinstance(given, str):
        content: Any = f"{given}{mark} "
    else:
        content = [*given[:-1], given[-1] | {"text": f"{given[-1]['text']}{mark} "}]
    cuts = [text.rpartition(mark) for text in render([*earlier, last | {"content": content}])]
    if not all(found for _, found, _ in cuts):
        raise _refused("The model's chat template leaves the last message out, so it cannot be continued.")
    # A template that has trimmed the space after the mark would have trimmed the message's own.
    return Rendered(*(before.rstrip() if given and after[:1] != " " else before for before, _, after in cuts))


def _split_at_images(prompt: Rendered, sentinel: str, count: int) -> list[Rendered]:
    texts, escaped = (each.split(sentinel) for each in prompt)
    for written in (len(texts) - 1, len(escaped) - 1):
        if written != count:
            raise _refused(f"The model's chat template wrote {written} of the {count} images.")
    return list(map(Rendered, texts, escaped))
