"""What a block is given for one forward pass: the device, the batch, and buffers to work in."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import DTypeLike

from ...gpu.batch import Batch
from ...gpu.device import Array, Device, Normed
from ...gpu.lora import Lora, Segments
from ...gpu.tables import Tables

Input = Array | Normed[Array]


class Buffer(NamedTuple):
    """An activation that a block declares as it is loaded. Those with one name and type share memory."""

    name: str
    row_shape: tuple[int, ...]
    dtype: DTypeLike
    rows_per_token: int = 1


Workspace = dict[Buffer, Array]


def allocate_workspace(device: Device, buffers: Iterable[Buffer], tokens: int) -> Workspace:
    shapes = {buffer: (tokens * buffer.rows_per_token, *buffer.row_shape) for buffer in buffers}
    by_size = sorted(shapes, key=lambda buffer: math.prod(shapes[buffer]))  # the largest of each name wins
    sizes = {(buffer.name, buffer.dtype): math.prod(shapes[buffer]) for buffer in by_size}
    flat = {(name, dtype): device.empty((size,), dtype) for (name, dtype), size in sizes.items()}
    return {
        buffer: flat[buffer.name, buffer.dtype][: math.prod(shape)].reshape(*shape)
        for buffer, shape in shapes.items()
    }


class StepAdapters(NamedTuple):
    segments: Segments[Array]
    loras: Mapping[int, Lora[Array]]  # by the id of the matrix that each adapts
    sums: Array  # float32, flat: room for the outputs of any of those


@dataclass(frozen=True, slots=True)
class Step:
    device: Device
    batch: Batch[Array]
    tables: Tables[Array]
    workspace: Workspace
    residual: Array  # float32 [rows][hidden]
    adapters: StepAdapters | None = None  # if any row has one

    def __getitem__(self, buffer: Buffer) -> Array:
        return self.workspace[buffer][: len(self.residual) * buffer.rows_per_token]
