"""The safetensors files of a folder, mapped into memory.

A file is a little-endian u64, a JSON header of that many bytes, and then the data, from whose start the
header's offsets count. We parse it ourselves because the safetensors library copies every tensor.
"""

from __future__ import annotations

import json
import math
import mmap
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import NybbleError
from .json_file import Settings, refuse_lfs_pointer

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Mistral's own layout, LoRA weights, a trainer's state, and macOS's metadata.
STRAYS = ("consolidated", "adapter_", "optimizer", "training_args", "._")
OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")
MOST_HEADER_BYTES = 100_000_000  # the format's limit

DTYPES: dict[str, np.dtype[Any]] = {
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
    "I8": np.dtype(np.int8),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "U32": np.dtype(np.uint32),
}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as the header spells it; only those of DTYPES can be read
    shape: tuple[int, ...]
    data: memoryview

    def array(self) -> NDArray[Any]:
        """A read-only view of the file, or a copy if the file leaves the tensor misaligned."""
        view = np.frombuffer(self.data, DTYPES[self.dtype]).reshape(self.shape)
        return view if view.flags.aligned else view.copy()


def map_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint, by name. Only the headers are read."""
    present = [path.name for path in folder.glob("*")]
    # As in transformers, a single file wins: an index beside it is left over from an earlier save.
    index = read_index(folder) if INDEX in present and SINGLE not in present else {}
    tensors: dict[str, StoredTensor] = {}
    for file in sorted(set(index.values())) or _unindexed_files(folder, present):
        for tensor in _map_file(folder / file):
            if tensor.name in tensors and tensor.name not in index:
                raise NybbleError(f"{tensor.name} is in both {tensors[tensor.name].path} and {tensor.path}")
            if tensor.name not in tensors or index[tensor.name] == file:
                tensors[tensor.name] = tensor
    return tensors


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = Settings.read(folder / INDEX).section("weight_map")
    for name, file in files.values.items():
        # Judged by its spelling: in the hub's cache, every file is a link that leads out of the folder.
        path = PurePosixPath(str(file))
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
            raise files.fault(name, "a .safetensors file inside the folder")
    return files.values


def _unindexed_files(folder: Path, present: list[str]) -> list[str]:
    """Which files hold the weights, where no index says."""
    if SINGLE in present:
        return [SINGLE]
    candidates = sorted(name for name in present if not name.startswith(STRAYS))
    if files := [name for name in candidates if name.endswith(".safetensors")]:
        return files
    if others := [name for name in candidates if name.endswith(OTHER_FORMATS)]:
        raise NybbleError(f"{folder} has {others[0]}, expected {SINGLE}: convert the weights to safetensors")
    raise NybbleError(f"{folder} has no weights: expected {SINGLE}, or shards and {INDEX}")


def _map_file(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if start else b"")
    except (OSError, ValueError) as error:
        raise NybbleError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    refuse_lfs_pointer(path, start)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if data_start > MOST_HEADER_BYTES:
        raise NybbleError(f"{path} is not a safetensors file: it starts with {start[:16]!r}")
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
        tensors.append(
            StoredTensor(name, path, dtype, shape, content[data_start + first : data_start + last])
        )
    return tensors


def _parse_header(path: Path, text: bytes) -> list[tuple[int, int, str, str, tuple[int, ...]]]:
    """(first byte, one past the last, name, dtype, shape) of each tensor, in the order of the data."""
    entries = []
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
                if any(type(n) is not int or n < 0 for n in (first, last, last - first, *shape)):
                    raise ValueError(f"{name} is {entry}")
                entries.append((first, last, name, str(entry["dtype"]), shape))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise NybbleError(f"{path} has a damaged header: {type(error).__name__}: {error}") from None
    entries.sort()
    for (_, last, name, *_), (first, _, following, *_) in pairwise(entries):
        if first < last:
            raise NybbleError(f"{path}: {following} starts at {first}, inside {name}, which ends at {last}")
    return entries
