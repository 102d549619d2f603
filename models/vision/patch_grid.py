"""Where each patch lies, for a tower that takes an image of any size."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.device import Array, upload
from .config import EncoderConfig
from .loader import EncoderLoader


class PatchGrid:
    """The patches that make one token are neighbours in the tower's rows, so the merger needs no shuffle."""

    def __init__(self, load: EncoderLoader, vision: EncoderConfig, rope_base: float) -> None:
        self._device, self._vision, self._shape = load.device, vision, (0, 0)
        self._coordinates = load.device.empty((vision.max_patches, 2), np.int32)
        frequencies = rope_base ** -np.linspace(0, 1, vision.head_size // 4, endpoint=False)
        angles = np.outer(np.arange(vision.max_patches // vision.fold), frequencies)
        self._rope = upload(load.device, np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32))

    def load(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Upload an image's coordinates, and give its pixels as a strip that is one token wide."""
        vision, self._shape = self._vision, self._vision.grid(*pixels.shape[:2])
        coordinates = _as_strip(np.indices(self._shape, np.int32).transpose(1, 2, 0), vision.fold)
        self._device.write(self._coordinates[: coordinates.size // 2], coordinates.reshape(-1, 2))
        return _as_strip(pixels, vision.token_side)

    def embed(self, table: Array, out: Array) -> None:
        square = table.reshape(self._vision.table_side, self._vision.table_side, self._vision.width)
        self._device.vision.interpolate(square, self._coordinates[: len(out)], self._shape, out)

    def rotate(self, qkv: Array) -> None:
        self._device.vision.axial_rope(qkv, self._coordinates[: len(qkv)], self._rope)


def _as_strip(image: NDArray[Any], side: int) -> NDArray[Any]:
    """[height][width][channels] cut into squares, which are stacked row by row."""
    height, width, channels = image.shape
    squares = image.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)
    return squares.reshape(-1, side, channels)
