"""The input of a draft layer, for multi-token prediction (MTP; DeepSeek-AI, 2024, arXiv:2412.19437).

A draft layer is a decoder of one layer, with the model's own embedding and head. Its row at position p reads
the model's hidden state at p and the token at p + 1, and predicts the token at p + 2. A later pass takes the
layer's own hidden state in place of the model's. Either is taken after its final norm.

vLLM zeroes the embedding at position 0 for DeepSeek and GLM. The paper and transformers do not, nor do we.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..gpu.device import Array, Device, Epilogue, Matrix, Norm, Normed, upload
from ..gpu.formats.base import Floats, Weight
from .blocks.step import Step


class DraftInputWeights(NamedTuple):
    """Of each pair, the first is for the embedding, and the second for the hidden state."""

    halves: tuple[Weight, ...]  # of the projection's inputs: [hidden][hidden]
    gains: tuple[Floats, ...]


class DraftInput:
    """Each half of the projection is a matrix, so nothing is concatenated. Every rank has both whole."""

    def __init__(
        self, device: Device, weights: DraftInputWeights, final_norms: Sequence[Norm[Array]]
    ) -> None:
        """`final_norms` are the model's and the draft layer's."""
        self.halves: list[Matrix] = [device.load_matrix([half]) for half in weights.halves]
        self._norms = [Norm(upload(device, gain), final_norms[0].epsilon) for gain in weights.gains]
        self._final_norms = final_norms

    def fill(self, step: Step, room: Array, hidden: Array | None, own: bool, ranges: Array) -> None:
        """residual = projection [RMSNorm(embedding), RMSNorm(final norm(hidden))]

        `room` has the embeddings, which stand in for the hidden states in a trial that has none.
        """
        device, rows = step.device, len(room)
        device.matmul(Normed(room, self._norms[0]), self.halves[0], step.residual, Epilogue.FLOAT)
        if hidden is not None:
            device.pool(Normed(hidden, self._final_norms[own]), ranges[:rows], room)
        device.matmul(Normed(room, self._norms[1]), self.halves[1], step.residual, Epilogue.RESIDUAL)


def each_row(device: Device) -> Array:
    """Ranges of one row, over which `Device.pool` is a norm from float32 to float32."""
    return upload(
        device, np.arange(device.capacity.rows, dtype=np.int32)[:, None] + np.arange(2, dtype=np.int32)
    )
