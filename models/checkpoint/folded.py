"""The channel scales that AWQ or SmoothQuant folded into a matrix: it is diag(outputs) W diag(inputs).

Its neighbours undo them, so the model needs none. An adapter that was trained on W does. Other servers refuse
a tensor that they do not know, so each layer's are in the `__metadata__` of its file, as base64 of float16.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ... import NybbleError
from ...gpu.formats.base import Floats
from .plain_file import open_plain

KEY = "folded_scales.{}"  # of a layer
LARGEST = float(np.finfo(np.float16).max)


class ChannelScales(NamedTuple):
    """In the order in which the blocks have the channels."""

    outputs: Floats
    inputs: Floats


def scales_metadata(layer: int, by_role: Mapping[str, ChannelScales]) -> dict[str, str]:
    def encoded(scales: Floats) -> str:
        return base64.b64encode(scales.clip(-LARGEST, LARGEST).astype("<f2").tobytes()).decode()

    return {KEY.format(layer): json.dumps({role: [*map(encoded, own)] for role, own in by_role.items()})}


def read_scales(
    path: Path, layer: int, shapes: Mapping[str, tuple[int, int]]
) -> dict[str, ChannelScales] | None:
    """By role, from a file whose header has been checked. None if it does not say."""
    if path.suffix != ".safetensors":
        return None
    with open_plain(path) as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    try:
        metadata = msgspec.json.decode(header).get("__metadata__")
        if not isinstance(metadata, dict) or (text := metadata.get(KEY.format(layer))) is None:
            return None
        found = {
            role: ChannelScales(*(np.frombuffer(each, "<f2").astype(np.float32) for each in own))
            for role, own in msgspec.json.decode(text, type=dict[str, tuple[bytes, bytes]]).items()
        }
        for role, own in found.items():
            if tuple(map(len, own)) != shapes.get(role) or not np.isfinite(np.concatenate(own)).all():
                raise ValueError(f"those of {role[:40]!a} do not fit it")
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise NybbleError(f"{path} has damaged channel scales: {error}. Quantize the model again") from None
    return found
