"""The bytes of a checkpoint's safetensors files, from the source's shapes alone."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.dense import DTYPES
from ....models.checkpoint.folded import ChannelScales, scales_metadata, stated_scales
from ....models.checkpoint.locations import (
    final_gain_location,
    gain_locations,
    matrix_locations,
    parameter_shapes,
    per_layer_locations,
)
from ....models.config import ModelConfig
from ....models.weights import ModelWeights
from ..survey import layer_shapes
from .units import Unit

SHARD_BYTES = 64  # of a header, beside its entries
ENTRY_BYTES = 96  # of a tensor's entry, beside its name: the keys, the type, the shape and two offsets
SUFFIX = len(".weight_zero_point")  # the longest


class _Floats(NamedTuple):
    """The counts of the values that stay in floats, by tensor name."""

    narrow: dict[str, int]  # in the model's type
    exact: dict[str, int]  # in that, or in float32 if it cannot hold them


def fixed_bytes(metadata: ModelWeights, units: Sequence[Unit], carried: Mapping[str, NDArray[Any]]) -> int:
    """A close bound on the headers, and on the tensors of no unit. Those `carried` are copied as they are."""
    config, modules = metadata.config, [name for unit in units for name in unit.modules]
    narrow, exact = _floats(metadata, set(modules))
    tensors = DTYPES[config.dtype].itemsize * sum(narrow.values()) + 4 * sum(exact.values())
    entries = sum(len(name) + SUFFIX + ENTRY_BYTES for name in (*narrow, *exact, *carried, *modules * 4))
    shards = SHARD_BYTES * (len(config.layers) + 1) + _scales_bytes(config)
    return tensors + sum(tensor.nbytes for tensor in carried.values()) + entries + shards


def awq_bytes(metadata: ModelWeights, group: int, carried: Mapping[str, NDArray[Any]]) -> int:
    """Of what `--method awq` writes, less the headers' entries."""
    config = metadata.config
    locations = (each for index in range(len(config.layers)) for each in matrix_locations(config, index))
    narrow, exact = _floats(metadata, {each.module for each in locations if not each.matrix.dense})
    weights = sum(map(math.prod, (shape for layer in layer_shapes(config) for shape in layer)))
    floats = DTYPES[config.dtype].itemsize * (sum(narrow.values()) + sum(exact.values()))
    others = floats + sum(each.nbytes for each in carried.values()) + _scales_bytes(config)
    return weights // 2 + weights // group * 5 // 2 + others


def _scales_bytes(config: ModelConfig) -> int:
    """Of the folded channel scales, which each layer's header has."""

    def of_layer(index: int) -> int:
        shapes = {role: own for block in config.layers[index] for role, own in stated_scales(block).items()}
        scales = {role: ChannelScales(*(np.ones(n, np.float32) for n in own)) for role, own in shapes.items()}
        return len(json.dumps(scales_metadata(index, scales)))

    return sum(map(of_layer, range(len(config.layers))))


def _floats(metadata: ModelWeights, quantized: set[str]) -> _Floats:
    config, head = metadata.config, metadata.head()
    tables = [config.names.embedding] + [config.names.head] * (head is not None)
    narrow = dict.fromkeys(tables, config.vocab_size * config.hidden)
    if head is not None and head.bias is not None:
        narrow[f"{config.names.head}.bias"] = config.vocab_size
    gains, exact = [final_gain_location(config)], dict[str, int]()
    if found := per_layer_locations(config):
        narrow |= {each.module: math.prod(each.shape) for each in found[:2]}
        gains.append(found[2])
    for index in range(len(config.layers)):
        gains += gain_locations(config, index).values()
        exact |= {name: math.prod(shape) for name, shape in parameter_shapes(config, index).items()}
        matrices = (matrix for block in metadata.layer(index) for matrix in block.all_matrices())
        for location, matrix in zip(matrix_locations(config, index), matrices, strict=True):
            narrow[location.module] = math.prod(location.module_shape)
            if matrix.bias is not None:
                narrow[f"{location.module}.bias"] = location.module_shape[0]
    narrow = {name: count for name, count in narrow.items() if name not in quantized}
    return _Floats(narrow, exact | {gain.module: gain.size for gain in gains})
