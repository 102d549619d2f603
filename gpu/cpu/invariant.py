"""The NumPy device under --batch-invariant.

BLAS chooses its blocks, and so its order of sums, by the shapes that it is given. Here it is given one row at
a time, so the calls that make a row are the same in any step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..batch import Batch
from ..formats.base import Weight
from ..kv_cache import LayerCache
from ..tables import Tables
from . import attention
from .device import CpuDevice, operation
from .matmul import FloatMatrix, Floats


class InvariantCpuDevice(CpuDevice):
    def load_matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, on_host: bool = False, of_encoder: bool = False
    ) -> FloatMatrix:
        return replace(super().load_matrix(parts, gated=gated, on_host=on_host), by_rows=not of_encoder)

    @operation
    def attend(
        self, batch: Batch, tables: Tables, qkv: Floats, rope: Floats, cache: LayerCache, out: Floats
    ) -> None:
        for row in range(batch.counts[0]["rows"]):
            own = slice(row, row + 1)
            attention.attend(batch.rows[own], tables, qkv[own], rope, cache, out[own])
