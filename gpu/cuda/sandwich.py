"""Launchers for the sandwich norm and the logits' softcap."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..norm import MAX_SANDWICH_WIDTH, Norm, Sandwich
from .array import Array, expect
from .compiler import Source
from .kernel import Kernels, source_of

SOFTCAP, SOFTCAP_THREADS = source_of("common/softcap", np.dtype(np.float32)), 256


def sandwich_source(dtype: np.dtype[Any]) -> Source:
    return source_of("common/sandwich_norm", dtype)


def sandwich_norm(
    kernels: Kernels,
    dtype: np.dtype[Any],
    partial: Array,
    bias: Array | None,
    sandwich: Sandwich,
    residual: Array,
    norm: Norm | None,
    out: Array | None,
) -> None:
    rows, hidden = residual.shape
    assert hidden % 8 == 0
    assert hidden <= MAX_SANDWICH_WIDTH
    expect(partial, (sandwich.branches * rows, hidden), np.float32)
    partial_gain, beside_gain = sandwich.branch_gains or (None, None)
    kernels[sandwich_source(dtype)].launch(
        (rows,),
        partial=partial,
        bias=bias,
        beside=partial[rows:] if sandwich.branch_gains else None,
        partial_gain=partial_gain,
        beside_gain=beside_gain,
        update_gain=sandwich.norm.gain,
        update_epsilon=sandwich.norm.epsilon,
        scale=sandwich.scale,
        residual=residual,
        gain=norm.gain if norm else None,
        epsilon=norm.epsilon if norm else 0.0,
        hidden=hidden,
        out=out,
    )


def softcap(kernels: Kernels, logits: Array, cap: float) -> None:
    pairs = logits.shape[1] // 2
    expect(logits, (len(logits), 2 * pairs), np.float32)
    kernels[SOFTCAP].launch((-(-pairs // SOFTCAP_THREADS), len(logits)), logits=logits, pairs=pairs, cap=cap)
