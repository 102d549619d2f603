"""The files of a quantized model. Each layer is a shard, which is final as soon as the layer is done."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from ..models.config import ModelConfig
from ..models.json_file import read_json
from ..models.plain_file import refuse_foreign_link
from ..models.roles import LayerWeights, ModelWeights
from ..models.source import TOKENIZER_FILES, matches
from ..models.store import layer_tensors, outer_tensors, quantization_config
from ..models.tensor_files import INDEX, map_tensors
from .work_dir import write

# Other tools run the code that some families ship. We only copy it.
COPIED = (
    "generation_config.json",
    "tokenizer*",
    *TOKENIZER_FILES,
    "*.py",
    "LICENSE*",
    "NOTICE*",
    "preprocessor_config.json",
    "processor_config.json",
)


def copied_files(source: Path) -> list[Path]:
    files = (path for path in sorted(source.iterdir()) if path.is_file())
    copied = [path for path in files if matches(path, COPIED)]
    for path in copied:  # the output is often published
        refuse_foreign_link(path)
    return copied


def shard_path(folder: Path, config: ModelConfig, index: int) -> Path:
    """The shard after the layers' holds the embedding, the final norm, the head and any vision encoder."""
    return folder / f"model-{index + 1:05}-of-{config.layers + 1:05}.safetensors"


def write_layer(folder: Path, config: ModelConfig, index: int, layer: LayerWeights) -> None:
    _write_shard(shard_path(folder, config, index), layer_tensors(config, index, layer))


def write_the_rest(
    folder: Path, source: Path, config: ModelConfig, weights: ModelWeights, group: int | None
) -> int:
    """After the last layer. With no `group` the weights are in 8 bits. Returns the bytes of the tensors."""
    rest = {**outer_tensors(config, weights), **weights.encoder_tensors()}
    _write_shard(shard_path(folder, config, config.layers), rest)
    (folder / INDEX).unlink(missing_ok=True)
    tensors = map_tensors(folder)
    total = tensor_bytes(folder)
    homes = {name: tensors[name].path.name for name in sorted(tensors)}
    _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    for path in copied_files(source):
        write(folder / path.name, path.read_bytes())

    settings = read_json(source / "config.json")
    language = settings.get((config.vision and config.vision.layout.language_key) or "", {})
    for section in (settings, language):
        if weights.head() is not None and section.get("tie_word_embeddings"):  # tuning has parted them
            section["tie_word_embeddings"] = False
    _write_json(
        folder / "config.json",
        settings | {"quantization_config": quantization_config(config, 4 if group else 8, group)},
    )
    return total


def tensor_bytes(folder: Path) -> int:
    return sum(tensor.nbytes for tensor in map_tensors(folder).values())


def _write_shard(path: Path, tensors: dict[str, NDArray[Any]]) -> None:
    write(path, safetensors.numpy.save(tensors, {"format": "pt"}))  # transformers wants that word


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    write(path, (json.dumps(value, indent=2) + "\n").encode())
