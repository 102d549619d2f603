"""The second matrix of latent attention's queries, `q_b`, which reads the normed outputs of the first."""

from __future__ import annotations

from typing import Any

from ...models.blocks.block import BlockWeights
from ...models.blocks.latent_attention import LATENT_NORM_EPS
from .arrays import Arrays, Tensor
from .fitting import InputFit, Residuals, Sums
from .precision import Precisions
from .stepper import Stepper


def query_latents(arrays: Arrays, weights: BlockWeights, x: Tensor) -> Tensor:
    """The inputs of `q_b`, from those of the block."""
    y = arrays.linear(x, weights.matrices["q_a"])
    inverse_rms = ((y * y).mean(axis=1, keepdims=True) + LATENT_NORM_EPS) ** -0.5
    return y * inverse_rms * arrays.floats(weights.gains["q_a_norm"])


def fit_queries(
    stepper: Stepper,
    original: BlockWeights,
    fitted: BlockWeights,
    residuals: Residuals,
    precisions: Precisions,
) -> BlockWeights:
    """`fitted` has `q_a` quantized already. Neither residual has been through the block."""
    weight: Any = fitted.matrices["q_b"]
    sums = Sums(stepper.arrays, weight.inputs, weight.inputs)
    for batches in residuals.batches(stepper):
        wanted, got = (
            query_latents(stepper.arrays, weights, stepper.normed(batch, weights.input_gain))
            for weights, batch in zip((original, fitted), batches, strict=True)
        )
        sums.add(got, wanted - got)
    fit = InputFit(stepper.config, sums, fitted, [(weight, precisions["q_b"])], norm="q_a_norm")
    return fit.weights.updated(None, q_b=fit.rounded(weight, precisions["q_b"]))
