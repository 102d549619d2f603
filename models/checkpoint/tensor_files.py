"""The weight files of a folder, mapped into memory: safetensors, or failing that PyTorch's own.

A safetensors file is a little-endian u64, a JSON header of that many bytes, and then the data, from whose
start the header's offsets count. We parse it ourselves because the safetensors library copies every tensor.
"""

from __future__ import annotations

import fnmatch
import math
import mmap
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from ... import NybbleError
from .json_file import JsonSettings
from .plain_file import open_plain
from .stored_tensor import DTYPES, StoredTensor, check_entry, is_name
from .torch_files import torch_tensors

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TORCH_SINGLE = "pytorch_model.bin"
TORCH_INDEX = "pytorch_model.bin.index.json"
# In order of preference: one file, or an index of shards, or else all the files that match.
LAYOUTS = ((SINGLE, INDEX, "*.safetensors"), (TORCH_SINGLE, TORCH_INDEX, "pytorch_model*.bin"))
# Mistral's own layout, LoRA weights, a trainer's state, what `calibrate` saves, and macOS's metadata.
STRAYS = ("consolidated", "adapter_", "optimizer", "training_args", "calibration.", "._")
# Where GLM-4.7, compressed-tensors and AutoRound put a draft layer. The index may not list them.
DRAFT_FILES = ("mtp.safetensors", "model_mtp.safetensors", "model_extra_tensors.safetensors")
OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")
MAX_HEADER_BYTES = 100_000_000  # the format's limit


class _Entry(msgspec.Struct):
    dtype: Annotated[str, msgspec.Meta(pattern=r"^\w{1,16}\Z")]
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def map_tensors(folder: Path, *, drafts: bool = False) -> dict[str, StoredTensor]:
    """The checkpoint's tensors by name, and with `drafts` those of DRAFT_FILES. Only headers are read."""
    files, index = _find_files(folder)
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for tensor in map_file(folder / file):
            if tensor.name in tensors and tensor.name not in index:
                raise NybbleError(f"{tensor.name} is in both {tensors[tensor.name].path} and {tensor.path}")
            if tensor.name not in tensors or index[tensor.name] == file:
                tensors[tensor.name] = tensor
    for file in DRAFT_FILES if drafts else ():
        if file not in files and (folder / file).exists():
            tensors = {tensor.name: tensor for tensor in map_file(folder / file)} | tensors
    return tensors


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = JsonSettings.read(path).section("weight_map")
    suffix = ".bin" if path.name == TORCH_INDEX else ".safetensors"
    files_by_name = {}
    for name, file in files.values.items():
        # Judged by its spelling: in the hub's cache, every file is a link that leads out of the folder.
        shard = PurePosixPath(str(file))
        if shard.is_absolute() or ".." in shard.parts or shard.suffix != suffix or not is_name(file):
            raise files.fault(name, f"a {suffix} file inside the folder")
        files_by_name[name] = str(shard)  # ./a and a are one file
    return files_by_name


def chosen_weights(folder: Path) -> str | None:
    """The file or index that config.json names. transformers reads that in place of the usual ones."""
    path, key = folder / "config.json", "transformers_weights"
    if not path.exists() or key not in (config := JsonSettings.read(path)):
        return None
    name = str(config.values[key])
    if "/" in name or not is_name(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise config.fault(key, "a .safetensors file or its index, in the same folder")
    return name


def named_weight_files(folder: Path) -> set[str]:
    """The standard names, and the shards beside them that an index lists. Not all need exist."""
    names = {SINGLE, INDEX, TORCH_SINGLE, TORCH_INDEX, chosen_weights(folder) or SINGLE}
    for index in [name for name in names if name.endswith(".json")]:
        with suppress(NybbleError):
            names.update(shard for shard in read_index(folder / index).values() if "/" not in shard)
    return names


def has_weights(folder: Path) -> bool:
    """A model's own, and not only an adapter's or other strays."""
    paths = (path for *_, pattern in LAYOUTS for path in folder.glob(pattern))
    return any(not path.name.startswith(STRAYS) for path in paths)


def _find_files(folder: Path) -> tuple[list[str], dict[str, str]]:
    """The files that hold the weights, and their index if they have one."""
    if chosen := chosen_weights(folder):
        index = read_index(folder / chosen) if chosen.endswith(".json") else {}
        return sorted(set(index.values())) or [chosen], index
    present = sorted(path.name for path in folder.glob("*") if not path.name.startswith(STRAYS))
    for single, listing, pattern in LAYOUTS:
        if single in present:  # as in transformers: an index beside it is left over from an earlier save
            return [single], {}
        if listing in present and (index := read_index(folder / listing)):
            return sorted(set(index.values())), index
        if files := fnmatch.filter(present, pattern):
            return files, {}
    if others := [name for name in present if name.endswith(OTHER_FORMATS)]:
        raise NybbleError(
            f"{folder} has {others[0]}, expected {SINGLE} or {TORCH_SINGLE}: convert it to safetensors"
        )
    raise NybbleError(f"{folder} has no weights: expected {SINGLE}, or shards and {INDEX}")


def map_file(path: Path) -> list[StoredTensor]:
    with open_plain(path) as file:
        try:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:
            raise NybbleError(f"{path} is truncated: it has 0 bytes") from None
    return torch_tensors(path, mapped) if path.suffix == ".bin" else _safetensors(path, memoryview(mapped))


def _safetensors(path: Path, content: memoryview) -> list[StoredTensor]:
    start = bytes(content[:16])
    data_start = 8 + int.from_bytes(start[:8], "little")
    if data_start > MAX_HEADER_BYTES:
        raise NybbleError(f"{path} is not a safetensors file: it starts with {start!r}")
    if data_start > len(content):
        raise NybbleError(f"{path} is truncated: it has {len(content)} bytes, its header needs {data_start}")

    tensors = []
    for first, last, name, dtype, shape in _parse_header(path, bytes(content[8:data_start])):
        if data_start + last > len(content):
            raise NybbleError(
                f"{path} is truncated: it has {len(content)} bytes, and {name} ends at {data_start + last}"
            )
        if dtype in DTYPES and last - first != (needed := math.prod(shape) * DTYPES[dtype].itemsize):
            raise NybbleError(
                f"{path}: {name} has {last - first} bytes, expected {needed} for {dtype} {list(shape)}"
            )
        data = content[data_start + first : data_start + last]
        tensors.append(StoredTensor(name, path, dtype, shape, data))
    return tensors


def _parse_header(path: Path, text: bytes) -> list[tuple[int, int, str, str, tuple[int, ...]]]:
    """(first byte, one past the last, name, dtype, shape) of each tensor, in the order of the data."""
    entries = []
    try:
        for name, written in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                entry = msgspec.json.decode(written, type=_Entry)
                first, last = entry.data_offsets
                check_entry(name, entry.shape, (first, last, last - first))
                entries.append((first, last, name, entry.dtype, entry.shape))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise NybbleError(f"{path} has a damaged header: {error}") from None
    entries.sort()
    for (_, last, name, *_), (first, _, following, *_) in pairwise(entries):
        if first < last:
            raise NybbleError(f"{path}: {following} starts at {first}, inside {name}, which ends at {last}")
    return entries
