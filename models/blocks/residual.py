"""The residual stream, in float32, which every block reads through its norm and adds to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...gpu.batch import Batch
from ...gpu.device import Array, Device, Epilogue, Norm, Normed
from ...gpu.tables import Tables
from .block import Block
from .linear import Partial
from .step import Buffer, Input, Step, allocate_workspace

# Up to this many rows a matmul can norm its own input, which makes a Llama layer five launches.
FUSED_NORM_ROWS = 8

AllReduce = Callable[[Array], None]


class Activations:
    """The residual and the workspace for some blocks, allocated once for steps of up to `rows` tokens."""

    def __init__(self, device: Device, blocks: Sequence[Block], rows: int, hidden: int) -> None:
        self.residual = device.empty((rows, hidden), np.float32)
        self.sums = Buffer("sums", (hidden,), np.float32)
        self.normed = Buffer("normed", (hidden,), device.dtype)
        buffers = [self.sums, self.normed, *(buffer for block in blocks for buffer in block.buffers)]
        self.workspace = allocate_workspace(device, buffers, rows)

    def step(self, device: Device, batch: Batch[Array], tables: Tables[Array]) -> Step:
        return Step(device, batch, tables, self.workspace, self.residual[: len(batch.rows)])

    def run(
        self, blocks: Sequence[Block], states: Sequence[Any], step: Step, all_reduce: AllReduce | None = None
    ) -> None:
        """x = x + block(RMSNorm(x)), for each block in turn"""
        residual = _Residual(step, step[self.sums], step[self.normed], all_reduce)
        for block, state in zip(blocks, states, strict=True):
            residual.add(block.forward(residual.normed(block.norm), step, state))
        residual.finish(blocks[-1].norm)


class _Residual:
    """An add waits for the next norm, so that each can fuse with a neighbouring kernel."""

    def __init__(self, step: Step, sums: Array, normed: Array, all_reduce: AllReduce | None) -> None:
        self._device, self._values, self._all_reduce = step.device, step.residual, all_reduce
        self._sums, self._normed = sums, normed
        self._pending: Partial | None = None
        # The fused and the separate norm round differently, so --batch-invariant keeps to one.
        self._small = len(sums) <= FUSED_NORM_ROWS and not step.device.capacity.batch_invariant

    def add(self, update: Partial) -> None:
        self._pending = update

    def normed(self, norm: Norm[Array], *, fuse: bool = False) -> Input:
        update, self._pending = self._pending, None
        if update is None:
            return Normed(self._values, norm)
        if not self._all_reduce and (fuse or self._small or update.always_fuse):
            update.write(self._values, Epilogue.RESIDUAL)
            return Normed(self._values, norm)
        update.write(self._sums, Epilogue.PARTIAL)
        if self._all_reduce:
            self._all_reduce(self._sums)
        self._device.add_norm(self._sums, update.bias, self._values, norm, self._normed)
        return self._normed

    def finish(self, any_norm: Norm[Array]) -> None:
        """Make the last add. After an all-reduce that takes `add_norm`, whose normed output is dropped."""
        self.normed(any_norm, fuse=True)
