"""How one image is cut into tiles, and the cutting."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from PIL import Image

from .reading import Size


class TilePixels(NamedTuple):
    """A `View` that has no place in a prompt yet."""

    height: int
    width: int
    pixels: bytes
    digest: bytes


@dataclass(frozen=True, slots=True)
class Sheet:
    """The image is resized to each of the sizes in turn, and then cut into a grid, row by row."""

    sizes: tuple[Size, ...]
    columns: int = 1
    rows: int = 1


@dataclass(frozen=True, slots=True)
class TileLayout:
    """It follows from an image's size alone, so the prompt is known before any pixel is decoded."""

    sheets: tuple[Sheet, ...]
    text: str  # what stands for the image in a prompt, with one placeholder for each tile
    resample: Image.Resampling = Image.Resampling.BICUBIC

    @property
    def tile_bytes(self) -> int:
        return sum(3 * sheet.sizes[-1][0] * sheet.sizes[-1][1] for sheet in self.sheets)

    def cut(self, image: Image.Image) -> tuple[TilePixels, ...]:
        resized: dict[tuple[Size, ...], Image.Image] = {(): image}  # sheets may share their first steps
        tiles = []
        for sheet in self.sheets:
            for step, size in enumerate(sheet.sizes):
                if (so_far := sheet.sizes[: step + 1]) not in resized:
                    resized[so_far] = resized[so_far[:-1]].resize(size, self.resample)
            whole = resized[sheet.sizes]
            width, height = whole.width // sheet.columns, whole.height // sheet.rows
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
