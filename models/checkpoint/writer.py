"""The inverse of reading: weights as the tensors of a checkpoint, in the family's own names and layouts.

4-bit weights are written in AWQ's GEMM packing, and 8-bit ones as compressed-tensors W8A8. With `mixed`, both
are written as pack_quantized.py says.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.formats.base import Weight, joined_bias
from ...gpu.formats.dense import DTYPES, DenseWeight
from ...gpu.formats.int4 import Int4Weight
from ...gpu.formats.nibbles import pack_awq, unpack_awq
from ...gpu.formats.w8a8 import W8A8Weight
from ..blocks.block import BlockWeights
from ..config import ModelConfig
from ..families.table import FAMILIES
from ..weights import ModelWeights
from .locations import final_gain_location, gain_locations, matrix_locations, per_layer_locations
from .pack_quantized import LAYOUT, config_groups, packed_tensors
from .scheme import Scheme

Tensors = dict[str, NDArray[Any]]


def layer_tensors(
    config: ModelConfig, index: int, layer: Sequence[BlockWeights], *, mixed: bool = False
) -> Tensors:
    """Of a whole layer. Matrices of floats are written as `config.dtype`."""
    tensors, modules, gains = Tensors(), defaultdict(list), gain_locations(config, index)
    for block in layer:
        for role, gain in block.gains.items():
            tensors |= _exact(config, f"{gains[role].module}.weight", gains[role].stored(gain))
        for role, values in block.parameters.items():
            tensors |= _exact(config, config.names.of(index, role), values)
    matrices = (matrix for block in layer for matrix in block.all_matrices())
    for location, matrix in zip(matrix_locations(config, index), matrices, strict=True):
        modules[location.module].append((location.rows(), matrix))
    for name, parts in modules.items():
        rows = np.concatenate([rows for rows, _ in parts])
        order = slice(None) if np.array_equal(rows, np.arange(len(rows))) else np.argsort(rows)
        tensors |= _module_tensors(config, name, [matrix for _, matrix in parts], order, mixed)
    return tensors


def outer_tensors(config: ModelConfig, weights: ModelWeights, tables: Mapping[str, Weight] = {}) -> Tensors:
    """The embedding, the final norm, any per-layer embeddings, and the head unless it is the embedding.

    `tables` has those of the embedding and the head that are quantized, by module name.
    """
    names, norm = config.names, final_gain_location(config)

    def table_tensors(name: str, weight: Weight) -> Tensors:
        return _module_tensors(config, name, [tables.get(name, weight)], slice(None), name in tables)

    tensors = table_tensors(names.embedding, weights.embedding())
    tensors |= _exact(config, f"{norm.module}.weight", norm.stored(weights.final_norm()))
    if (found := per_layer_locations(config)) and (own := weights.per_layer()):
        table, projection, gain = found
        tensors |= _module_tensors(config, table.module, [own.table])
        tensors |= _module_tensors(config, projection.module, [own.projection])
        tensors |= _exact(config, f"{gain.module}.weight", own.gain)
    return tensors | (table_tensors(names.head, head) if (head := weights.head()) else {})


def quantization_config(
    config: ModelConfig, bits: int, group_size: int | None = None, unquantized: Iterable[str] = ()
) -> dict[str, Any]:
    """The section of config.json. `unquantized` has modules, and prefixes that end in a dot."""
    kept = _skip_list(config, bits, unquantized)
    if bits == 4:
        awq = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
        return awq | {"zero_point": True, "modules_to_not_convert": kept}
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": kept,
    }


def mixed_config(
    config: ModelConfig, schemes: Mapping[str, Scheme], unquantized: Iterable[str] = ()
) -> dict[str, Any]:
    """The same, for a scheme for each module."""
    return {
        "quant_method": "compressed-tensors",
        "format": LAYOUT,
        "quantization_status": "compressed",
        "config_groups": config_groups(schemes),
        "ignore": [name for name in _skip_list(config, 8, unquantized) if name not in schemes],
    }


def _skip_list(config: ModelConfig, bits: int, unquantized: Iterable[str]) -> list[str]:
    """What stays in floats: the head, the dense matrices such as routers, any encoder, and `unquantized`.

    For AWQ, transformers looks for an entry at either end of a module's name, and vLLM anywhere in it.
    compressed-tensors takes a whole name or a pattern.
    """
    names = config.names
    locations = (each for index in range(len(config.layers)) for each in matrix_locations(config, index))
    # A wrapped decoder may be loaded alone, and then has another body.
    body = names.body if bits == 4 and FAMILIES[config.family].section else ""
    entries = [names.head, *(each.module.removeprefix(body) for each in locations if each.matrix.dense)]
    if found := per_layer_locations(config):
        entries.append(found[1].module.removeprefix(body))
    encoder = (
        (config.vision.layout.tower_prefix, config.vision.layout.connector_prefix) if config.vision else ()
    )
    for name in (*unquantized, *encoder):
        if not name.endswith("."):
            entries.append(name)
            continue
        for prefix in (name, name.removeprefix("model.")):  # vLLM drops that from some towers
            entries.append(prefix.rstrip(".") if bits == 4 else f"re:{prefix}*")
    return list(dict.fromkeys(entries))


def _module_tensors(
    config: ModelConfig,
    name: str,
    parts: Sequence[Weight],
    order: slice | NDArray[np.intp] = slice(None),
    mixed: bool = False,
) -> Tensors:
    """The parts' outputs end to end, and then put in `order`."""

    def joined(field: str, axis: int = 0) -> NDArray[Any]:
        arrays = [getattr(part, field) for part in parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)

    def words(field: str) -> NDArray[np.int32]:
        packed = joined(field, 1)
        return (packed if isinstance(order, slice) else pack_awq(unpack_awq(packed)[:, order])).view(np.int32)

    tensors: Tensors
    if all(isinstance(part, DenseWeight) for part in parts):
        tensors = {"weight": _floats(config, name, joined("values")[order])}
    elif mixed:
        tensors = packed_tensors(parts, order)
    elif all(isinstance(part, W8A8Weight) for part in parts):
        tensors = {"weight": joined("codes")[order], "weight_scale": joined("scales")[order][:, None]}
    elif all(isinstance(part, Int4Weight) and part.order is None for part in parts):
        scales = joined("scales", 1)[:, order]
        tensors = {"qweight": words("codes"), "qzeros": words("zeros"), "scales": scales}
    else:
        raise ValueError(f"{name} must be all floats, all 8-bit, or all 4-bit with no act-order")
    if (bias := joined_bias(parts)) is not None:
        tensors["bias"] = _floats(config, f"{name}.bias", bias[order])
    return {f"{name}.{key}": np.ascontiguousarray(tensor) for key, tensor in tensors.items()}


def _exact(config: ModelConfig, name: str, values: NDArray[np.float32]) -> Tensors:
    """As `config.dtype` if that holds it. Some checkpoints keep a few small tensors in float32."""
    narrow = _floats(config, name, values)
    return {
        name: np.ascontiguousarray(narrow if np.array_equal(narrow.astype(np.float32), values) else values)
    }


def _floats(config: ModelConfig, name: str, values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        narrow = values.astype(DTYPES[config.dtype], copy=False)
    if narrow is not values and np.isinf(narrow).any():
        raise NybbleError(f"{name} holds a value that does not fit {config.dtype}: write it as bfloat16")
    return narrow
