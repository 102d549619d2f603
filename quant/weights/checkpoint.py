"""The files of a quantized model. Each layer is a shard, which is final as soon as the layer is done."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.formats.base import Weight, release_pages
from ...models.blocks.block import BlockWeights
from ...models.checkpoint.folded import ChannelScales, scales_metadata
from ...models.checkpoint.inventory import FLOATS
from ...models.checkpoint.stored_tensor import DTYPES
from ...models.checkpoint.tensor_files import INDEX, map_tensors
from ...models.checkpoint.writer import layer_tensors, outer_tensors
from ...models.config import ModelConfig
from ...models.families.table import FAMILIES
from ...models.weights import ModelWeights
from .work_dir import replacing, write


def shard_path(folder: Path, config: ModelConfig, index: int) -> Path:
    """The shard after the layers' holds the embedding, the final norm, the head and what is carried over."""
    return folder / f"model-{index + 1:05}-of-{len(config.layers) + 1:05}.safetensors"


def write_layer(
    folder: Path,
    config: ModelConfig,
    index: int,
    layer: list[BlockWeights],
    scales: Mapping[str, ChannelScales],
    mixed: bool,
) -> None:
    tensors = layer_tensors(config, index, layer, mixed=mixed)
    _write_shard(shard_path(folder, config, index), tensors, **scales_metadata(index, scales))


def write_the_rest(
    folder: Path,
    source: Path,
    copied: Mapping[str, bytes],
    config: ModelConfig,
    weights: ModelWeights,
    section_for: Callable[[list[str]], dict[str, Any]],
    tables: Mapping[str, Weight],
) -> int:
    """After the last layer. Returns the bytes of the tensors.

    `copied` has the `source`'s other files, by name. `section_for` gives the `quantization_config`, from the
    prefixes of the tensors that are carried over. `tables` is as `outer_tensors` takes it.
    """
    skipped = skipped_tensors(source, config)
    rest = {**outer_tensors(config, weights, tables), **skipped, **weights.encoder_tensors()}
    _write_shard(shard_path(folder, config, len(config.layers)), rest)
    (folder / INDEX).unlink(missing_ok=True)
    tensors = map_tensors(folder)
    total = tensor_bytes(folder)
    weight_map = {name: tensors[name].path.name for name in sorted(tensors)}
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    for name, data in copied.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder / name, data)

    settings = json.loads(copied["config.json"])
    key = FAMILIES[config.family].section or (config.vision and config.vision.layout.language_key)
    language = settings.get(key or "") or {}
    for section in (settings, language):
        if weights.head() is not None and section.get("tie_word_embeddings"):  # tuning has parted them
            section["tie_word_embeddings"] = False
    carried = [prefix for prefix in config.names.skipped if any(name.startswith(prefix) for name in skipped)]
    settings["quantization_config"] = section_for(carried)
    _write_json(folder / "config.json", settings)
    return total


def skipped_tensors(source: Path, config: ModelConfig) -> dict[str, NDArray[Any]]:
    """Those that we do not serve and others may, such as a draft layer's."""
    tensors = map_tensors(source, drafts=True)
    found = {name: each for name, each in tensors.items() if name.startswith(config.names.skipped)}
    for name, tensor in found.items():
        if tensor.dtype not in FLOATS:
            raise NybbleError(f"{name} is {tensor.dtype}: give the model in 16 or 32 bits")
    return {name: tensor.array() for name, tensor in found.items()}


def tensor_bytes(folder: Path) -> int:
    return sum(tensor.nbytes for tensor in map_tensors(folder).values())


def _write_shard(path: Path, tensors: dict[str, NDArray[Any]], **metadata: str) -> None:
    """A tensor at a time: the safetensors library would hold two copies of them all."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # which aligns each
    spellings, end = {dtype: spelling for spelling, dtype in DTYPES.items()}, 0
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}  # transformers wants that word
    for name in names:
        tensor = tensors[name]
        offsets = end, (end := end + tensor.nbytes)
        entries[name] = {"dtype": spellings[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(tensors[name].reshape(-1).view(np.uint8).data)
            release_pages(tensors[name])


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode())
