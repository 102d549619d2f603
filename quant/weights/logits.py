"""From the residuals after the last layer to log-probabilities, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ... import NybbleError
from ...gpu.device import Epilogue, Norm, Normed, upload
from ...gpu.formats.base import Weight
from ...models.weights import ModelWeights
from .arrays import Floats
from .stepper import HEAD_ROWS, Stepper

Head = Callable[[Floats], Floats]  # from up to HEAD_ROWS residuals to their log-probabilities


@contextmanager
def open_heads(stepper: Stepper, weights: ModelWeights, other: Weight | None) -> Iterator[tuple[Head, Head]]:
    """The model's own head, and the `other` one under the same norm, or else its own again."""
    device, config = stepper.device, stepper.config

    def load(weight: Weight) -> Head:
        matrix = device.load_matrix([weight])

        def log_probabilities(residuals: Floats) -> Floats:
            with device.scratch():
                x = Normed(upload(device, np.ascontiguousarray(residuals[:, : config.hidden])), norm)
                device.matmul(x, matrix, own := out[: len(residuals)], Epilogue.FLOAT)
                if config.softcap:
                    device.softcap(own, config.softcap)
                logits = device.read(own)[:, : config.vocab_size]
            logits -= logits.max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            return logits

        return log_probabilities

    stepper.arrays.make_room()
    with device.scratch():
        norm = Norm(upload(device, weights.final_norm()), config.norm_eps)
        out = device.empty((HEAD_ROWS, config.vocab_size + config.vocab_size % 2), np.float32)
        head = load(weights.head() or weights.embedding())
        yield head, load(other) if other else head


def divergences(
    stepper: Stepper,
    weights: ModelWeights,
    original: Floats,
    runs: Sequence[Floats],
    head: Weight | None = None,
) -> list[float]:
    """The mean of KL(original || run) over the tokens, for each run. The runs take `head`, if it is given."""
    rows, *others = (each.reshape(-1, each.shape[-1]) for each in (original, *runs))
    sums = np.zeros(len(runs))
    with open_heads(stepper, weights, head) as (exact, changed):
        for some in (slice(first, first + HEAD_ROWS) for first in range(0, len(rows), HEAD_ROWS)):
            probabilities = np.exp(theirs := exact(rows[some]))
            sums += [np.vecdot(probabilities, theirs - changed(each[some])).sum() for each in others]
    require_finite_logits(sums.sum())
    return [max(float(each), 0.0) / len(rows) for each in sums]


def require_finite_logits(divergence: float) -> None:
    if not np.isfinite(divergence):
        raise NybbleError("the logits are not finite: try --device cpu, which computes in float32")
