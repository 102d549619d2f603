"""A block's projections, split over ranks as in Megatron-LM (Shoeybi et al., 2019).

The first is column-parallel: a rank computes some of its outputs. The last is row-parallel: a rank has those
as its inputs, and so computes a partial sum. The ranks then need one all-reduce for each block. An
adapter's B is split as the outputs are, and its A as the inputs, so that sum takes in its update too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...gpu.device import Array, Epilogue, Matrix
from .step import Buffer, Input, Step


class Partial(NamedTuple):
    """A block's output, not yet computed, so that its last kernel can add it to the residual."""

    write: Callable[[Array, Epilogue], None]  # as a RESIDUAL, or as a PARTIAL that lacks the bias
    bias: Array | None = None
    always_fuse: bool = False  # whether a separate add and norm would gain nothing, even in a large step
    whole: bool = False  # whether every rank computes all of it, so that it needs no all-reduce


@dataclass(frozen=True, slots=True)
class Linear:
    matrix: Matrix
    # For act-order: the column of x for each input, and where x is gathered to.
    permutation: tuple[Array, Buffer] | None

    def _multiply(self, x: Input, step: Step, out: Array, epilogue: Epilogue) -> None:
        """epilogue(W x + B A x), where A and B are those of the row's adapter"""
        device, matrix, adapters = step.device, self.matrix, step.adapters
        if not (adapters and (lora := adapters.loras.get(id(matrix)))):
            device.matmul(self._permuted(x, step), matrix, out, epilogue)
            return
        sums, first = out, epilogue
        if epilogue not in (Epilogue.FLOAT, Epilogue.PARTIAL):  # it must wait for the update
            width, first = matrix.outputs + matrix.outputs % 2, Epilogue.FLOAT
            sums = adapters.sums[: len(out) * width].reshape(len(out), width)
        device.matmul(self._permuted(x, step), matrix, sums, first)
        device.add_lora(x, lora, adapters.segments, sums, out, epilogue)

    def _permuted(self, x: Input, step: Step) -> Input:
        if self.permutation is None:
            return x
        order, buffer = self.permutation
        step.device.reorder(x, order, out := step[buffer])
        return out


@dataclass(frozen=True, slots=True)
class ColumnParallel(Linear):
    epilogue: Epilogue
    output: Buffer

    def __call__(self, x: Input, step: Step) -> Array:
        self._multiply(x, step, out := step[self.output], self.epilogue)
        return out


@dataclass(frozen=True, slots=True)
class Joined:
    """A column-parallel projection whose parts no one format holds. Each has its own matmul, to float32."""

    parts: tuple[ColumnParallel, ...]
    epilogue: Epilogue
    output: Buffer

    def __call__(self, x: Input, step: Step) -> Array:
        step.device.join([part(x, step) for part in self.parts], out := step[self.output], self.epilogue)
        return out


@dataclass(frozen=True, slots=True)
class RowParallel(Linear):
    def __call__(self, x: Array, step: Step) -> Partial:
        write = partial(self._multiply, x, step)
        # The kernel that quantizes the next matmul's input also norms it.
        return Partial(write, self.matrix.bias, always_fuse=self.matrix.format.quantizes_input)
