"""A matmul for each head: see cuda_src/gemm/matmul_heads.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from .array import Array, expect
from .compiler import Source
from .kernel import Kernels, source_of

BLOCK_OUTPUTS, BLOCK_ROWS, MAX_INPUTS = 64, 128, 512


def matmul_heads_source(dtype: np.dtype[Any]) -> Source:
    return source_of("gemm/matmul_heads", dtype)


def matmul_heads(kernels: Kernels, x: Array, weights: Array, out: Array) -> None:
    (heads, outputs, inputs), rows = weights.shape, len(x)
    width = x.shape[1] // heads
    if inputs > min(width, MAX_INPUTS) or inputs % 8 or width % 8 or outputs % 16:
        raise ValueError(f"matmul_heads cannot take {x.shape} by {weights.shape}")
    expect(x, (rows, heads * width), out.dtype)
    expect(out, (rows, heads * outputs), weights.dtype)
    grid = (-(-outputs // BLOCK_OUTPUTS), heads, -(-rows // BLOCK_ROWS))
    kernels[matmul_heads_source(out.dtype)].launch(
        grid, x=x, rows=rows, width=width, weights=weights, outputs=outputs, inputs=inputs, out=out
    )
