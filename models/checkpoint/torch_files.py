"""The tensors of a `pytorch_model*.bin`, mapped into memory with no torch.

Since PyTorch 1.6 it is an uncompressed zip of a pickle, `*/data.pkl`, and a file `*/data/KEY` for each
storage. Before, it was five pickles, the fourth of the tensors and the fifth of the keys, and then for each
key a count of elements in eight bytes and the storage.
"""

from __future__ import annotations

import math
import mmap
import struct
import zipfile
import zlib
from pathlib import Path

from ... import NybbleError
from .pickled import PickledTensor, PickleRefused, read_pickle
from .stored_tensor import StoredTensor, check_entry

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
DAMAGE = (ValueError, zipfile.BadZipFile, struct.error, NotImplementedError, OSError, OverflowError)

Contents = tuple[dict[str, PickledTensor], dict[str, slice]]  # by name, and each storage's bytes by key


def torch_tensors(path: Path, file: mmap.mmap) -> list[StoredTensor]:
    try:
        tensors, extents = _read_zip(path, file) if file[:2] == b"PK" else _read_legacy(file)
        content = memoryview(file)
        return [_locate(path, name, t, content[extents[t.storage.key]]) for name, t in tensors.items()]
    except PickleRefused as error:
        raise NybbleError(
            f"{path} asks for {error}, and only tensors are read from a pickle: get the model as safetensors"
        ) from None
    except KeyError as error:
        raise NybbleError(f"{path} is damaged: it lacks the storage {error!s:.100}") from None
    except DAMAGE as error:
        raise NybbleError(f"{path} is truncated, damaged or not a PyTorch file: {error!s:.700}") from None


def _read_zip(path: Path, file: mmap.mmap) -> Contents:
    extents = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise NybbleError(f"{path} is a compressed zip: save it again with torch.save")
            # The entry's own header has 30 bytes, which end with the lengths of two fields that follow.
            start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", file, entry.header_offset + 26))
            extents[entry.filename.partition("/")[2]] = slice(start, start + entry.file_size)
            if entry.filename.endswith("/data.pkl"):
                _check_pickle(entry, memoryview(file)[start : start + entry.file_size])
    if "data.pkl" not in extents:
        raise ValueError("it has no data.pkl")
    if "byteorder" in extents and file[extents["byteorder"]] != b"little":
        raise ValueError("it is not little-endian")
    storages = {name.removeprefix("data/"): extent for name, extent in extents.items()}
    return _named_tensors(read_pickle(file, extents["data.pkl"].start)), storages


def _check_pickle(entry: zipfile.ZipInfo, data: memoryview) -> None:
    """One changed byte of it could move a tensor and still parse. torch can be told to write 0 for a CRC."""
    if entry.CRC not in (0, zlib.crc32(data)):
        raise ValueError("its data.pkl fails its CRC")


def _read_legacy(file: mmap.mmap) -> Contents:
    if file[:1] != b"\x80" or read_pickle(file, 0) != LEGACY_MAGIC:
        raise ValueError(f"it starts with {file[:16]!r}")
    _, _, saved, keys = (read_pickle(file, file.tell()) for _ in range(4))
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("it has no list of storages")
    tensors, extents, at = _named_tensors(saved), {}, file.tell()
    itemsizes = {tensor.storage.key: tensor.storage.itemsize for tensor in tensors.values()}
    for key in keys:
        size = int.from_bytes(file[at : at + 8], "little") * itemsizes[key]
        extents[key], at = slice(at + 8, at + 8 + size), at + 8 + size
    return tensors, extents


def _named_tensors(saved: object) -> dict[str, PickledTensor]:
    if not isinstance(saved, dict):
        raise PickleRefused(f"a {type(saved).__name__} in place of a dictionary")
    for name, value in saved.items():
        if not isinstance(value, PickledTensor):
            raise PickleRefused(f"a value of type {type(value).__name__} as {name[:100]!r}")
    return saved


def _locate(path: Path, name: str, tensor: PickledTensor, storage: memoryview) -> StoredTensor:
    check_entry(name, tensor.shape, (tensor.offset, *tensor.strides))
    size = tensor.storage.itemsize
    last = tensor.offset + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    if all(tensor.shape) and (last + 1) * size > len(storage):
        raise ValueError(f"{name} ends at byte {(last + 1) * size} of a storage of {len(storage)}")
    if math.prod(tensor.shape) * size > len(storage):  # a copy of it could be any size
        raise ValueError(f"{name} has shape {list(tensor.shape)}, in a storage of {len(storage)} bytes")
    strides = tuple(size * step * (n > 1) for n, step in zip(tensor.shape, tensor.strides, strict=True))
    data = storage[tensor.offset * size :]
    return StoredTensor(name, path, tensor.storage.dtype, tensor.shape, data, strides)
