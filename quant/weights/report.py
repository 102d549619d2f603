"""What quantizing cost: both models, as their files hold them, run side by side on text that was held out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ... import NybbleError
from ...gpu.device import Epilogue, Norm, Normed, upload
from ...models.weights import ModelWeights
from .arrays import Floats
from .stepper import HEAD_ROWS, Stepper, layer_of, require_finite
from .streams import Windows, embed

FILE = "quantization_report.json"
WORST = 3


class Accuracy(msgspec.Struct, frozen=True):
    windows: int
    window_tokens: int
    kl: float  # the mean of KL(original || quantized), in nats
    perplexity: float
    original_perplexity: float
    top1_agreement: float
    drift: list[float]  # after each layer: a token's |error|² / |residual|², on average
    worst_layers: list[int]  # those that add the most drift, the worst first


class QuantizationReport(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    nybble: str
    method: str
    group_size: int | None
    device: str
    calibration_text: str | None
    calibration_windows: int
    held_out_text: str
    original_bytes: int
    bytes: int
    seconds: float  # of the last run, without this report
    cpu_seconds: float
    accuracy: Accuracy

    def lines(self) -> Iterator[str]:
        found = self.accuracy
        added = np.diff(found.drift, prepend=0)
        groups = f", groups of {self.group_size}" if self.group_size else ""
        yield f"method           {self.method}{groups}, on {self.device}"
        if self.calibration_text:
            tokens = f"{self.calibration_windows} x {found.window_tokens} tokens"
            yield f"calibrated on    {tokens} of {self.calibration_text}"
        yield f"time             {self.seconds:.0f} s, and {self.cpu_seconds:.0f} s of CPU"
        yield f"size             {self.bytes / 1e6:.1f} MB, from {self.original_bytes / 1e6:.1f} MB"
        yield f"measured on      {found.windows} x {found.window_tokens} tokens of {self.held_out_text}"
        yield f"kl               {found.kl:.3g} nats"
        yield f"perplexity       {found.perplexity:.3f}, from {found.original_perplexity:.3f}"
        yield f"top-1 agreement  {found.top1_agreement:.1%}"
        worst = ", ".join(f"{layer} ({added[layer]:+.2%})" for layer in found.worst_layers)
        yield f"worst layers     {worst}, by the squared error that they add to the residual"


def measure(stepper: Stepper, original: ModelWeights, quantized: ModelWeights, windows: Windows) -> Accuracy:
    residuals, drift = [embed(original, windows), embed(quantized, windows)], []
    indices = range(len(stepper.config.layers))
    for index in tqdm(indices, "Measuring", unit="layer", leave=False, disable=None):
        for weights, own in zip((original, quantized), residuals, strict=True):
            with layer_of(weights, index) as layer:
                for block in layer:
                    stepper.advance(block, own)
            require_finite(f"{stepper.config.names.layer}.{index}", own)
        theirs, ours = (each[..., : stepper.config.hidden] for each in residuals)
        gap = ours - theirs
        drift.append(float((np.vecdot(gap, gap) / (np.vecdot(theirs, theirs) + 1e-30)).mean()))

    stepper.arrays.make_room()
    with stepper.device.scratch():
        kl, loss, original_loss, agreed = (
            _compare(stepper, original, residuals, windows) / windows[:, 1:].size
        )
    if not np.isfinite(kl):
        raise NybbleError("the logits are not finite: try --device cpu, which computes in float32")
    worst = np.argsort(-np.diff(drift, prepend=0))[:WORST].tolist()
    perplexity, exact = np.exp([loss, original_loss]).tolist()
    return Accuracy(len(windows), windows.shape[1], float(kl), perplexity, exact, float(agreed), drift, worst)


def _compare(stepper: Stepper, weights: ModelWeights, runs: list[Floats], windows: Windows) -> NDArray[Any]:
    """Sums over all predictions: divergence, each model's loss, and agreement on the likeliest token."""
    device, config = stepper.device, stepper.config
    head = device.load_matrix([weights.head() or weights.embedding()])  # which quantizing leaves alone
    norm = Norm(upload(device, weights.final_norm()), config.norm_eps)
    out = device.empty((HEAD_ROWS, config.vocab_size + config.vocab_size % 2), np.float32)

    def log_probabilities(residuals: Floats) -> Floats:
        with device.scratch():
            x, own = Normed(upload(device, residuals), norm), out[: len(residuals)]
            device.matmul(x, head, own, Epilogue.FLOAT)
            if config.softcap:
                device.softcap(own, config.softcap)
            logits = device.read(own)[:, : config.vocab_size]
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits

    sums = np.zeros(4)
    for index, window in enumerate(windows):
        for start in range(0, len(window) - 1, HEAD_ROWS):
            following = window[start + 1 : start + 1 + HEAD_ROWS]
            rows = np.arange(len(following))
            theirs, ours = (log_probabilities(run[index, start + rows, : config.hidden]) for run in runs)
            sums += (
                (np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64),
                -ours[rows, following].sum(),
                -theirs[rows, following].sum(),
                (ours.argmax(axis=1) == theirs.argmax(axis=1)).sum(),
            )
    return sums
