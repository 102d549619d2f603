"""Quantizes a model layer by layer. Each is on the disk before the next is read."""

from __future__ import annotations

import logging
from typing import Any, Literal

from tqdm import tqdm

from ...gpu.formats.base import Weight
from ...models.blocks.block import BlockWeights
from ...models.weights import ModelWeights
from .arrays import Floats
from .awq import quantize_block
from .calibration import Calibration, Statistics, measure_block
from .checkpoint import shard_path, write_layer
from .fitting import Residuals
from .folded import folded_scales
from .mixed.units import HEAD, Allocation, layer_precisions
from .precision import Precision, uniform
from .rounding import round_block
from .smoothquant import smooth_block
from .stepper import Stepper, layer_of
from .streams import Windows, embed
from .tables import fit_table, head_hessian
from .work_dir import WorkDir

log = logging.getLogger(__name__)

Method = Literal["awq", "rtn", "smooth", "mixed"]
STREAMS = {"awq": 2, "mixed": 2, "rtn": 0, "smooth": 1}  # copies of the calibration text's residuals


def measure_layers(stepper: Stepper, weights: ModelWeights, windows: Windows) -> list[Statistics]:
    residuals, found = embed(weights, windows), []
    for index in tqdm(range(len(stepper.config.layers)), "Calibrating", unit="layer", leave=False):
        with layer_of(weights, index) as layer:
            each = [measure_block(stepper, block, residuals) for block in layer]
            found.append({name: values for statistics in each for name, values in statistics.items()})
    return found


def quantize_layers(
    stepper: Stepper,
    weights: ModelWeights,
    calibration: Calibration,
    work: WorkDir,
    method: Method,
    group: int,
    allocation: Allocation,
) -> list[Floats]:
    """Write the shards that the draft lacks, and return the streams that follow them.

    `awq` and `rtn` take the `group`, and `mixed` the `allocation`.
    """
    config, known = stepper.config, calibration.statistics if method == "smooth" else []

    def quantized(index: int, block: BlockWeights, streams: list[Floats]) -> BlockWeights:
        if method == "awq":
            return quantize_block(
                stepper, block, Residuals(*streams), uniform(block.config, Precision(4, group))
            )
        if method == "mixed":
            return quantize_block(stepper, block, Residuals(*streams), layer_precisions(allocation, index))
        if method == "rtn":
            return round_block(stepper.arrays, block, group)
        statistics = known[index] if known else measure_block(stepper, block, *streams)
        return smooth_block(stepper.arrays, config, block, statistics)

    done, streams = work.progress()
    if done and all(shard_path(work.draft, config, index).exists() for index in range(done)):
        log.info("Resuming after layer %d of %d", done, len(config.layers))
    else:
        done = 0
        streams = [embed(weights, calibration.windows) for _ in range(0 if known else STREAMS[method])]
    left = range(done, len(config.layers))
    for index in tqdm(left, "Quantizing", len(config.layers), initial=done, unit="layer", leave=False):
        with layer_of(weights, index) as layer:
            blocks = [quantized(index, block, streams) for block in layer]
            scales = {} if method == "rtn" else folded_scales(layer, blocks)
            write_layer(work.draft, config, index, blocks, scales, method == "mixed")
            del blocks  # before the next layer's are made
        work.save_progress(index + 1, streams, always=index + 1 == len(config.layers))
    return streams


def quantize_tables(
    stepper: Stepper, weights: ModelWeights, allocation: Allocation, residuals: Residuals
) -> dict[str, Weight]:
    """The embedding and the head, where allocated, by module name. `residuals` follow the last layer."""
    head, gain = weights.head(), weights.final_norm()
    found: dict[str, Weight] = {}
    for unit, precision in allocation.items():
        if unit.layer is None:
            table: Any = head if unit.kind == HEAD else weights.embedding()
            is_head = unit.kind == HEAD or head is None
            hessian = head_hessian(stepper, gain, residuals.quantized, precision) if is_head else None
            fitted = fit_table(stepper.arrays, table, precision, hessian)
            found |= dict.fromkeys(unit.modules, fitted)
    return found
