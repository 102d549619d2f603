"""How one image is cut into tiles, and the cutting."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from PIL import Image

from .reading import Size


class TilePixels(NamedTuple):
    """An `ImageTile` that has no position in a prompt yet."""

    height: int
    width: int
    pixels: bytes
    digest: bytes


@dataclass(frozen=True, slots=True)
class TileGrid:
    """The image is resized to each of the sizes in turn, and then cut into a grid, row by row."""

    sizes: tuple[Size, ...]
    columns: int = 1
    rows: int = 1


@dataclass(frozen=True, slots=True)
class TileLayout:
    """It follows from an image's size alone, so the prompt is known before any pixel is decoded."""

    grids: tuple[TileGrid, ...]
    text: str  # what stands for the image in a prompt, with one placeholder for each tile
    resample: Image.Resampling = Image.Resampling.BICUBIC
    tile_tokens: int | None = None  # with dynamic resolution; otherwise the encoder has one number for all

    @property
    def tile_bytes(self) -> int:
        return sum(3 * grid.sizes[-1][0] * grid.sizes[-1][1] for grid in self.grids)

    def cut(self, image: Image.Image) -> tuple[TilePixels, ...]:
        resized: dict[tuple[Size, ...], Image.Image] = {(): image}  # grids may share their first steps
        tiles = []
        for grid in self.grids:
            for step, size in enumerate(grid.sizes):
                if (so_far := grid.sizes[: step + 1]) not in resized:
                    resized[so_far] = resized[so_far[:-1]].resize(size, self.resample)
            whole = resized[grid.sizes]
            width, height = whole.width // grid.columns, whole.height // grid.rows
            for top, left in product(range(0, whole.height, height), range(0, whole.width, width)):
                tiles.append(_tile(whole.crop((left, top, left + width, top + height))))
        return tuple(tiles)


def digest_of(image: Image.Image, pixels: bytes) -> bytes:
    digest = hashlib.sha256(b"%d x %d\n" % image.size)
    digest.update(pixels)
    return digest.digest()


def _tile(image: Image.Image) -> TilePixels:
    pixels = image.tobytes()
    return TilePixels(image.height, image.width, pixels, digest_of(image, pixels))
