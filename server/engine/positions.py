"""Positions in three axes (M-RoPE), for a model whose images have dynamic resolution.

An image's tokens share one time, and count rows and columns from it. The text after it resumes past the
largest of those, so from there on a token's position is less than its index in the KV cache:

    index    3  4  5  6  7  8  9  10  11
    time     3  4  4  4  4  4  4   7   8      an image of 2 x 3 tokens at index 4
    row      3  4  4  4  5  5  5   7   8
    column   3  4  5  6  4  5  6   7   8

Attention knows nothing of this. It reads row `rope_starts[slot] + index` of RoPE's table, so for text a
slot's start is that shift, and graphs hold. A step with an image's tokens is eager, and gets its own table.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.device import Array, Device, upload
from ...gpu.spans import Limits, Span
from ...gpu.tables import Tables
from ...models.blocks.attention import AttentionState
from ...models.config import ModelConfig
from ...models.rope import rope_rows
from .ipc.messages import ImageTile


class _Image(NamedTuple):
    start: int
    stop: int
    columns: int

    @property
    def shift(self) -> int:
        """What it adds to the positions of all later tokens."""
        tokens = self.stop - self.start
        return max(self.columns, tokens // self.columns) - tokens


class ImagePositions:
    def __init__(self, device: Device, config: ModelConfig, limits: Limits) -> None:
        assert config.vision
        assert config.vision.dynamic
        self._device, self._token_side = device, config.vision.token_side
        self._rope, size = config.attention_blocks[0].rope, config.attention_blocks[0].head_size
        if self._rope.kind == "dynamic":
            raise NybbleError(
                "images cannot be served with dynamic RoPE: give --max-image-tokens 0, or use yarn"
            )
        pairs, sections = np.arange(self._rope.pairs), np.array(config.vision.dynamic.sections)
        self._axes = np.where(pairs // 3 < sections[pairs % 3], pairs % 3, 0)  # the pairs take turns

        self._shifts = np.zeros(limits.slots, np.int32)  # from the images that each slot has passed
        self._ahead: dict[int, list[_Image]] = {}  # the others, by slot
        self.rope_starts = upload(device, self._shifts.copy())
        self._step_starts = device.empty((limits.slots,), np.int32)
        self._step_table = device.empty((limits.step_tokens, size // 2, 2), np.float32)

    def admit(self, slot: int, tiles: Sequence[ImageTile]) -> None:
        """With all of its prompt's images: those within a prefix hit shift the later tokens too."""
        self._ahead.pop(slot, None)
        self._set_shift(slot, 0)
        if tiles:
            self._ahead[slot] = [_Image(it.start, it.stop, it.width // self._token_side) for it in tiles]

    def advance(self, spans: Sequence[Span]) -> None:
        """Before each step: count the images that end before its spans begin."""
        for span in spans if self._ahead else ():
            if (images := self._ahead.get(span.slot)) and images[0].stop <= span.start:
                passed = [image for image in images if image.stop <= span.start]
                self._set_shift(span.slot, self._shifts[span.slot] + sum(image.shift for image in passed))
                del images[: len(passed)]
                if not images:
                    del self._ahead[span.slot]

    def for_step(
        self, spans: Sequence[Span], tables: Tables[Array], states: Sequence[Any]
    ) -> tuple[Tables[Array], list[Any]]:
        """What a step that reads an image takes in their place."""
        starts, row = np.zeros_like(self._shifts), 0
        for span in spans:
            starts[span.slot] = row - span.start
            row += span.stop - span.start
        positions = np.concatenate([self._positions(span) for span in spans])[:, self._axes]
        table = self._step_table[:row]
        self._device.write(table, rope_rows(self._rope, 2 * table.shape[1], positions))
        self._device.write(self._step_starts, starts)
        states = [each._replace(rope=table) if isinstance(each, AttentionState) else each for each in states]
        return replace(tables, rope_starts=self._step_starts), states

    def _positions(self, span: Span) -> NDArray[np.int64]:
        """[tokens][time, row, column]"""
        indices, shift = np.arange(span.start, span.stop), int(self._shifts[span.slot])
        positions = np.repeat(indices[:, None] + shift, 3, axis=1)
        for image in self._ahead.get(span.slot, ()):
            inside = (image.start <= indices) & (indices < image.stop)
            rows, columns = np.divmod(indices[inside] - image.start, image.columns)
            positions[inside] = image.start + shift + np.stack([0 * rows, rows, columns], axis=1)
            positions[indices >= image.stop] += image.shift
            shift += image.shift
        return positions

    def _set_shift(self, slot: int, shift: int) -> None:
        if shift != self._shifts[slot]:
            self._shifts[slot] = shift
            self._device.write(self.rope_starts[slot : slot + 1], np.array([shift], np.int32))
