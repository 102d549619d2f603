"""The channel scales that AWQ or SmoothQuant folded into a matrix: it is diag(outputs) W diag(inputs).

Its neighbours undo them, so the model needs none. An adapter that was trained on W does. Other servers refuse
a tensor that they do not know, so each layer's are in the `__metadata__` of its file, as base64 of float16.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Floats
from ..blocks.block import BlockConfig
from .plain_file import open_plain

KEY = "folded_scales.{}"  # of a layer
LARGEST = float(np.finfo(np.float16).max)
SOURCES = ("v", "up", "shared_up", "dense_up")  # their outputs take the scales of the next matrix's inputs
UNSTATED = np.empty(0, np.float32)  # for outputs, ones; for inputs, those of the role before


class ChannelScales(NamedTuple):
    """In the order in which the blocks have the channels."""

    outputs: Floats
    inputs: Floats


def stated_scales(block: BlockConfig) -> dict[str, tuple[int, int]]:
    """By role, how many are stored for its outputs and its inputs. A projection's parts share the latter."""
    return {
        role: (len(matrix.cut.outputs) * (role in SOURCES), 0 if index else len(matrix.cut.inputs))
        for parts in block.projections.values()
        for index, (role, matrix) in enumerate(parts.items())
    }


def scales_metadata(layer: int, by_role: Mapping[str, ChannelScales]) -> dict[str, str]:
    def encoded(scales: Floats) -> str:
        return base64.b64encode(scales.clip(-LARGEST, LARGEST).astype("<f2").tobytes()).decode()

    return {KEY.format(layer): json.dumps({role: [*map(encoded, own)] for role, own in by_role.items()})}


def stored_scales(path: Path) -> dict[str, str]:
    """Those entries of a file's metadata. A copy of its tensors must have them too."""
    if path.suffix != ".safetensors":
        return {}
    with open_plain(path) as file:
        header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
    entries = metadata.items() if isinstance(metadata := header.get("__metadata__"), dict) else ()
    return {key: str(text) for key, text in entries if key.startswith(KEY.format(""))}


def read_scales(path: Path, layer: int, blocks: Sequence[BlockConfig]) -> dict[str, ChannelScales] | None:
    """By role and in full, from a file whose header has been checked. None if it does not say."""
    found, inputs = {}, UNSTATED
    try:
        if (text := stored_scales(path).get(KEY.format(layer))) is None:
            return None
        stored = msgspec.json.decode(text, type=dict[str, tuple[bytes, bytes]])
        for block in blocks if stored else ():
            for role, counts in stated_scales(block).items():
                own = [np.frombuffer(each, "<f2").astype(np.float32) for each in stored.get(role, ())]
                if tuple(map(len, own)) != counts or not np.isfinite(np.concatenate(own)).all():
                    raise ValueError(f"those of {role!a} do not fit it")
                ones = np.ones(len(block.matrices[role].cut.outputs), np.float32)
                inputs = own[1] if counts[1] else inputs
                found[role] = ChannelScales(own[0] if counts[0] else ones, inputs)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise NybbleError(f"{path} has damaged channel scales: {error}. Quantize the model again") from None
    return found
