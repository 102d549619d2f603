"""`nybble convert`: a checked, self-contained copy of a model, in safetensors."""

from __future__ import annotations

import json
import shutil
import signal
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from tqdm import tqdm

from .. import NybbleError
from ..models.checkpoint.folded import stored_scales
from ..models.checkpoint.inventory import FLOATS
from ..models.checkpoint.json_file import read_json
from ..models.checkpoint.model_files import (
    NAMED_TEMPLATES,
    OTHER_VOCABULARIES,
    VOCABULARIES,
    licence_files,
    model_files,
    read_for_copy,
    tokenizer_files,
)
from ..models.checkpoint.quantization import check_model_format
from ..models.checkpoint.reader import open_weights
from ..models.checkpoint.readers.base import finite
from ..models.checkpoint.source import resolve_model
from ..models.checkpoint.stored_tensor import DTYPES, StoredTensor
from ..models.checkpoint.tensor_files import INDEX, SINGLE, map_tensors
from ..models.config import ModelConfig, read_stored_config
from ..server.text.templates.choice import TemplateChoice, choose_template
from ..server.text.tokenizer.chosen import open_tokenizer
from .convert_folder import files_to_replace, licence_record, staging_folder
from .options import model_format_flag

SHARD_BYTES = 2 << 30
CHUNK_VALUES = 1 << 24  # checked for NaN and infinity at a time
CLIP_BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")  # in Gemma 4's towers; may be ±inf


@click.command()
@click.argument("model")
@click.option("--dst-path", type=click.Path(path_type=Path), default="workspace", help="The folder to write.")
@click.option("--overwrite", is_flag=True, help="Replace the model in that folder. Other files stay.")
@model_format_flag
@click.option("--group-size", type=click.IntRange(1), metavar="N", help="Checked, and never needed.")
@click.option("--chat-template", metavar="NAME_OR_FILE", help="Store this in place of the model's own.")
@click.option(
    "--tokenizer-path",
    type=click.Path(exists=True, path_type=Path),
    help="Take the tokenizer from this folder, or from the folder of this file.",
)
def convert(
    model: str,
    dst_path: Path,
    overwrite: bool,
    model_format: str | None,
    group_size: int | None,
    chat_template: str | None,
    tokenizer_path: Path | None,
) -> None:
    """Check a model, and copy it into one self-contained folder.

    Serving never needs this. The weights keep their values, and the copy serves at any --tp.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too removes the staging folder
    choice = choose_template(chat_template)
    config = read_stored_config(resolve_model(model, weights=False, tokenizer=False))
    _check_flags(config, model_format, group_size)
    with staging_folder(dst_path, overwrite=overwrite) as staging:
        source = resolve_model(model)
        if source.samefile(dst_path):
            raise NybbleError(f"{dst_path} is the model's own folder: give another --dst-path")
        weights = open_weights(source, config)
        for name, data in _small_files(source, tokenizer_path).items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(data)
        try:
            _store_template(staging, config, choice)
        except NybbleError as error:  # staging will be deleted, so name the file's source
            raise NybbleError(str(error).replace(str(staging), str(tokenizer_path or source))) from None
        files_to_replace(dst_path, staging)  # to report a name clash before the long copy
        tensors = [each for each in map_tensors(source).values() if each.dtype in DTYPES]
        size = _write_weights(staging, tensors, {"format": "pt"} | licence_record(dst_path, staging))
        for index in range(len(config.layers)):  # some faults of a packed format show only when it is read
            deque((each for block in weights.layer(index) for each in block.all_matrices()), maxlen=0)
        weights.embedding()
        weights.head()
        weights.per_layer()
    stored = config.quantization or config.dtype
    shown = click.format_filename(dst_path)
    click.echo(f"Wrote {shown}: {config.family}, {stored}, {size / 1e6:,.1f} MB. It serves at any --tp.")


def _check_flags(config: ModelConfig, model_format: str | None, group_size: int | None) -> None:
    found = config.quantization
    check_model_format(model_format, found)
    if group_size and group_size not in [scheme.group for scheme in (found.rules.schemes if found else ())]:
        raise NybbleError(
            f"--group-size is {group_size}, but the weights are {found or 'not quantized'}: leave the flag "
            "out. `nybble quantize` is what quantizes a model"
        )


def _small_files(source: Path, tokenizer_path: Path | None) -> dict[str, bytes]:
    names = model_files(source) | licence_files(source)
    if tokenizer_path is None:
        return read_for_copy(source, names)
    other = tokenizer_path if tokenizer_path.is_dir() else tokenizer_path.parent
    if (theirs := tokenizer_files(other)).isdisjoint((*VOCABULARIES, *OTHER_VOCABULARIES)):
        raise NybbleError(f"there is no tokenizer.json, tokenizer.model or vocab.json at {tokenizer_path}")
    return read_for_copy(source, names - tokenizer_files(source)) | read_for_copy(other, theirs)


def _store_template(staging: Path, config: ModelConfig, choice: TemplateChoice) -> None:
    """In the files that transformers reads too. Opening the tokenizer is also its check."""
    tokenizer, stop_texts = open_tokenizer(staging, config, choice)
    if choice == TemplateChoice() or tokenizer.template is None:
        return
    opening = tokenizer.missing_prefix([]) if choice.needs_prefix else []
    spelled = b"".join(tokenizer.vocabulary.pieces[token] for token in opening).decode()
    prefix = f"{{{{ {json.dumps(spelled, ensure_ascii=False)} }}}}" if spelled else ""
    (staging / "chat_template.jinja").write_text(prefix + tokenizer.template.source, encoding="utf-8")
    for named in list(staging.glob(NAMED_TEMPLATES)):  # they would override the chosen one
        named.unlink()
    stop_ids = set(tokenizer.stop_ids)
    for word in stop_texts:
        if len(ids := tokenizer.encode(word)) != 1:
            raise NybbleError(
                f"the template's stop word {word!r} is {len(ids)} tokens, and a checkpoint can store only "
                "single ones: give --chat-template to `nybble serve` instead"
            )
        stop_ids.update(ids)
    path = staging / "generation_config.json"
    _write_json(path, (read_json(path) if path.exists() else {}) | {"eos_token_id": sorted(stop_ids)})


def _write_weights(staging: Path, tensors: Sequence[StoredTensor], metadata: dict[str, str]) -> int:
    total = sum(tensor.nbytes for tensor in tensors)
    if (free := shutil.disk_usage(staging).free) < total:
        raise NybbleError(
            f"the copy needs {total / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free: "
            "make room, give another --dst-path, or serve the model from where it is"
        )
    shards, weight_map = _shards(tensors), dict[str, str]()
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
            sources = sorted({tensor.path for tensor in shard})
            own = metadata | {key: text for path in sources for key, text in stored_scales(path).items()}
            try:
                save_file({tensor.name: _checked(tensor) for tensor in shard}, staging / name, own)
            except SafetensorError as error:
                raise OSError(str(error)) from None
            shutil.copymode(staging / "config.json", staging / name)  # safetensors creates them as 0600
            weight_map |= dict.fromkeys((tensor.name for tensor in shard), name)
            bar.update(sum(tensor.nbytes for tensor in shard))
    if len(shards) > 1:
        _write_json(staging / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def _shards(tensors: Iterable[StoredTensor]) -> list[list[StoredTensor]]:
    shards: list[list[StoredTensor]] = []
    remaining = 0
    for tensor in tensors:
        if not shards or tensor.nbytes > remaining:
            shards.append([])
            remaining = SHARD_BYTES
        shards[-1].append(tensor)
        remaining -= tensor.nbytes
    return shards


def _checked(tensor: StoredTensor) -> np.ndarray[Any, Any]:
    values = tensor.array()
    is_checked = tensor.dtype in FLOATS and not tensor.name.endswith(CLIP_BOUNDS)
    for start in range(0, values.size if is_checked else 0, CHUNK_VALUES):
        finite(tensor, values.reshape(-1)[start : start + CHUNK_VALUES])
    return values


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
