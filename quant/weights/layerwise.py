"""The walk through a model's layers. Each is on the disk before the next is read."""

from __future__ import annotations

import logging
from typing import Literal

from tqdm import tqdm

from ...models.weights import LayerWeights, ModelWeights
from .arrays import Floats
from .awq import Streams, quantize_layer
from .calibration import Calibration, Statistics, measure_layer
from .checkpoint import shard_path, write_layer
from .rounding import round_layer
from .smoothquant import smooth_layer
from .stepper import Stepper, Windows, embed, layer_of
from .work_dir import WorkDir

log = logging.getLogger(__name__)

Method = Literal["awq", "rtn", "smooth"]
STREAMS = {"awq": 2, "rtn": 0, "smooth": 1}  # copies of the calibration text's residuals


def measure_layers(stepper: Stepper, weights: ModelWeights, windows: Windows) -> list[Statistics]:
    residuals, found = embed(weights, windows), []
    for index in tqdm(range(stepper.config.layers), "Calibrating", unit="layer", leave=False):
        with layer_of(weights, index) as layer:
            found.append(measure_layer(stepper.at(index), layer, residuals))
    return found


def quantize_layers(
    stepper: Stepper,
    weights: ModelWeights,
    calibration: Calibration,
    work: WorkDir,
    method: Method,
    group: int,
) -> None:
    """Write the shards that the draft lacks. `smooth` has no use for `group`."""
    config, known = stepper.config, calibration.statistics if method == "smooth" else []

    def quantized(index: int, layer: LayerWeights, streams: list[Floats]) -> LayerWeights:
        if method == "awq":
            return quantize_layer(stepper.at(index), layer, Streams(*streams), group)
        if method == "rtn":
            return round_layer(stepper.arrays, layer, group)
        statistics = known[index] if known else measure_layer(stepper.at(index), layer, *streams)
        return smooth_layer(stepper.arrays, config, layer, statistics)

    done, streams = work.progress()
    if done and all(shard_path(work.draft, config, index).exists() for index in range(done)):
        log.info("Resuming after layer %d of %d", done, config.layers)
    else:
        done = 0
        streams = [embed(weights, calibration.windows) for _ in range(0 if known else STREAMS[method])]
    left = range(done, config.layers)
    for index in tqdm(left, "Quantizing", config.layers, initial=done, unit="layer", leave=False):
        with layer_of(weights, index) as layer:
            write_layer(work.draft, config, index, quantized(index, layer, streams))
        work.save_progress(index + 1, streams, always=index + 1 == config.layers)
