"""The channel scales that a method has folded into a layer's matrices. See models/checkpoint/folded.py.

They are found from the matrices before and after, so no method has to keep account of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...gpu.formats.base import Floats, Weight
from ...models.blocks.block import BlockWeights
from ...models.checkpoint.folded import ChannelScales

ROWS = 1024  # at a time. The inputs' scales are fitted on so many, which averages the rounding to 0.3%.
ROUNDS = 4


def folded_scales(before: Sequence[BlockWeights], after: Sequence[BlockWeights]) -> dict[str, ChannelScales]:
    """By role, for all but the routed experts."""
    pairs = zip(before, after, strict=True)
    return {role: _fit(old.matrices[role], new.matrices[role]) for old, new in pairs for role in old.matrices}


def _fit(before: Weight, after: Weight) -> ChannelScales:
    """after ≈ diag(outputs) before diag(inputs), by alternating least squares."""

    def moments(first: int) -> tuple[Floats, Floats]:
        old, new = (each.dequantize_rows(first, first + ROWS).astype(np.float32) for each in (before, after))
        return old * new, old * old

    products, squares = moments(0)
    outputs = np.ones(len(products), np.float32)
    for _ in range(ROUNDS):
        inputs = _best(products.T, squares.T, outputs)
        outputs = _best(products, squares, inputs)
    rest = (_best(*moments(first), inputs) for first in range(ROWS, before.outputs, ROWS))
    return ChannelScales(np.concatenate([outputs, *rest]), inputs)


def _best(products: Floats, squares: Floats, columns: Floats) -> Floats:
    """Each row's scale, given the columns'. A row of zeros has 1."""
    along, size = products @ columns, squares @ columns**2
    scales: Floats = np.divide(along, size, out=np.ones_like(size), where=size > 0)
    return scales
