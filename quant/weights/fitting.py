"""From sums over the calibration text to quantized matrices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...gpu.formats.base import Weight
from ...gpu.formats.dense import DenseWeight
from ...models.blocks.block import BlockWeights
from ...models.config import ModelConfig
from .arrays import Arrays, Floats, Tensor
from .hessian import Hessian
from .precision import Precision
from .rounding import round_gptq, transposed
from .scales import Sources, fold_into_norm, search_scales
from .stepper import Stepper, require_finite

CORRECTION = 0.6  # of the least-squares correction for earlier errors. All of it would overfit.


class Residuals(NamedTuple):
    """Of the calibration text, in the original model and in the one that has been quantized so far."""

    original: Floats
    quantized: Floats

    def batches(self, stepper: Stepper) -> Iterator[tuple[Floats, Floats]]:
        return zip(stepper.batches(self.original), stepper.batches(self.quantized), strict=True)


class Sums:
    """XᵀX and XᵀM, where X is a matrix's inputs and M is what is missing from them, or from its outputs."""

    def __init__(self, arrays: Arrays, inputs: int, missing: int) -> None:
        self.arrays, self._tokens = arrays, 0
        self._squares = arrays.xp.zeros((inputs, inputs), np.float32)
        self._cross = arrays.xp.zeros((inputs, missing), np.float32)

    def add(self, x: Tensor, missing: Tensor) -> None:
        self._tokens += len(x)
        self._squares += x.T @ x
        self._cross += x.T @ missing

    def solve(self, name: str) -> tuple[Hessian, Tensor]:
        """The Hessian, and a matrix R such that X·R supplies some of what is missing."""
        require_finite(name, [float(self._squares.diagonal().sum()), float(self._cross.sum())])
        hessian = Hessian(self.arrays, self._squares, self._tokens)
        return hessian, CORRECTION * hessian.solve(self._cross)


class InputFit:
    """For the matrices that read a block's norm. Their scales suit `parts`, and are folded into `weights`."""

    def __init__(
        self,
        config: ModelConfig,
        sums: Sums,
        weights: BlockWeights,
        parts: Sequence[tuple[DenseWeight, Precision]],
        norm: str | None = None,
    ) -> None:
        self._arrays, (first, _) = sums.arrays, parts[0]
        self._hessian, self._correction = sums.solve(first.name)
        bits = min(precision.bits for _, precision in parts)  # beside 4 bits, the errors of 8 do not count
        group = max(precision.group or first.inputs for _, precision in parts if precision.bits == bits)
        matrices = (transposed(sums.arrays, part) for part, precision in parts if precision.bits == bits)
        wanted = search_scales(sums.arrays, matrices, self._hessian.costs, group, np.arange(first.inputs))
        self.weights, self._scales = fold_into_norm(config, weights, wanted, norm)

    def rounded(self, weight: DenseWeight, precision: Precision) -> Weight:
        matrix = transposed(self._arrays, weight)
        matrix = matrix + self._correction @ matrix
        return round_gptq(self._arrays, weight, matrix, self._scales, self._hessian, precision)


class OutputFit:
    """For a block's last projection. Its scales must be folded into what makes its inputs."""

    def __init__(self, sums: Sums, weight: DenseWeight, sources: Sources, precision: Precision) -> None:
        self._arrays, self._weight, self._sources, self._precision = sums.arrays, weight, sources, precision
        self._hessian, self._matrix = sums.solve(weight.name)
        self._matrix += transposed(sums.arrays, weight)
        group = precision.group or weight.inputs
        self.wanted = search_scales(sums.arrays, [self._matrix], self._hessian.costs, group, sources)

    def rounded(self, scales: Floats) -> Weight:
        """`scales` are those that were folded, for each source."""
        own = scales[self._sources]
        return round_gptq(self._arrays, self._weight, self._matrix, own, self._hessian, self._precision)
