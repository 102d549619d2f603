"""GPTQ's Hessian, H = XᵀX for the inputs X of a matrix. A change D to the weights costs trace(DᵀHD)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.int4 import GROUP_SIZES
from .arrays import Arrays, Floats, Tensor

BLOCK = 128  # the side of the squares that the host factorizes. No group is larger.
MIN_DAMPING, DAMPING = 0.1, 0.6  # the first is for text that is unlike the calibration's
CONDITIONING = 1e-3  # of the diagonal: it keeps a sink's large terms from drowning the rest in float32

Groups = Iterable[int | None]  # the sizes that it will round in. Each constrains the order, at a small loss.


class Hessian:
    """Damped, with its inputs in `order` of rising power, and with its Cholesky factor L.

    Inputs are rounded last to first, so the strongest have the most others to compensate for their errors.
    That is GPTQ's act-order. But a group's inputs stay together, so that its grid can be chosen in its turn.
    """

    def __init__(
        self,
        arrays: Arrays,
        sums: Tensor,
        tokens: int,
        power: Floats | None = None,
        groups: Groups = GROUP_SIZES,
    ) -> None:
        """`power` is what the diagonal would be if every token counted once. It sets the damping."""
        xp, diagonal = arrays.xp, arrays.host(sums.diagonal())
        power = diagonal if power is None else power
        self._arrays = arrays
        self.groups = sorted({each for each in groups if each and len(power) % each == 0})
        self.order = _act_order(diagonal, self.groups)
        self.inverse_order = np.argsort(self.order)

        # With few tokens for each input, most correlations are chance. A dead input may be live later.
        damping = MIN_DAMPING + DAMPING * len(power) / max(tokens, 1)
        usual = np.median(power) or power.mean() or 1.0
        added = (damping * (power + usual) / 2 + CONDITIONING * diagonal)[self.order]
        order = xp.asarray(self.order)
        self.lower = sums.take(order, axis=0).take(order, axis=1)  # only on and below the diagonal blocks
        self._inverses: list[Tensor] = []
        pivots = [self._factorize(start, added) for start in range(0, len(power), BLOCK)]
        # What an error in each input costs, once those rounded after it have compensated for what they can.
        self.costs = np.square(np.concatenate(pivots))[self.inverse_order].astype(np.float32)

    def solve(self, right: Tensor) -> Tensor:
        """H⁻¹·right, both in the inputs' own order."""
        xp, lower = self._arrays.xp, self.lower
        x = right.take(xp.asarray(self.order), axis=0)
        blocks = [(n * BLOCK, (n + 1) * BLOCK, inverse) for n, inverse in enumerate(self._inverses)]
        for start, stop, inverse in blocks:
            x[start:stop] = inverse @ (x[start:stop] - lower[start:stop, :start] @ x[:start])
        for start, stop, inverse in reversed(blocks):
            x[start:stop] = inverse.T @ (x[start:stop] - lower[stop:, start:stop].T @ x[stop:])
        return x.take(xp.asarray(self.inverse_order), axis=0)

    def compensation(self, run: slice, errors: Tensor) -> Tensor:
        """The best change to a run of inputs, within a block, for the errors of all after it. In `order`."""
        block, start = divmod(run.start, BLOCK)
        own = slice(start, start + run.stop - run.start)
        return self._inverses[block][own, own].T @ (self.lower[run.stop :, run].T @ errors[run.stop :])

    def _factorize(self, start: int, added: NDArray[Any]) -> NDArray[Any]:
        """One column of blocks, in place. Nearly all of the work is in its two products."""
        arrays, lower, own = self._arrays, self.lower, slice(start, start + BLOCK)
        column = lower[start:, own] - lower[start:, :start] @ lower[own, :start].T
        corner = np.linalg.cholesky(arrays.host(column[:BLOCK]).astype(np.float64) + np.diag(added[own]))
        self._inverses.append(arrays.floats(np.linalg.inv(corner)))
        lower[own, own] = arrays.floats(corner)
        lower[own.stop :, own] = column[BLOCK:] @ self._inverses[-1].T
        return corner.diagonal()


def _act_order(power: Floats, groups: list[int]) -> NDArray[np.intp]:
    """Groups of each size are sorted whole, inside the next larger (GAR: Gafni et al., 2025)."""
    keys: list[NDArray[Any]] = [power]  # the last decides first
    for group in groups:
        numbers = np.arange(len(power)) // group
        keys += [numbers, np.bincount(numbers, power)[numbers]]
    order: NDArray[np.intp] = np.lexsort(keys)
    return order
