"""What is known of a model before any of it runs: whether it can be quantized, and what that will take."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ... import NybbleError
from ...gpu.formats.base import Weight, release_pages
from ...gpu.formats.dense import DTYPES, DenseWeight
from ...gpu.formats.int4 import GROUP_SIZES
from ...models.checkpoint.json_file import JsonSettings
from ...models.checkpoint.locations import matrix_locations
from ...models.checkpoint.quantization import SIDE_FILES
from ...models.checkpoint.stored_tensor import DTYPES as STORED_DTYPES
from ...models.checkpoint.tensor_files import map_tensors
from ...models.config import ModelConfig
from ...models.weights import ModelWeights
from .checkpoint import skipped_tensors
from .stepper import layer_of

SCANNED_ROWS = 256  # at a time
HEADER_BYTES = 1 << 20
NAME_BYTES = 1024  # for the three tensors of a matrix, in a header and in the index


def refuse_quantized(folder: Path) -> None:
    """By the config alone, and whether or not we could read the format."""
    config = JsonSettings.read(folder / "config.json")
    places = (config, *map(config.section, ("llm_config", "text_config")))  # a vision model has two configs
    found = (at.section(at.spelling("quantization_config", "compression_config")).values for at in places)
    section = next(filter(None, found), {})
    methods = [method for name, method in SIDE_FILES.items() if (folder / name).exists()]
    if section or methods:
        method = section.get("quant_method", "an unnamed method") if section else methods[0]
        remedy = "give its original, in 16 or 32 bits"
        if method == "mxfp4" and config.values.get("model_type") == "gpt_oss":  # this is its original
            remedy = "serve it as it is, since its experts were trained in 4 bits and stay packed"
        raise NybbleError(f"{folder} is already quantized, by {method}: {remedy}")


def layer_shapes(config: ModelConfig) -> list[list[tuple[int, int]]]:
    """For each layer, the (outputs, inputs) of the matrices that are quantized."""
    layers = (matrix_locations(config, index) for index in range(len(config.layers)))
    return [[each.shape for each in layer if not each.matrix.dense] for layer in layers]


def choose_group(config: ModelConfig, asked: int | None) -> int:
    widths = sorted({inputs for layer in layer_shapes(config) for _, inputs in layer})
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if fitting and (asked is None or asked in fitting):
        return asked or max(fitting)
    listed, sizes = " and ".join(map(str, widths)), " or ".join(map(str, fitting or GROUP_SIZES))
    if not fitting:
        raise NybbleError(f"no group of {sizes} divides the model's widths, {listed}: use --method smooth")
    fault = f"does not divide the model's widths, {listed}" if asked in GROUP_SIZES else "is not supported"
    raise NybbleError(f"a group size of {asked} {fault}: use --group-size {sizes}")


def output_bytes(source: Path, config: ModelConfig, weights: ModelWeights, group: int | None) -> int:
    """A bound on the checkpoint, for 4 bits in groups or else for 8 bits."""
    each = 0.5 + 2.5 / group if group else 1  # a group has a scale of two bytes and a zero of half a byte
    shapes = (shape for layer in layer_shapes(config) for shape in layer)
    matrices = sum(outputs * (inputs * each + 8) for outputs, inputs in shapes)
    tables = 1 if weights.metadata().head() is None else 2
    dense = (each for block in config.blocks for each in block.matrices.values() if each.dense)
    weights_in_floats = tables * config.vocab_size * config.hidden + sum(
        math.prod(each.cut.shape) for each in dense
    )
    if own := config.per_layer:
        weights_in_floats += (config.vocab_size + config.hidden + 1) * own.layers * own.width
    small = config.hidden + sum(
        sum(block.all_gains.values()) + sum(map(math.prod, block.all_parameters.values()))
        for block in config.blocks
    )
    floats = weights_in_floats * DTYPES[config.dtype].itemsize + 4 * small
    carried = {**skipped_tensors(source, config), **weights.encoder_tensors()}
    return int(matrices) + floats + sum(tensor.nbytes for tensor in carried.values()) + naming_bytes(config)


def naming_bytes(config: ModelConfig) -> int:
    """A bound on the headers, the index, the config and the report."""
    return HEADER_BYTES + NAME_BYTES * sum(map(len, layer_shapes(config)))


def statistics_bytes(config: ModelConfig) -> int:
    """A bound on what `calibrate` saves: two floats for each input of each block, and of one expert."""
    blocks = (each for block in config.blocks for each in (block, *block.experts[:1]))
    inputs = sum(len(each.cut.inputs) for block in blocks for each in block.matrices.values())
    return HEADER_BYTES + 8 * inputs


def working_bytes(config: ModelConfig, rows: int, *, hessians: bool, heads: int) -> int:
    """An estimate of the most that the decoder and the algebra hold at once, for steps of `rows` tokens."""
    layers = layer_shapes(config)
    widest = max(inputs for layer in layers for _, inputs in layer)
    largest = max(outputs * inputs for layer in layers for outputs, inputs in layer)
    layer = max(sum(outputs * inputs for outputs, inputs in layer) for layer in layers)
    algebra = 4 * (3 * widest**2 + 6 * largest if hessians else 3 * largest)
    return max(4 * layer + algebra, 4 * heads * config.vocab_size * config.hidden) + 32 * rows * widest


def scan(config: ModelConfig, weights: ModelWeights) -> None:
    """Read every weight once, refusing any that is not finite."""
    weights.final_norm()  # norms and biases are checked as they are read

    def check(weight: Weight) -> None:
        if not isinstance(weight, DenseWeight):
            raise NybbleError(f"{weight.name} is already quantized: give the model in 16 or 32 bits")
        for start in range(0, weight.outputs, SCANNED_ROWS):
            if not _all_finite(weight.values[start : start + SCANNED_ROWS]):
                bad = np.argwhere(~np.isfinite(values := weight.values.astype(np.float32)))
                raise NybbleError(
                    f"{weight.name} holds {values[tuple(bad[0])]} at {bad[0].tolist()}, and {len(bad)} of "
                    f"its {values.size} weights are not finite: give an earlier checkpoint"
                )
        release_pages(weight.values)

    for table in filter(None, (weights.embedding(), weights.head(), *(weights.per_layer() or ())[:2])):
        check(table)
    for name, tensor in weights.encoder_tensors().items():
        if not _all_finite(tensor):
            raise NybbleError(f"{name} holds weights that are not finite: give an earlier checkpoint")
    indices = range(len(config.layers))
    for index in tqdm(indices, "Checking weights", unit="layer", delay=2, leave=False, disable=None):
        with layer_of(weights, index) as layer:
            for weight in (each for block in layer for each in block.all_matrices()):
                check(weight)


def tensors_digest(folder: Path) -> str:
    """Of every value of every tensor, however the files share them out."""
    digest, tensors = hashlib.sha256(), sorted(map_tensors(folder).items())
    for name, tensor in tqdm(tensors, "Hashing weights", unit="tensor", delay=2, leave=False, disable=None):
        if tensor.dtype in STORED_DTYPES:
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.array().reshape(-1).view(np.uint8).data)
            release_pages(tensor.data)
    return digest.hexdigest()


def _all_finite(values: NDArray[np.generic]) -> bool:
    """NumPy is slow on 16-bit floats. With the sign shifted out, finite bits are below infinity's."""
    bits = np.dtype(f"u{values.itemsize}")
    return bool((values.view(bits) << 1).max() < (np.full(1, np.inf, values.dtype).view(bits) << 1)[0])
