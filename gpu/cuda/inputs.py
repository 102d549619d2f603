"""A matmul's input: its kernel arguments, its permutation for act-order, and its quantization for W8A8."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..device import Capacity, Normed
from .array import Array, expect
from .kernel import Kernels, source_of
from .memory import Memory

Input = Array | Normed


def input_arguments(x: Input) -> dict[str, Any]:
    """For a kernel that fuses the RMSNorm of its input."""
    if isinstance(x, Normed):
        norm = {"gain": x.norm.gain, "epsilon": x.norm.epsilon}
        return {"x": None, "residual": x.residual, "row_indices": x.row_indices, **norm}
    return {"x": x, "residual": None, "row_indices": None, "gain": None, "epsilon": 0.0}


def reorder(kernels: Kernels, x: Input, order: Array, out: Array) -> None:
    source = x.residual if isinstance(x, Normed) else x
    expect(out, (len(source), len(order)), out.dtype)
    inputs = input_arguments(x)
    del inputs["row_indices"]
    kernels[source_of("common/reorder", out.dtype)].launch(
        (len(out),), **inputs, width=source.shape[1], order=order, outputs=len(order), out=out
    )


class ActivationQuantizer:
    def __init__(self, kernels: Kernels, memory: Memory, dtype: np.dtype[Any], capacity: Capacity) -> None:
        self._kernels, self._dtype = kernels, dtype
        rows, padding = max(capacity.rows, capacity.samples), 8 * capacity.top_k
        self._codes = memory.empty((rows * (capacity.quantized_inputs + padding),), np.uint8)
        self._scales = memory.empty((rows * capacity.top_k,), np.float32)

    def quantize(self, kernel: str, x: Input, rows: int) -> tuple[Array, Array]:
        """The codes, in pairs that pass for 16-bit values, and the scale of each row."""
        inputs = (x.residual if isinstance(x, Normed) else x).shape[1]
        pairs = -(-inputs // 16) * 8
        codes = self._codes[: 2 * rows * pairs]
        in_pairs, scales = codes.view(self._dtype).reshape(rows, pairs), self._scales[:rows].reshape(rows)
        self._kernels[source_of(kernel, self._dtype)].launch(
            (rows,), **input_arguments(x), inputs=inputs, codes=codes, scales=scales
        )
        return in_pairs, scales
