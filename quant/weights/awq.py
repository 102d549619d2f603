"""One layer to 4 bits: channel scales, then clipping, then rounding that makes up for its own errors.

Two copies of the calibration text run side by side, through the original and through what has been quantized
so far. Each matrix is fitted on the inputs that it will really get, to the outputs that the original gave,
so it also takes back some of the error of all that came before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...models.layers import Layer
from ...models.weights import LayerWeights
from .arrays import Floats, Tensor
from .experts import fit_experts
from .fitting import Readers, Sums, fit_writer
from .scales import fold_into_outputs, value_sources
from .stepper import HALVES, Half, Stepper

# Of each half: its norm, the matrices that read the norm, and the one that writes to the residual.
# The last of the readers makes that one's inputs.
ROLES = {"attention": ("attention_norm", ("q", "k", "v"), "o"), "mlp": ("mlp_norm", ("gate", "up"), "down")}


@dataclass(frozen=True, slots=True)
class Streams:
    """The text's residuals, in the original model and in the one that has been quantized so far."""

    original: Floats
    quantized: Floats

    def batches(self, stepper: Stepper) -> Iterator[tuple[Floats, Floats]]:
        return zip(stepper.batches(self.original), stepper.batches(self.quantized), strict=True)


def quantize_layer(stepper: Stepper, weights: LayerWeights, streams: Streams, group: int) -> LayerWeights:
    """The layer in 4 bits. Both streams are taken through it, in place."""
    with stepper.loaded(weights) as original:
        for half in HALVES:
            weights = _fit_half(stepper, weights, half, streams, group, original)
            with stepper.loaded(weights) as quantized:
                stepper.advance(quantized, half, streams.quantized)
    return weights


def _fit_half(
    stepper: Stepper, weights: LayerWeights, half: Half, streams: Streams, group: int, original: Layer
) -> LayerWeights:
    """The weights with one half in 4 bits. The original's stream is taken through that half, in place."""
    arrays, config, (norm, roles, writer) = stepper.arrays, stepper.config, ROLES[half]
    gain, parts = getattr(weights, norm), [getattr(weights, role) for role in roles]
    sums = Sums(arrays, config.hidden, config.hidden)
    for theirs, ours in streams.batches(stepper):
        x = stepper.normed(ours, gain)
        sums.add(x, stepper.normed(theirs, gain) - x)
    if half == "mlp" and weights.router:
        weights = fit_experts(stepper, weights, sums, streams.original, streams.quantized, group)
        stepper.advance(original, half, streams.original)
        return weights

    readers = Readers(config, sums, gain, parts, group)
    changed: dict[str, Any] = {role: readers.rounded(getattr(weights, role)) for role in roles}
    changed[norm] = readers.gain
    weights = replace(weights, **changed)
    del readers  # and its covariance

    stepper.advance(original, half, streams.original)
    weight = getattr(weights, writer)
    sums = _writer_sums(stepper, weights, half, streams, weight.inputs)
    sources = value_sources(config) if half == "attention" else np.arange(weight.inputs)
    rounded, scales = fit_writer(sums, weight, sources, group)
    changed = {writer: rounded, roles[-1]: fold_into_outputs(changed[roles[-1]], scales)}
    return replace(weights, **changed)


def _writer_sums(stepper: Stepper, weights: LayerWeights, half: Half, streams: Streams, inputs: int) -> Sums:
    """For o or down. What its outputs miss is the whole gap that the half would leave between the streams."""
    arrays, seen = stepper.arrays, list[Tensor]()
    sums = Sums(arrays, inputs, stepper.config.hidden)
    with stepper.loaded(weights) as trial:
        for theirs, ours in streams.batches(stepper):
            wanted, got = stepper.rows(theirs), arrays.observed(stepper.run(trial, half, ours, seen.append))
            # Later layers see a token through a norm, so the few with huge residuals must not set the fit.
            share = stepper.inverse_rms(wanted)
            sums.add(seen.pop() * share, (wanted - got) * share)
    return sums
