"""Launchers for a vision encoder's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..driver import BFLOAT16_ARCH, Card
from ..vision import Columns, Gelu, LayerNorm, grid_steps
from .array import Array, expect
from .compiler import Source
from .kernel import BFLOAT16, Kernels, source_of

GELU_THREADS = 256
BLOCK_QUERIES, TILE_KEYS = 64, 64  # of attention
# They have no 16-bit values, so one build serves both types.
TAKE_ROWS = source_of("vision/vision_rows", BFLOAT16)
INTERPOLATE = source_of("vision/vision_positions", BFLOAT16)


def full_attention_build(dtype: np.dtype[Any], size: int, arch: int) -> tuple[Source, int]:
    """The kernel and its shared memory. Older cards cannot copy ahead, and keep one stage."""
    head = 64 if size <= 64 else 128
    used = 80 if 64 < size <= 80 else head  # many towers have heads of 72
    stages = 2 if arch >= BFLOAT16_ARCH else 1
    source = source_of("vision/vision_attention", dtype, HEAD=head, USED=used, KV_BITS=16, STAGES=stages)
    return source, (BLOCK_QUERIES + stages * 2 * TILE_KEYS) * 2 * head


def vision_sources(
    dtype: np.dtype[Any], head_sizes: Iterable[int], arch: int, *, dynamic: bool = True
) -> list[Source]:
    """All that an encoder needs beside the matmuls. A `dynamic` one takes images of any size."""
    attention = (full_attention_build(dtype, size, arch)[0] for size in head_sizes)
    small = (source_of(f"vision/vision_{name}", dtype) for name in ("patches", "norm", "gelu"))
    positions = (INTERPOLATE, source_of("vision/vision_rope", dtype)) if dynamic else ()
    return [*dict.fromkeys(attention), *small, TAKE_ROWS, *positions]


class KernelVision:
    def __init__(self, kernels: Kernels, card: Card, dtype: np.dtype[Any]) -> None:
        self._kernels, self._card, self._dtype = kernels, card, dtype

    def cut_patches(self, pixels: Array, patch: int, out: Array) -> None:
        rows, columns = (side // patch for side in pixels.shape[:2])
        expect(pixels, (rows * patch, columns * patch, 3), np.uint8)
        expect(out, (rows * columns, max(out.shape[1], 3 * patch * patch)), self._dtype)
        self._kernels[source_of("vision/vision_patches", self._dtype)].launch(
            (len(out),), pixels=pixels, patch=patch, columns=columns, width=out.shape[1], out=out
        )

    def take_rows(self, source: Array, rows: Array | None, out: Array) -> None:
        expect(out, (len(source if rows is None else rows), source.shape[1]), np.float32)
        self._kernels[TAKE_ROWS].launch((len(out),), source=source, rows=rows, width=out.shape[1], out=out)

    def layer_norm(self, x: Array, norm: LayerNorm[Array], out: Array, plus: Array | None = None) -> None:
        expect(out, x.shape, self._dtype)
        expect(norm.gain, x.shape[1:], np.float32)
        if plus is not None:
            expect(plus, x.shape, np.float32)
        self._kernels[source_of("vision/vision_norm", self._dtype)].launch(
            (len(x),),
            x=x,
            gain=norm.gain,
            bias=norm.bias,
            epsilon=norm.epsilon,
            plus=plus,
            width=x.shape[1],
            out=out,
        )

    def gelu(self, x: Array, kind: Gelu) -> None:
        chunks, coefficients = math.prod(x.shape) // 8, {f"c{n}": c for n, c in enumerate(kind.value)}
        self._kernels[source_of("vision/vision_gelu", self._dtype)].launch(
            (-(-chunks // GELU_THREADS),), x=x, chunks=chunks, **coefficients
        )

    def attend_all(self, queries: Columns, keys: Columns, values: Columns, heads: int, out: Array) -> None:
        width, count = out.shape[1], len(keys.array)
        source, shared_bytes = full_attention_build(self._dtype, width // heads, self._card.arch)
        expect(queries.array, (len(out), max(queries.array.shape[1], queries.first + width)), self._dtype)
        for each in (keys, values):
            expect(each.array, (count, max(keys.array.shape[1], each.first + width)), self._dtype)
        q, k, v = (each.array.view(self._dtype)[each.first :] for each in (queries, keys, values))
        self._kernels[source].launch(
            (heads, -(-len(out) // BLOCK_QUERIES)),
            shared_bytes,
            q=q,
            queries=len(out),
            query_stride=queries.array.shape[1],
            k=k,
            v=v,
            keys=count,
            key_stride=keys.array.shape[1],
            size=width // heads,
            out=out,
        )

    def interpolate(self, table: Array, coordinates: Array, grid: tuple[int, int], out: Array) -> None:
        side, width = len(table), out.shape[1]
        expect(table, (side, side, width), np.float32)
        expect(coordinates, (len(out), 2), np.int32)
        row_step, column_step = grid_steps(side, grid)
        self._kernels[INTERPOLATE].launch(
            (len(out),),
            table=table,
            side=side,
            width=width,
            coordinates=coordinates,
            row_step=row_step,
            column_step=column_step,
            out=out,
        )

    def axial_rope(self, qkv: Array, coordinates: Array, rope: Array) -> None:
        size = 4 * rope.shape[1]
        heads = qkv.shape[1] // (3 * size)
        expect(qkv, (len(coordinates), 3 * heads * size), self._dtype)
        self._kernels[source_of("vision/vision_rope", self._dtype)].launch(
            (len(qkv),), qkv=qkv, heads=heads, size=size, coordinates=coordinates, rope=rope
        )
