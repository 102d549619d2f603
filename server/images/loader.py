"""A request's images, off the event loop and within bounds.

A small file can make megabytes of tiles, so a request that waits holds only its files. Tiles are in a cache
of fixed size, or in use by requests that are in the engine.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from PIL import Image

from ..engine.ipc.messages import ImageTile
from ..fair_semaphore import FairSemaphore
from ..generate.errors import RequestError, overloaded
from ..generate.request import ImageInput
from .layout import TileLayout, TilePixels, digest_of
from .prompt import PlaceholderRange
from .reading import Content, ImageRefused, read_pixels, read_size
from .sources import OwnUrl, fetch, is_remote, read_data_url, read_file
from .tiling import Tiling

_Result = TypeVar("_Result")
_Key = tuple[bytes, bytes, TileLayout]  # an image's scope, digest and layout

MAX_IMAGES = 64  # in a request
MAX_REQUEST_BYTES = 48 << 20  # of files
CONCURRENT_IMAGES = 4  # of one request
MAX_DECODERS = 4
MAX_FETCHES = 32
CACHE_BYTES = 256 << 20  # of tiles kept for later turns
IN_USE_BYTES = 1 << 30  # of the tiles of the requests being answered
FETCHED_BYTES = 1 << 30  # of all the open requests. The queue counts only what came in their bodies.

_refused = partial(RequestError, param="messages")


@dataclass(frozen=True, slots=True)
class TiledImage:
    content: Content | Path  # a path is read again when needed, so that a long batch holds no files
    digest: bytes
    layout: TileLayout
    caller: bytes  # whose queue it waits in
    scope: bytes  # tiles are shared only within one, or a quick answer would tell of another's image


class ImageLoader:
    """For one event loop. A refusal from here is a `RequestError` that names its image."""

    def __init__(self, tiling: Tiling, domains: Sequence[str] | None) -> None:
        """`domains` are the hosts that images may come from. None allows any, but only to an `OwnUrl`."""
        self._tiling = tiling
        self._domains = domains
        decoders = min(MAX_DECODERS, os.cpu_count() or 1)
        self._decoders, self._decoding = (
            ThreadPoolExecutor(decoders, "nybble-images"),
            FairSemaphore(decoders),
        )
        self._fetches = FairSemaphore(MAX_FETCHES)
        self._fetched_bytes = 0
        self._in_use = FairSemaphore(IN_USE_BYTES)
        self._cache: OrderedDict[_Key, tuple[TilePixels, ...]] = OrderedDict()  # the oldest first
        self._cached_bytes = 0

    async def open(self, given: Sequence[ImageInput], caller: bytes, scope: bytes) -> list[TiledImage]:
        """Fetch them and read their sizes, which is all that the prompt needs."""
        if len(given) > MAX_IMAGES:
            raise _refused(f"There are {len(given)} images, and a request may have {MAX_IMAGES}.")
        held, request = 0, asyncio.current_task()
        assert request

        async def open_one(source: object, max_tiles: int | None) -> TiledImage:
            nonlocal held
            if isinstance(source, OwnUrl):
                source = await self._fetch(source.address, self._domains, caller, request)
            elif isinstance(source, str) and is_remote(source):
                source = await self._fetch(source, self._domains or (), caller, request)
            image = TiledImage(*await asyncio.to_thread(self._measure, source, max_tiles), caller, scope)
            held += len(image.content) if isinstance(image.content, bytes) else 0
            if held > MAX_REQUEST_BYTES:
                raise ImageRefused(
                    f"takes the request past its limit of {MAX_REQUEST_BYTES >> 20} MiB of images"
                )
            return image

        return await _each(open_one(each.source, each.max_tiles) for each in given)

    async def check(self, images: Sequence[TiledImage]) -> None:
        """Only decoding finds a file that is cut short. The work is not lost, as the cache keeps it."""

        async def check_one(image: TiledImage) -> None:
            await self._tiles(image)

        await _each(map(check_one, images))

    @asynccontextmanager
    async def tiles(
        self, images: Sequence[TiledImage], ranges: Sequence[PlaceholderRange]
    ) -> AsyncIterator[tuple[ImageTile, ...]]:
        """The tiles at their placeholders, in use until the block ends. It may have to wait for room."""
        size = sum(image.layout.tile_bytes for image in images)
        async with self._in_use.acquire(images[0].caller, size):
            tiles = [tile for each in await _each(map(self._tiles, images)) for tile in each]
            placed = zip(ranges, tiles, strict=True)
            yield tuple(ImageTile(start, stop, *tile) for (start, stop), tile in placed)

    async def _fetch(
        self, url: str, domains: Sequence[str] | None, caller: bytes, request: asyncio.Task[object]
    ) -> bytes:
        """The file counts as held until the task that answers the request has ended."""
        async with self._fetches.acquire(caller):
            if domains is not None and self._fetched_bytes > FETCHED_BYTES:
                raise overloaded(f"The server holds {FETCHED_BYTES >> 20} MiB of fetched images.")
            data = await fetch(url, domains)
        size = len(data)

        def forget(task: object) -> None:
            self._fetched_bytes -= size

        self._fetched_bytes += size
        request.add_done_callback(forget)
        return data

    def _measure(self, source: object, max_tiles: int | None) -> tuple[Content | Path, bytes, TileLayout]:
        source = read_data_url(source) if isinstance(source, str) else source
        if not isinstance(source, bytes | Image.Image | Path):  # which JSON cannot make
            raise ImageRefused(f"needs a URL, and has a value of type {type(source).__name__}")
        content = read_file(source) if isinstance(source, Path) else source
        layout = self._tiling.layout(read_size(content), max_tiles)
        return source, _digest(content), layout

    async def _tiles(self, image: TiledImage) -> tuple[TilePixels, ...]:
        """A conversation sends its images again with every turn."""
        key = (image.scope, image.digest, image.layout)
        if key not in self._cache:
            async with self._decoding.acquire(image.caller):
                tiles = await asyncio.get_running_loop().run_in_executor(self._decoders, _cut, image)
            self._cached_bytes += 0 if key in self._cache else image.layout.tile_bytes
            self._cache[key] = tiles
        self._cache.move_to_end(key)
        tiles = self._cache[key]
        while self._cached_bytes > CACHE_BYTES:
            (_, _, layout), _ = self._cache.popitem(last=False)
            self._cached_bytes -= layout.tile_bytes
        return tiles


def _digest(content: Content) -> bytes:
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    pixels = read_pixels(content)
    return digest_of(pixels, pixels.tobytes())


def _cut(image: TiledImage) -> tuple[TilePixels, ...]:
    content = read_file(image.content) if isinstance(image.content, Path) else image.content
    if not isinstance(image.content, bytes) and _digest(content) != image.digest:
        raise ImageRefused("was changed while its prompt waited")
    return image.layout.cut(read_pixels(content))


async def _each(steps: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """A step for each image, a few at a time. The first refusal ends them all, and names its image."""
    results: dict[int, _Result] = {}
    waiting = enumerate(steps)  # shared by the workers

    async def work() -> None:
        for index, step in waiting:
            try:
                results[index] = await step
            except ImageRefused as refusal:
                raise _refused(f"Image {index + 1} {refusal}.") from None

    workers = [asyncio.create_task(work()) for _ in range(CONCURRENT_IMAGES)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in sorted(results)]
