"""The files of a quantized model. Each layer is a shard, which is final as soon as the layer is done."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from ...models.blocks.block import BlockWeights
from ...models.checkpoint.tensor_files import INDEX, map_tensors
from ...models.checkpoint.writer import layer_tensors, outer_tensors, quantization_config
from ...models.config import ModelConfig
from ...models.weights import ModelWeights
from .work_dir import write


def shard_path(folder: Path, config: ModelConfig, index: int) -> Path:
    """The shard after the layers' holds the embedding, the final norm, the head and any vision encoder."""
    return folder / f"model-{index + 1:05}-of-{len(config.layers) + 1:05}.safetensors"


def write_layer(folder: Path, config: ModelConfig, index: int, layer: list[BlockWeights]) -> None:
    _write_shard(shard_path(folder, config, index), layer_tensors(config, index, layer))


def write_the_rest(
    folder: Path, copied: Mapping[str, bytes], config: ModelConfig, weights: ModelWeights, group: int | None
) -> int:
    """After the last layer. Returns the bytes of the tensors.

    `copied` has the original's other files, by name. With no `group` the weights are in 8 bits.
    """
    rest = {**outer_tensors(config, weights), **weights.encoder_tensors()}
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
    language = settings.get((config.vision and config.vision.layout.language_key) or "", {})
    for section in (settings, language):
        if weights.head() is not None and section.get("tie_word_embeddings"):  # tuning has parted them
            section["tie_word_embeddings"] = False
    settings["quantization_config"] = quantization_config(config, 4 if group else 8, group)
    _write_json(folder / "config.json", settings)
    return total


def tensor_bytes(folder: Path) -> int:
    return sum(tensor.nbytes for tensor in map_tensors(folder).values())


def _write_shard(path: Path, tensors: dict[str, NDArray[Any]]) -> None:
    write(path, safetensors.numpy.save(tensors, {"format": "pt"}))  # transformers wants that word


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode())
