"""The residual stream, in float32, which every block reads through its norm and adds to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...gpu.batch import Batch
from ...gpu.device import Array, Device, Epilogue, Norm, Normed
from ...gpu.norm import Sandwich
from ...gpu.tables import Tables
from .block import Block
from .linear import Partial
from .step import Buffer, Input, Step, StepAdapters, allocate_workspace

# Up to this many rows a matmul can norm its own input, which makes a Llama layer five launches.
FUSED_NORM_ROWS = 8

AllReduce = Callable[[Array], None]


class Activations:
    """The residual and the workspace for some blocks, allocated once for steps of up to `rows` tokens."""

    def __init__(
        self, device: Device, blocks: Sequence[Block], rows: int, hidden: int, *more: Buffer
    ) -> None:
        self.residual = device.empty((rows, hidden), np.float32)
        branches = max(block.sandwich.branches if block.sandwich else 1 for block in blocks)
        self.sums = Buffer("sums", (hidden,), np.float32, branches)
        self.normed = Buffer("normed", (hidden,), device.dtype)
        buffers = [self.sums, self.normed, *more, *(buffer for block in blocks for buffer in block.buffers)]
        self.workspace = allocate_workspace(device, buffers, rows)

    def step(
        self, device: Device, batch: Batch[Array], tables: Tables[Array], adapters: StepAdapters | None = None
    ) -> Step:
        return Step(device, batch, tables, self.workspace, self.residual[: len(batch.rows)], adapters)

    def run(
        self, blocks: Sequence[Block], states: Sequence[Any], step: Step, all_reduce: AllReduce | None = None
    ) -> None:
        """x = x + block(RMSNorm(x)) for each in turn, or with a sandwich (x + RMSNorm(block(...))) * scale"""
        residual = _Residual(step, step[self.sums], step[self.normed], all_reduce)
        for block, state in zip(blocks, states, strict=True):
            residual.add(block.forward(residual.normed(block.norm), step, state), block.sandwich)
        residual.finish(blocks[-1].norm)


class _Residual:
    """An add waits for the next norm, so that each can fuse with a neighbouring kernel."""

    def __init__(self, step: Step, sums: Array, normed: Array, all_reduce: AllReduce | None) -> None:
        self._device, self._values, self._all_reduce = step.device, step.residual, all_reduce
        self._sums, self._normed = sums, normed
        self._pending: Partial | None = None
        self._sandwich: Sandwich[Array] | None = None
        # The fused and the separate norm round differently, so --batch-invariant keeps to one.
        self._small = len(normed) <= FUSED_NORM_ROWS and not step.device.capacity.batch_invariant

    def add(self, update: Partial, sandwich: Sandwich[Array] | None) -> None:
        self._pending, self._sandwich = update, sandwich

    def normed(self, norm: Norm[Array], *, fuse: bool = False) -> Input:
        update, self._pending = self._pending, None
        if update is None:
            return Normed(self._values, norm)
        all_reduce, sandwich = None if update.whole else self._all_reduce, self._sandwich
        if not (all_reduce or sandwich) and (fuse or self._small or update.always_fuse):
            update.write(self._values, Epilogue.RESIDUAL)
            return Normed(self._values, norm)
        sums = self._sums[: len(self._values) * (sandwich.branches if sandwich else 1)]
        update.write(sums, Epilogue.PARTIAL)
        if all_reduce:
            all_reduce(sums)
        if sandwich:
            self._device.sandwich_norm(sums, update.bias, sandwich, self._values, norm, self._normed)
        else:
            self._device.add_norm(sums, update.bias, self._values, norm, self._normed)
        return self._normed

    def finish(self, any_norm: Norm[Array]) -> None:
        """Make the last add. Where that takes a kernel of its own, the normed output is dropped."""
        self.normed(any_norm, fuse=True)
