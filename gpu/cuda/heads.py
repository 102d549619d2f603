"""Launchers for QK norm with the padding of heads, and for the permutation of a matmul's input."""

from __future__ import annotations

import numpy as np

from ..device import Capacity, Norm, Normed
from .array import Array, expect
from .inputs import Input, input_arguments
from .kernel import Kernels, source_of

HEADS_IN_A_BLOCK = 4


def prepare_heads(kernels: Kernels, capacity: Capacity, qkv: Array, norm: Norm | None, out: Array) -> None:
    heads = capacity.heads + 2 * capacity.kv_heads
    size = qkv.shape[1] // heads
    expect(out, (len(qkv), heads * capacity.head_size), qkv.dtype)
    if norm:
        expect(norm.gain, (2, size), np.float32)
    kernels[source_of("attention/prepare_heads", out.dtype)].launch(
        (len(qkv), -(-heads // HEADS_IN_A_BLOCK)),
        qkv=qkv,
        gains=norm.gain if norm else None,
        epsilon=norm.epsilon if norm else 0.0,
        heads=capacity.heads,
        kv_heads=capacity.kv_heads,
        size=size,
        stored=capacity.head_size,
        out=out,
    )


def reorder(kernels: Kernels, x: Input, order: Array, out: Array) -> None:
    source = x.residual if isinstance(x, Normed) else x
    expect(out, (len(source), len(order)), out.dtype)
    inputs = input_arguments(x)
    del inputs["row_indices"]
    kernels[source_of("common/reorder", out.dtype)].launch(
        (len(out),), **inputs, width=source.shape[1], order=order, outputs=len(order), out=out
    )
