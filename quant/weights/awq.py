"""One block to 4 or 8 bits: AWQ's channel scales (Lin et al., 2023), then GPTQ's rounding with a clip search.

The calibration text runs through both the original model and what has been quantized so far. Each matrix is
fitted on the inputs that it will really get, to the outputs that the original gave, so it also corrects some
of the error of all that came before it. GPTAQ (Li et al., 2025) calls this asymmetric calibration.
"""

from __future__ import annotations

from typing import Any

from ...models.blocks.block import BlockWeights
from ...models.blocks.branches import DENSE, BranchesConfig
from ...models.blocks.per_layer import PerLayerConfig
from .arrays import Floats, Tensor
from .experts import fit_experts
from .fitting import InputFit, OutputFit, Residuals, Sums
from .latent import fit_queries
from .precision import Precisions, under
from .scales import fold_into_source, input_roles, input_sources
from .scores import score_hessians
from .sinks import AT_INPUT, AT_OUTPUT, emphasis
from .stepper import Stepper


def quantize_block(
    stepper: Stepper, weights: BlockWeights, residuals: Residuals, precisions: Precisions
) -> BlockWeights:
    """The block with each matrix at its precision. Both residuals are taken through it, in place."""
    block = weights.config
    if block.output_norm:
        fitted = _fit_sandwiched(stepper, weights, residuals, precisions)
        stepper.advance(weights, residuals.original)
    elif weights.experts:
        fitted = fit_experts(
            stepper, weights, _input_sums(stepper, weights, residuals), residuals, precisions
        )
        stepper.advance(weights, residuals.original)
    else:
        fitted = _fit_input(stepper, weights, residuals, precisions)
        if "q_b" in weights.matrices:
            fitted = fit_queries(stepper, weights, fitted, residuals, precisions)
        stepper.advance(weights, residuals.original)
        return _fit_output(stepper, fitted, residuals, precisions)
    stepper.advance(fitted, residuals.quantized)
    return fitted


def _input_sums(stepper: Stepper, weights: BlockWeights, residuals: Residuals) -> Sums:
    sums = Sums(stepper.arrays, stepper.config.hidden, stepper.config.hidden)
    for original, quantized in residuals.batches(stepper):
        x = stepper.normed(quantized, weights.input_gain)
        factors = emphasis(original, stepper.config.hidden, AT_INPUT)
        sums.add(x, stepper.normed(original, weights.input_gain) - x, factors)
    return sums


def _fit_sandwiched(
    stepper: Stepper, weights: BlockWeights, residuals: Residuals, precisions: Precisions
) -> BlockWeights:
    """A norm hides the residuals' gap from the last projection, so its target is the original's output."""
    if isinstance(block := weights.config, PerLayerConfig):
        return weights
    if isinstance(block, BranchesConfig):
        mlp, moe = block.split(weights)
        moe = fit_experts(stepper, moe, _input_sums(stepper, moe, residuals), residuals, precisions)
        return block.joined(weights, _fit_sandwiched(stepper, mlp, residuals, under(DENSE, precisions)), moe)
    fitted = _fit_input(stepper, weights, residuals, precisions)
    *_, role = block.matrices
    arrays, seen = stepper.arrays, list[Tensor]()
    matrix = arrays.floats(weights.matrices[role].dequantize()).T
    sums = Sums(arrays, *matrix.shape)
    with stepper.loaded(weights) as exact, stepper.loaded(fitted) as trial:
        for original, quantized in residuals.batches(stepper):
            stepper.run(exact, original, seen.append)
            stepper.run(trial, quantized, seen.append)
            got, wanted = seen.pop(), seen.pop() @ matrix
            weighting, factors = stepper.inverse_rms(wanted), emphasis(original, block.hidden, AT_INPUT)
            sums.add(got * weighting, (wanted - got @ matrix) * weighting, factors)
    return _round_output(stepper, fitted, sums, precisions)[0]


def _fit_input(
    stepper: Stepper, weights: BlockWeights, residuals: Residuals, precisions: Precisions
) -> BlockWeights:
    """Such as qkv, or gate_up."""
    parts: dict[str, Any] = {role: weights.matrices[role] for role in input_roles(weights.config)}
    heads, sums = (
        score_hessians(stepper, weights, residuals.original),
        _input_sums(stepper, weights, residuals),
    )
    fit = InputFit(stepper.config, sums, weights, [(part, precisions[role]) for role, part in parts.items()])
    return fit.weights.updated(
        None, **{role: fit.rounded(part, precisions[role], heads.get(role)) for role, part in parts.items()}
    )


def _fit_output(
    stepper: Stepper, weights: BlockWeights, residuals: Residuals, precisions: Precisions
) -> BlockWeights:
    """Such as o, or down. Its target is the whole gap that the block would leave between the residuals.

    The original residual has been through the block, and this takes the quantized one through.
    """
    *_, role = weights.config.matrices
    arrays, hidden, seen = stepper.arrays, stepper.config.hidden, list[Tensor]()
    exact: Any = weights.matrices[role]
    sums, (windows, length, width) = Sums(arrays, exact.inputs, hidden), residuals.quantized.shape
    keeps = width == hidden and 4 * windows * length * exact.inputs <= arrays.kept_bytes
    with stepper.loaded(weights) as trial:
        for original, quantized in residuals.batches(stepper):
            wanted, got = stepper.rows(original), arrays.observed(stepper.run(trial, quantized, seen.append))
            weighting = stepper.inverse_rms(wanted)  # later layers see a token through a norm
            factors = emphasis(original, hidden, AT_OUTPUT)
            sums.add(seen[-1] * weighting, (wanted - got) * weighting, factors)
            if keeps:
                quantized[...] = arrays.host(got).reshape(quantized.shape)
            else:
                seen.clear()
    fitted, scales = _round_output(stepper, weights, sums, precisions)
    if not keeps:
        stepper.advance(fitted, residuals.quantized)
        return fitted
    # Only this matrix has changed since the block ran, so its change is all that the residual lacks.
    change = arrays.floats(fitted.matrices[role].dequantize()) / arrays.floats(scales)
    change -= arrays.floats(exact.values)
    for x, quantized in zip(seen, stepper.batches(residuals.quantized), strict=True):
        quantized += arrays.host(x @ change.T).reshape(quantized.shape)
    return fitted


def _round_output(
    stepper: Stepper, weights: BlockWeights, sums: Sums, precisions: Precisions
) -> tuple[BlockWeights, Floats]:
    """With the scale of each of the matrix's inputs."""
    *_, role = weights.config.matrices
    matrices: Any = weights.matrices
    sources = input_sources(weights.config)
    fit = OutputFit(sums, matrices[role], sources, precisions[role])
    folded, scales = fold_into_source(stepper.config, weights, fit.wanted)
    return folded.updated(None, **{role: fit.rounded(scales)}), scales[sources]
