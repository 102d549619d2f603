"""Each family's way from an image's size to its layout.

A model was trained on exactly these sizes, so each rounding here is its publisher's, and in the same order.
`max_tiles` is a number of tiles, besides the one of the whole image. A request may give its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from PIL import Image

from ...models.checkpoint.json_file import JsonSettings
from ...models.vision.config import PREPROCESSOR, EncoderConfig
from ...models.vision.qwen import read_image_processor
from .layout import TileGrid, TileLayout
from .reading import Size

MAX_TILES = 1024
TOKENS_FOR_A_TILE = 256  # what each of a request's `max_tiles` allows, where an image is not cut
LONGEST_EDGE = 4096  # Idefics3 never goes past it, whatever its settings say
_AROUND = "<fake_token_around_image>"


def _cell(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


@dataclass(frozen=True, slots=True)
class InternVl:
    """The grid of squares that is nearest to the image's shape, and then the whole as one square."""

    markers: ClassVar = ("<IMG_CONTEXT>", "<img>", "</img>")  # in each family, the placeholder is the first
    separator: ClassVar = ("", "\n")  # before an image and after it, where the message goes on

    side: int
    min_tiles: int
    max_tiles: int
    thumbnail: bool

    def layout(self, size: Size, max_tiles: int | None = None) -> TileLayout:
        columns, rows = self._grid(size, max_tiles or self.max_tiles)
        grids = [TileGrid(((columns * self.side, rows * self.side),), columns, rows)]
        if self.thumbnail and columns * rows > 1:
            grids.append(TileGrid(((self.side, self.side),)))
        tiles = columns * rows + len(grids) - 1
        return TileLayout(tuple(grids), f"<img>{'<IMG_CONTEXT>' * tiles}</img>")

    def _grid(self, size: Size, max_tiles: int) -> Size:
        width, height = size
        grids = _grids_of(min(self.min_tiles, max_tiles), max_tiles)
        errors = [abs(width / height - columns / rows) for columns, rows in grids]
        least = min(errors)
        nearest = [grid for grid, error in zip(grids, errors, strict=True) if error == least]
        # Of grids that are as near, the largest that the image would fill by more than half.
        filled = [grid for grid in nearest if 2 * width * height > math.prod(grid) * self.side**2]
        return filled[-1] if filled else nearest[0]


@dataclass(frozen=True, slots=True)
class MiniCpm:
    """The whole, and then a large image's slices. Each keeps its shape, at about the area of a square."""

    markers: ClassVar = ("<unk>", "<image>", "</image>", "<slice>", "</slice>")
    separator: ClassVar = ("\n", "\n")

    side: int
    patch: int
    max_patches: int
    max_tiles: int

    def layout(self, size: Size, max_tiles: int | None = None) -> TileLayout:
        width, height = size
        max_tiles = min(max_tiles or self.max_tiles, self.max_tiles)
        whole, tile = TileGrid((self._tile_size(width, height),)), "<image><unk></image>"
        wanted = min(math.ceil(width * height / self.side**2), max_tiles)
        if wanted == 1:
            return TileLayout((whole,), tile)
        grids, shape = _grids_of(max(wanted - 1, 2), min(wanted + 1, max_tiles)), math.log(width / height)
        columns, rows = min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])))
        across, down = self._tile_size(max(round(width / columns), 1), max(round(height / rows), 1))
        slices = TileGrid(((columns * across, rows * down),), columns, rows)
        lines = "\n".join([tile * columns] * rows)
        return TileLayout((whole, slices), f"{tile}<slice>{lines}</slice>")

    def _tile_size(self, width: int, height: int) -> Size:
        ratio = width / height
        high = int(self.side / math.sqrt(ratio)) or 1
        columns, rows = (max(round(length / self.patch), 1) for length in (int(high * ratio), high))
        # A sliver, some 2,000 times as long as it is wide, is squeezed into what the encoder has room for.
        columns = min(columns, max(self.max_patches // rows, 1))
        return columns * self.patch, min(rows, self.max_patches // columns) * self.patch


@dataclass(frozen=True, slots=True)
class Idefics3:
    """Every image is scaled to one length and stretched to whole squares. Then comes the whole as one."""

    markers: ClassVar = ("<image>", _AROUND, "<global-img>", *(_cell(*divmod(n, 6)) for n in range(36)))
    separator: ClassVar = ("", "")

    side: int
    longest: int | None  # None leaves an image at its own size
    split: bool
    resample: Image.Resampling

    def layout(self, size: Size, max_tiles: int | None = None) -> TileLayout:
        split, longest = self.split and (max_tiles is None or max_tiles >= 4), self.longest
        if split and max_tiles:
            longest = min(longest or max(size), math.isqrt(max_tiles) * self.side)
        scaled = _shrunk(_scaled(size, longest) if longest else size, LONGEST_EDGE)
        columns, rows = self._grid(scaled) if split else (1, 1)
        square, whole = (self.side, self.side), f"{_AROUND}<global-img><image>{_AROUND}"
        if columns * rows == 1:
            return TileLayout((TileGrid((scaled, square)),), whole, self.resample)
        steps = (scaled, (columns * self.side, rows * self.side))
        grids = (TileGrid(steps, columns, rows), TileGrid((*steps, square)))
        lines = ["".join(f"{_AROUND}{_cell(row, n)}<image>" for n in range(columns)) for row in range(rows)]
        return TileLayout(grids, "\n".join([*lines, "", whole]), self.resample)

    def _grid(self, size: Size) -> Size:
        stretched = _with_longest(size, math.ceil(max(size) / self.side) * self.side)
        columns, rows = (max(math.ceil(length / self.side), 1) for length in stretched)
        return columns, rows


@dataclass(frozen=True, slots=True)
class Qwen:
    """The whole as one tile, near its own size, with sides that are whole tokens."""

    markers: ClassVar = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>")
    separator: ClassVar = ("", "")

    side: int  # of a token
    min_pixels: int
    max_pixels: int
    max_tokens: int  # that the encoder has room for
    resample: Image.Resampling = Image.Resampling.BICUBIC

    def layout(self, size: Size, max_tiles: int | None = None) -> TileLayout:
        tokens = min(self.max_tokens, max_tiles * TOKENS_FOR_A_TILE) if max_tiles else self.max_tokens
        most = min(self.max_pixels, tokens * self.side**2)
        columns, rows = self._grid(size, min(self.min_pixels, most), most)
        if columns * rows > tokens:  # sides were rounded up, so the longer one is squeezed
            shorter = min(columns, rows, tokens)
            columns, rows = (tokens // shorter, shorter) if columns > rows else (shorter, tokens // shorter)
        grid = TileGrid(((columns * self.side, rows * self.side),))
        return TileLayout(
            (grid,), "<|vision_start|><|image_pad|><|vision_end|>", self.resample, columns * rows
        )

    def _grid(self, size: Size, least: int, most: int) -> Size:
        columns, rows = (round(length / self.side) for length in size)
        if (area := columns * rows * self.side**2) > most:
            shrink = math.sqrt(math.prod(size) / most)
            columns, rows = (max(math.floor(length / shrink / self.side), 1) for length in size)
        elif area < least:
            growth = math.sqrt(least / math.prod(size))
            columns, rows = (math.ceil(length * growth / self.side) for length in size)
        return columns, rows


Tiling = InternVl | MiniCpm | Idefics3 | Qwen


def read_tiling(folder: Path, vision: EncoderConfig) -> Tiling:
    if dynamic := vision.dynamic:
        resample = _read_filter(read_image_processor(folder), Image.Resampling.BICUBIC)
        return Qwen(vision.token_side, dynamic.min_pixels, dynamic.max_pixels, vision.tokens, resample)
    config, path = JsonSettings.read(folder / "config.json"), folder / PREPROCESSOR
    processor = JsonSettings.read(path) if path.exists() else JsonSettings({}, f"{path}: ")
    if vision.family == "internvl_chat":
        max_tiles = config.count("max_dynamic_patch", 6, most=MAX_TILES)
        min_tiles = config.count("min_dynamic_patch", 1, most=max_tiles)
        max_tiles = max_tiles if config.flag("dynamic_image_size", False) else 1
        return InternVl(vision.side, min_tiles, max_tiles, config.flag("use_thumbnail", False))
    if vision.family == "minicpmv":
        max_tiles = config.section("slice_config").count("max_slice_nums", 9, most=MAX_TILES)
        max_tiles = processor.count("max_slice_nums", max_tiles, most=MAX_TILES)
        max_tiles = max_tiles if config.flag("slice_mode", True) else 1
        return MiniCpm(vision.side, vision.patch, vision.max_patches, max_tiles)
    if (tile := processor.section("max_image_size")).count("longest_edge", vision.side) != vision.side:
        raise tile.fault("longest_edge", f"{vision.side}, the encoder's image_size")
    resample = _read_filter(processor, Image.Resampling.LANCZOS)
    longest = processor.section("size").count("longest_edge", 4 * vision.side)
    resizes, splits = processor.flag("do_resize", True), processor.flag("do_image_splitting", True)
    return Idefics3(vision.side, longest if resizes else None, splits, resample)


def _read_filter(processor: JsonSettings, default: Image.Resampling) -> Image.Resampling:
    if (number := processor.number("resample", default.value)) not in list(Image.Resampling):
        raise processor.fault("resample", "one of Pillow's filters, 0 to 5")
    return Image.Resampling(int(number))


def _grids_of(fewest: int, most: int) -> list[Size]:
    """The (columns, rows) of every grid of so many tiles, the smallest first."""
    counts = range(fewest, most + 1)
    return [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]


def _with_longest(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def _scaled(size: Size, longest: int) -> Size:
    """The shorter side is made even."""
    width, height = _with_longest(size, longest)
    if size[0] >= size[1]:
        return width, max(height + height % 2, 1)
    return max(width + width % 2, 1), height


def _shrunk(size: Size, longest: int) -> Size:
    width, height = _with_longest(size, longest) if max(size) > longest else size
    return max(width, 1), max(height, 1)
