"""A request's pictures, off the event loop and within bounds.

A small file can make megabytes of tiles, so a request that waits holds only its files. Tiles are in a cache
of fixed size, or on loan to requests that are in the engine.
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
from pathlib import Path
from typing import TypeVar

from PIL import Image

from ..engine.ipc.messages import View
from ..turns import Turns
from .byte_semaphore import Lender
from .layout import Layout, Tile, digest_of
from .prompt import Place
from .reading import Content, ImageRefused, read_pixels, read_size
from .sources import OwnUrl, fetch, is_remote, read_data_url, read_file
from .tiling import Tiling

_Result = TypeVar("_Result")
_Key = tuple[bytes, bytes, Layout]  # a picture's scope, digest and layout

MAX_PICTURES = 64  # in a request
MAX_REQUEST_BYTES = 48 << 20  # of files
AT_ONCE = 4  # pictures of one request
MAX_DECODERS = 4
MAX_FETCHES = 32
CACHE_BYTES = 256 << 20  # of tiles kept for later turns
LOAN_BYTES = 1 << 30  # of the tiles of the requests being answered
FETCHED_BYTES = 1 << 30  # of all the open requests. The queue counts only what came in their bodies.


class IntakeFull(Exception):
    """The request is sound, and can be sent again."""


@dataclass(frozen=True, slots=True)
class Picture:
    content: Content | Path  # a path is read again when needed, so that a long batch holds no files
    digest: bytes
    layout: Layout
    caller: bytes  # whose turn it takes
    scope: bytes  # tiles are shared only within one, or a quick answer would tell of another's picture


class Intake:
    """For one event loop. An `ImageRefused` from here already names its picture."""

    def __init__(self, tiling: Tiling, domains: Sequence[str] | None) -> None:
        """`domains` are the hosts that pictures may come from. None allows any, but only to an `OwnUrl`."""
        self._tiling = tiling
        self._domains = domains
        decoders = min(MAX_DECODERS, os.cpu_count() or 1)
        self._decoders, self._turns = ThreadPoolExecutor(decoders, "nybble-images"), Turns(decoders)
        self._fetches = Turns(MAX_FETCHES)
        self._fetched_bytes = 0
        self._loans = Lender(LOAN_BYTES)
        self._cache: OrderedDict[_Key, tuple[Tile, ...]] = OrderedDict()  # the oldest first
        self._cached_bytes = 0

    async def open(
        self, given: Sequence[tuple[object, int | None]], caller: bytes, scope: bytes
    ) -> list[Picture]:
        """Each is a source and the most tiles that it may have. No pixel of a file is decoded yet."""
        if len(given) > MAX_PICTURES:
            raise ImageRefused(f"There are {len(given)} images, and a request may have {MAX_PICTURES}.")
        held, request = 0, asyncio.current_task()
        assert request

        async def open_one(source: object, most_tiles: int | None) -> Picture:
            nonlocal held
            if isinstance(source, OwnUrl):
                source = await self._fetch(source.address, self._domains, caller, request)
            elif isinstance(source, str) and is_remote(source):
                source = await self._fetch(source, self._domains or (), caller, request)
            picture = Picture(*await asyncio.to_thread(self._measure, source, most_tiles), caller, scope)
            held += len(picture.content) if isinstance(picture.content, bytes) else 0
            if held > MAX_REQUEST_BYTES:
                raise ImageRefused(
                    f"takes the request past its limit of {MAX_REQUEST_BYTES >> 20} MiB of images"
                )
            return picture

        return await _each(open_one(*each) for each in given)

    async def check(self, pictures: Sequence[Picture]) -> None:
        """Only decoding finds a file that is cut short. The work is not lost, as the cache keeps it."""

        async def check_one(picture: Picture) -> None:
            await self._tiles(picture)

        await _each(map(check_one, pictures))

    @asynccontextmanager
    async def views(
        self, pictures: Sequence[Picture], places: Sequence[Place]
    ) -> AsyncIterator[tuple[View, ...]]:
        """The tiles at their places, on loan until the block ends. It may have to wait for room."""
        size = sum(picture.layout.tile_bytes for picture in pictures)
        async with self._loans.lend(pictures[0].caller, size):
            tiles = [tile for each in await _each(map(self._tiles, pictures)) for tile in each]
            yield tuple(View(start, stop, *tile) for (start, stop), tile in zip(places, tiles, strict=True))

    async def _fetch(
        self, url: str, domains: Sequence[str] | None, caller: bytes, request: asyncio.Task[object]
    ) -> bytes:
        """The file counts as held until the task that answers the request has ended."""
        async with self._fetches.take(caller):
            if domains is not None and self._fetched_bytes > FETCHED_BYTES:
                raise IntakeFull(f"The server holds {FETCHED_BYTES >> 20} MiB of fetched images. Try again.")
            data = await fetch(url, domains)
        size = len(data)

        def forget(task: object) -> None:
            self._fetched_bytes -= size

        self._fetched_bytes += size
        request.add_done_callback(forget)
        return data

    def _measure(self, source: object, most_tiles: int | None) -> tuple[Content | Path, bytes, Layout]:
        source = read_data_url(source) if isinstance(source, str) else source
        if not isinstance(source, bytes | Image.Image | Path):  # which JSON cannot make
            raise ImageRefused(f"needs a URL, and has a value of type {type(source).__name__}")
        content = read_file(source) if isinstance(source, Path) else source
        layout = self._tiling.layout(read_size(content), most_tiles)
        return source, _digest(content), layout

    async def _tiles(self, picture: Picture) -> tuple[Tile, ...]:
        """A conversation sends its pictures again with every turn."""
        key = (picture.scope, picture.digest, picture.layout)
        if key not in self._cache:
            async with self._turns.take(picture.caller):
                tiles = await asyncio.get_running_loop().run_in_executor(self._decoders, _cut, picture)
            self._cached_bytes += 0 if key in self._cache else picture.layout.tile_bytes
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


def _cut(picture: Picture) -> tuple[Tile, ...]:
    content = read_file(picture.content) if isinstance(picture.content, Path) else picture.content
    if not isinstance(picture.content, bytes) and _digest(content) != picture.digest:
        raise ImageRefused("was changed while its prompt waited")
    return picture.layout.cut(read_pixels(content))


async def _each(steps: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """A step for each picture, a few at a time. The first refusal ends them all, and names its picture."""
    results: dict[int, _Result] = {}
    waiting = enumerate(steps)  # shared by the workers

    async def work() -> None:
        for index, step in waiting:
            try:
                results[index] = await step
            except ImageRefused as refusal:
                raise ImageRefused(f"Image {index + 1} {refusal}.") from None

    workers = [asyncio.create_task(work()) for _ in range(AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in sorted(results)]
