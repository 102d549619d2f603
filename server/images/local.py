"""Images as a caller in Python gives them.

A list of messages may have come from a stranger, as JSON, so a string in one gets the server's rules. A tuple
or a `Path` can only be the program's own, and may name any file or host.
"""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import Image

from ... import NybbleError
from .reading import ImageRefused, read_pixels
from .sources import OwnUrl, fetch, is_data, is_remote, read_data_url, read_file

IMAGE_TOKEN = "<IMAGE_TOKEN>"  # LMDeploy's: where in a prompt an image goes

Json = dict[str, Any]
Source = str | PathLike[str] | bytes | Image.Image


def load_image(source: Source) -> Image.Image:
    """From a path, a URL, a data URL, a file's bytes or a PIL image: upright, in RGB, on white."""
    given = _own_source(source)
    try:
        if isinstance(given, OwnUrl):
            with ThreadPoolExecutor(1) as thread:  # this one may be running an event loop
                given = thread.submit(asyncio.run, fetch(given.address, None)).result()
        if isinstance(given, str | Path):
            given = read_data_url(given) if isinstance(given, str) else read_file(given)
        image = read_pixels(given).copy()
    except ImageRefused as refusal:
        raise NybbleError(f"the image {refusal}") from None
    image.info.clear()  # or its EXIF would turn it again
    return image


def encode_image_base64(source: Source) -> str:
    """As a PNG, for a URL that begins `data:image/png;base64,`."""
    load_image(source).save(file := BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def user_turn(prompt: tuple[Any, Any]) -> Json:
    """From a text and one or several images, in either order. The images come first in the message."""
    text, images = prompt if isinstance(prompt[0], str) else prompt[::-1]
    if not isinstance(text, str):
        raise NybbleError("a prompt with images is a tuple of its text, and an image or a list of them")
    listed = images if isinstance(images, list | tuple) else [images]
    parts = [{"type": "image_url", "image_url": {"url": _own_source(image)}} for image in listed]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def with_sources(message: Any) -> Any:
    """The message as a request takes it. Whatever is not understood here is left to the request's checks."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        return message
    return {**message, "content": _placed([_part(part) for part in content])}


def _part(part: Mapping[str, Any]) -> Json:
    kind = part.get("type")
    if kind not in ("image_url", "image_data") or part.get(kind) is None:
        return dict(part)
    fields = dict(part[kind]) if isinstance(part[kind], Mapping) else {"url": part[kind]}
    url = fields.pop("data", fields.get("url"))
    if isinstance(url, str) and not (is_remote(url) or is_data(url)):
        raise NybbleError(
            f"a string in a message is a URL or a data URL, not {url!a:.80}. Give a file as a pathlib.Path"
        )
    fields["url"] = url if isinstance(url, str | OwnUrl) else _own_source(url)
    return {"type": "image_url", "image_url": fields}


def _placed(parts: list[Json]) -> list[Json]:
    images = [part for part in parts if part.get("type") == "image_url"]
    texts = [part.get("text") for part in parts if part.get("type") != "image_url"]
    if not images or not all(isinstance(text, str) for text in texts):
        return parts
    first, *others = "".join(map(str, texts)).split(IMAGE_TOKEN)
    if not others:
        return parts
    if len(others) != len(images):
        raise NybbleError(f"a message has {len(others)} of {IMAGE_TOKEN} and {len(images)} images")
    placed: list[Json] = [{"type": "text", "text": first}]
    for image, text in zip(images, others, strict=True):
        placed += [image, {"type": "text", "text": text}]
    return placed


def _own_source(given: object) -> str | OwnUrl | Path | bytes | Image.Image:
    """A string that is left is a data URL."""
    if isinstance(given, str) and (is_remote(given) or is_data(given)):
        return OwnUrl(given) if is_remote(given) else given
    if isinstance(given, str) and given.lower().startswith("file://"):
        return Path(unquote(urlsplit(given).path))
    if isinstance(given, str | PathLike):
        return Path(fspath(given))
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, Image.Image):
        raise NybbleError(f"an image is a path, a URL, bytes or a PIL image, not {type(given).__name__}")
    try:
        given.load()  # which several threads must not do at once
    except (OSError, ValueError, SyntaxError) as error:
        raise NybbleError(f"a PIL image cannot be loaded: {error}") from None
    return given
