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
from .hessian import Groups, Hessian
from .precision import Precision
from .rounding import round_gptq, transposed
from .scales import Sources, fold_into_norm, search_scales
from .stepper import Stepper, require_finite

CORRECTION = 0.6  # of the least-squares correction for earlier errors. All of it would overfit.
ROWS = 2048  # tokens that are gathered for one product, since each product passes over all of the sums


class Residuals(NamedTuple):
    """Of the calibration text, in the original model and in the one that has been quantized so far."""

    original: Floats
    quantized: Floats

    def batches(self, stepper: Stepper) -> Iterator[tuple[Floats, Floats]]:
        return zip(stepper.batches(self.original), stepper.batches(self.quantized), strict=True)


class Sums:
    """XᵀX and XᵀM, where X is a matrix's inputs and M is what is missing from them, or from its outputs."""

    def __init__(self, arrays: Arrays, inputs: int, missing: int) -> None:
        xp, self.arrays, self._tokens = arrays.xp, arrays, 0
        self._squares = xp.zeros((inputs, inputs), np.float32)
        self._cross = xp.zeros((inputs, missing), np.float32)
        self._power = xp.zeros(inputs, np.float32)
        self._x, self._missing = (xp.empty((ROWS, width), np.float32) for width in (inputs, missing))
        self._waiting = 0

    def add(self, x: Tensor, missing: Tensor, emphasis: Floats | None = None) -> None:
        """With the tokens' `emphasis`, from sinks.py. Sinks recur in any text, so are corrected in full."""
        factors = self.arrays.floats(np.ones((len(x), 1)) if emphasis is None else emphasis)
        self._tokens += len(x)
        self._power += (x * x).sum(axis=0)
        while count := min(len(x), ROWS - self._waiting):
            free = slice(self._waiting, self._waiting + count)
            self._x[free] = x[:count] * factors[:count]
            self._missing[free] = missing[:count] * (factors[:count] - (1 - CORRECTION))
            x, missing, factors, self._waiting = x[count:], missing[count:], factors[count:], free.stop
            if self._waiting == ROWS:
                self._multiply()

    def _multiply(self) -> None:
        if self._waiting:
            x = self._x[: self._waiting]
            self._squares += x.T @ x
            self._cross += x.T @ self._missing[: self._waiting]
            self._waiting = 0

    def solve(self, name: str, groups: Groups) -> tuple[Hessian, Tensor]:
        """The Hessian, and a matrix R such that X·R supplies some of what is missing."""
        self._multiply()
        require_finite(name, [float(self._squares.diagonal().sum()), float(self._cross.sum())])
        hessian = Hessian(self.arrays, self._squares, self._tokens, self.arrays.host(self._power), groups)
        return hessian, hessian.solve(self._cross)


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
        self._hessian, self._correction = sums.solve(first.name, [each.group for _, each in parts])
        bits = min(precision.bits for _, precision in parts)  # beside 4 bits, the errors of 8 do not count
        group = max(precision.group or first.inputs for _, precision in parts if precision.bits == bits)
        matrices = (transposed(sums.arrays, part) for part, precision in parts if precision.bits == bits)
        wanted = search_scales(sums.arrays, matrices, self._hessian.costs, group, np.arange(first.inputs))
        self.weights, self._scales = fold_into_norm(config, weights, wanted, norm)

    def rounded(self, weight: DenseWeight, precision: Precision, heads: Floats | None = None) -> Weight:
        matrix = transposed(self._arrays, weight)
        matrix = matrix + self._correction @ matrix
        return round_gptq(self._arrays, weight, matrix, self._scales, self._hessian, precision, heads)


class OutputFit:
    """For a block's last projection. Its scales must be folded into what makes its inputs."""

    def __init__(self, sums: Sums, weight: DenseWeight, sources: Sources, precision: Precision) -> None:
        self._arrays, self._weight, self._sources, self._precision = sums.arrays, weight, sources, precision
        self._hessian, self._matrix = sums.solve(weight.name, [precision.group])
        self._matrix += transposed(sums.arrays, weight)
        group = precision.group or weight.inputs
        self.wanted = search_scales(sums.arrays, [self._matrix], self._hessian.costs, group, sources)

    def rounded(self, scales: Floats) -> Weight:
        """`scales` are those that were folded, for each source."""
        own = scales[self._sources]
        return round_gptq(self._arrays, self._weight, self._matrix, own, self._hessian, self._precision)
