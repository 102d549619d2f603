"""What a vision encoder's operations mean. Each works on a few rows at a time, which stay in the cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..vision import PIXEL_CENTRE, PIXEL_SCALE, Columns, Gelu, LayerNorm, grid_steps
from .matmul import Floats

CACHED_VALUES = 1 << 16
SCORES = 3 << 19  # at once: BLAS gains more from long products than it loses to the cache


def _pieces(rows: int, width: int, values: int = CACHED_VALUES) -> list[slice]:
    step = max(values // width, 1)
    return [slice(first, first + step) for first in range(0, rows, step)]


class CpuVision:
    def cut_patches(self, pixels: NDArray[np.uint8], patch: int, out: Floats) -> None:
        rows = pixels.reshape(len(pixels) // patch, patch, -1, 3 * patch).swapaxes(1, 2).reshape(len(out), -1)
        out[:, : rows.shape[1]] = (rows - np.float32(PIXEL_CENTRE)) / PIXEL_SCALE
        out[:, rows.shape[1] :] = 0

    def take_rows(self, source: Floats, rows: NDArray[Any] | None, out: Floats) -> None:
        out[...] = source if rows is None else source[rows]

    @np.errstate(all="ignore")
    def layer_norm(self, x: Floats, norm: LayerNorm[Floats], out: Floats, plus: Floats | None = None) -> None:
        for rows in _pieces(*x.shape):
            mean = 0 if norm.bias is None else x[rows].mean(axis=1, keepdims=True)
            own = np.subtract(x[rows], mean, out=out[rows])
            own *= 1 / np.sqrt(np.vecdot(own, own)[:, None] / x.shape[1] + norm.epsilon)
            own *= norm.gain
            if norm.bias is not None:
                own += norm.bias
        if plus is not None:
            out += plus

    @np.errstate(all="ignore")
    def gelu(self, x: Floats, kind: Gelu) -> None:
        highest, *middle, constant = [each for each in reversed(kind.value) if each]
        for rows in _pieces(*x.shape):
            squares = np.square(own := x[rows])
            curve = squares * highest
            for coefficient in middle:
                curve += coefficient
                curve *= squares
            curve += constant
            curve *= own
            np.tanh(curve, out=curve)
            curve += 1
            curve *= 0.5
            own *= curve

    @np.errstate(all="ignore")
    def attend_all(self, queries: Columns, keys: Columns, values: Columns, heads: int, out: Floats) -> None:
        size, count = out.shape[1] // heads, len(keys.array)
        pieces, ones = _pieces(len(out), count, SCORES), np.ones(count, np.float32)
        scores = np.empty((len(out[pieces[0]]), count), np.float32)
        for start in range(0, heads * size, size):
            q, k, v = (
                each.array[:, each.first + start :][:, :size].copy() for each in (queries, keys, values)
            )
            q *= size**-0.5
            for rows in pieces:
                weights = np.matmul(q[rows], k.T, out=scores[: len(q[rows])])
                weights -= weights.max(axis=1, keepdims=True)
                np.exp(weights, out=weights)
                out[rows, start : start + size] = weights @ v / (weights @ ones)[:, None]

    def interpolate(
        self, table: Floats, coordinates: NDArray[Any], grid: tuple[int, int], out: Floats
    ) -> None:
        places = coordinates * grid_steps(len(table), grid)
        before = places.astype(np.int32)
        after, shares = np.minimum(before + 1, len(table) - 1), (places - before).astype(np.float32)
        for rows in _pieces(*out.shape):
            (top, left), (bottom, right), (down, across) = (
                before[rows].T,
                after[rows].T,
                shares[rows].T[..., None],
            )
            upper, lower = (table[y, left] * (1 - across) + table[y, right] * across for y in (top, bottom))
            out[rows] = upper * (1 - down) + lower * down

    @np.errstate(all="ignore")
    def axial_rope(self, qkv: Floats, coordinates: NDArray[Any], rope: Floats) -> None:
        pairs = 2 * rope.shape[1]
        for rows in _pieces(*qkv.shape):
            cos, sin = np.moveaxis(rope[coordinates[rows]].reshape(-1, 1, 1, pairs, 2), -1, 0)
            low, high = np.moveaxis(qkv[rows].reshape(len(cos), 3, -1, 2, pairs)[:, :2], 3, 0)
            low[...], high[...] = low * cos - high * sin, high * cos + low * sin
