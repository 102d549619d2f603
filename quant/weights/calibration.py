"""Windows of text, what they show of each layer's inputs, and the file that keeps both."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ... import NybbleError
from ...models.blocks.block import BlockWeights
from ...models.blocks.branches import DENSE, BranchesConfig
from ...models.blocks.moe import shared_expert
from ...models.blocks.per_layer import PerLayerConfig
from .arrays import Arrays, Floats, Tensor
from .experts import gated
from .latent import query_latents
from .stepper import Observer, Stepper, require_finite
from .streams import Windows

FILE = "calibration.safetensors"
FORMAT, VERSION = "nybble-calibration", "1"  # users keep these files: see docs/quantize.md
STATISTIC = re.compile(r"layers\.(\d{1,6})\.(\w+\.\w+)", re.ASCII)

Statistics = dict[str, Floats]  # of one layer's input channels, by names such as "qkv.absmax"


@dataclass(frozen=True, slots=True)
class Calibration:
    windows: Windows
    held_out: Windows  # for the report
    source: str  # of the text, for people to read
    vocabulary: str  # a digest of what the ids mean
    weights: str = ""  # a digest of the model that the statistics are of
    statistics: list[Statistics] = field(default_factory=list)  # for each layer, or empty

    def digest(self) -> str:
        """Of the windows and the statistics."""
        return hashlib.sha256(safetensors.numpy.save(self._tensors())).hexdigest()

    def encode(self) -> bytes:
        texts = {"source": self.source, "vocabulary": self.vocabulary, "weights": self.weights}
        return safetensors.numpy.save(self._tensors(), {"format": FORMAT, "version": VERSION, **texts})

    def _tensors(self) -> dict[str, NDArray[Any]]:
        tensors: dict[str, Windows | Floats] = {"windows": self.windows, "held_out": self.held_out}
        for index, layer in enumerate(self.statistics):
            tensors |= {f"layers.{index}.{name}": values for name, values in layer.items()}
        return {name: np.ascontiguousarray(values) for name, values in tensors.items()}


def read_calibration(path: Path) -> Calibration:
    """Names that it does not know are passed over, so the format can gain some within one version."""
    try:
        with safetensors.safe_open(path, "np") as file:
            texts = file.metadata() or {}
            if texts.get("format") != FORMAT:
                raise NybbleError(f"{path} was not written by `nybble calibrate`")
            if texts.get("version") != VERSION:
                raise NybbleError(
                    f"{path} has version {texts.get('version')!r}, and this nybble reads version {VERSION}: "
                    "upgrade nybble, or calibrate again"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        windows, held_out = tensors["windows"], tensors["held_out"]
        if not all(each.dtype == np.int32 and each.ndim == 2 for each in (windows, held_out)):
            raise ValueError("its windows are not a table of int32")
        layers: dict[int, Statistics] = {}
        for found in filter(None, map(STATISTIC.fullmatch, tensors)):
            layers.setdefault(int(found[1]), {})[found[2]] = tensors[found[0]]
        statistics = [layers[index] for index in range(len(layers))]
        source, vocabulary, weights = texts["source"], texts["vocabulary"], texts["weights"]
        return Calibration(windows, held_out, source, vocabulary, weights, statistics)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise NybbleError(f"cannot read {path} ({type(error).__name__}: {error}): calibrate again") from None


class _Channels:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._tokens = arrays, 0
        self._absmax, self._squares = np.zeros(1, np.float32), np.zeros(1)

    def add(self, x: Tensor) -> None:
        host = self._arrays.host
        self._tokens += len(x)
        self._absmax = np.maximum(self._absmax, host(self._arrays.xp.abs(x).max(axis=0)))
        self._squares = self._squares + host((x * x).sum(axis=0))

    def named(self, projection: str) -> Statistics:
        if not self._tokens:  # the input of a routed expert's down, or of a matrix that the block lacks
            return {}
        mean_square = (self._squares / self._tokens).astype(np.float32)
        return {f"{projection}.absmax": self._absmax, f"{projection}.mean_square": mean_square}


def measure_block(stepper: Stepper, weights: BlockWeights, residuals: Floats) -> Statistics:
    """The statistics of each projection's inputs. The residuals are taken through the block, in place."""
    if isinstance(block := weights.config, BranchesConfig):
        dense, routed = (_measure(stepper, each, residuals, stepper.watch) for each in block.split(weights))
        stepper.advance(weights, residuals)
        require_finite(weights.matrices[f"{DENSE}down"].name, residuals)
        return routed | {DENSE + name: values for name, values in dense.items()}
    if isinstance(block, PerLayerConfig):
        stepper.advance(weights, residuals)
        return {}
    return _measure(stepper, weights, residuals, stepper.advance)


def _measure(
    stepper: Stepper,
    weights: BlockWeights,
    residuals: Floats,
    run: Callable[[BlockWeights, Floats, Observer], None],
) -> Statistics:
    inputs, latents, outputs = (_Channels(stepper.arrays) for _ in range(3))
    shared = shared_expert(weights)  # whose down, alone of the experts', gets every token
    for some in stepper.batches(residuals):
        inputs.add(x := stepper.normed(some, weights.input_gain))
        if "q_b" in weights.matrices:
            latents.add(query_latents(stepper.arrays, weights, x))
        if shared:
            outputs.add(gated(stepper.arrays, x, shared["gate"], shared["up"]))
    run(weights, residuals, outputs.add)
    require_finite([*weights.matrices.values()][-1].name, residuals)
    first, *_, last = (weights.config.experts or [weights.config])[0].projections
    return inputs.named(first) | latents.named("q_b") | outputs.named(last)
