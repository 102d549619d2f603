"""What quantizing cost: both models, as their files hold them, run side by side on text that was held out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ...gpu.formats.dense import DenseWeight
from ...models.weights import ModelWeights
from .arrays import Floats
from .logits import Head, open_heads, require_finite_logits
from .mixed.units import Allocation, Costs
from .precision import Precision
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


class MatrixChoice(msgspec.Struct, frozen=True):
    """What `mixed` chose for one matmul's matrices, or for a layer's experts."""

    name: str
    bits: int
    group_size: int | None  # None is one scale for each output
    bytes: int
    kl: dict[str, float]  # what it alone is estimated to cost at each choice, by `label`


class MixedReport(msgspec.Struct, frozen=True):
    model: str  # a digest of the source's weights and config
    matrices: list[MatrixChoice]

    @staticmethod
    def of(model: str, allocation: Allocation, costs: Costs) -> MixedReport:
        matrices = []
        for unit, chosen in allocation.items():
            kl = dict(zip(map(label, unit.choices), costs[unit], strict=True))
            matrices.append(MatrixChoice(unit.name, chosen.bits, chosen.group, unit.file_bytes(chosen), kl))
        return MixedReport(model, matrices)

    def lines(self) -> Iterator[str]:
        rows: dict[str, list[str]] = {}
        for each in self.matrices:
            layer, _, kind = each.name.replace("layers.", "layer ").rpartition(".")
            rows.setdefault(layer, []).append(f"{kind} {label(Precision(each.bits, each.group_size)):5}")
        yield "\nbits/group of each matrix"
        yield from (f"{layer:17}{'  '.join(cells)}".rstrip() for layer, cells in rows.items())


def label(precision: Precision) -> str:
    return f"{precision.bits}/{precision.group}" if precision.group else str(precision.bits)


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
    mixed: MixedReport | msgspec.UnsetType = msgspec.UNSET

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
        if self.mixed is not msgspec.UNSET:
            yield from self.mixed.lines()


def measure(stepper: Stepper, original: ModelWeights, quantized: ModelWeights, windows: Windows) -> Accuracy:
    residuals, drift = [embed(original, windows), embed(quantized, windows)], []
    batch = len(next(stepper.batches(residuals[0])))  # per-layer embeddings are read from a stepper's model
    steppers = stepper, Stepper(stepper.device, stepper.arrays, quantized, windows.shape[1], batch)
    indices = range(len(stepper.config.layers))
    for index in tqdm(indices, "Measuring", unit="layer", leave=False, disable=None):
        for weights, runner, own in zip((original, quantized), steppers, residuals, strict=True):
            with layer_of(weights, index) as layer:
                for block in layer:
                    runner.advance(block, own)
            require_finite(f"{stepper.config.names.layer}.{index}", own)
        theirs, ours = (each[..., : stepper.config.hidden] for each in residuals)
        gap = ours - theirs
        drift.append(float((np.vecdot(gap, gap) / (np.vecdot(theirs, theirs) + 1e-30)).mean()))

    head = quantized.head() or quantized.embedding()
    with open_heads(stepper, original, None if isinstance(head, DenseWeight) else head) as heads:
        kl, loss, original_loss, agreed = _compare(heads, residuals, windows) / windows[:, 1:].size
    require_finite_logits(kl)
    worst = np.argsort(-np.diff(drift, prepend=0))[:WORST].tolist()
    perplexity, exact = np.exp([loss, original_loss]).tolist()
    return Accuracy(len(windows), windows.shape[1], float(kl), perplexity, exact, float(agreed), drift, worst)


def _compare(heads: tuple[Head, Head], runs: list[Floats], windows: Windows) -> NDArray[Any]:
    """Sums over all predictions: divergence, each model's loss, and agreement on the likeliest token."""
    sums = np.zeros(4)
    for index, window in enumerate(windows):
        for start in range(0, len(window) - 1, HEAD_ROWS):
            following = window[start + 1 : start + 1 + HEAD_ROWS]
            rows = np.arange(len(following))
            theirs, ours = (head(run[index, start + rows]) for head, run in zip(heads, runs, strict=True))
            sums += (
                (np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64),
                -ours[rows, following].sum(),
                -theirs[rows, following].sum(),
                (ours.argmax(axis=1) == theirs.argmax(axis=1)).sum(),
            )
    return sums
