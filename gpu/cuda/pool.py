"""The launcher of pooling, for embeddings."""

from __future__ import annotations

import numpy as np

from ..device import Normed
from .array import Array, expect
from .kernel import Kernels, source_of

POOL = source_of("common/pool", np.dtype(np.float16))  # it has no 16-bit values, so one build serves


def pool(kernels: Kernels, x: Normed, ranges: Array, out: Array) -> None:
    width = x.residual.shape[1]
    expect(ranges, (len(out), 2), np.int32)
    expect(out, (len(ranges), width), np.float32)
    kernels[POOL].launch(
        (len(out),),
        residual=x.residual,
        gain=x.norm.gain,
        epsilon=x.norm.epsilon,
        width=width,
        ranges=ranges,
        out=out,
    )
