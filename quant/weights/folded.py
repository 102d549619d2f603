"""The channel scales that a method has folded into a layer's matrices. See models/checkpoint/folded.py.

They are found by least squares from the matrices before and after, so no method has to keep account of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...gpu.formats.base import Floats, Weight
from ...models.blocks.block import BlockWeights
from ...models.checkpoint.folded import UNSTATED, ChannelScales, stated_scales

ROWS = 1024  # at a time. The inputs' scales are fitted on so many, which averages the rounding out.


def folded_scales(before: Sequence[BlockWeights], after: Sequence[BlockWeights]) -> dict[str, ChannelScales]:
    """By role, for all but the routed experts."""
    found, inputs = {}, UNSTATED
    for old, new in zip(before, after, strict=True):
        for role, (has_outputs, has_inputs) in stated_scales(old.config).items():
            pair, outputs = (old.matrices[role], new.matrices[role]), UNSTATED
            if has_inputs:
                was, now = next(_pieces(*pair))
                inputs = _ratios(was.T, now.T)
            if has_outputs:
                outputs = np.concatenate([_ratios(was * inputs, now) for was, now in _pieces(*pair)])
            found[role] = ChannelScales(outputs, inputs if has_inputs else UNSTATED)
    return found


def _pieces(*weights: Weight) -> Iterator[list[Floats]]:
    for first in range(0, weights[0].outputs, ROWS):
        yield [each.dequantize_rows(first, first + ROWS).astype(np.float32) for each in weights]


def _ratios(before: Floats, after: Floats) -> Floats:
    """For each row. One of zeros has 1."""
    size = np.einsum("ij,ij->i", before, before)
    ratios: Floats = np.divide(
        np.einsum("ij,ij->i", before, after), size, out=np.ones_like(size), where=size > 0
    )
    return ratios
