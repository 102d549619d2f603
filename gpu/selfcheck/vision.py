"""A vision encoder's kernels against the CPU's, each on inputs of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Array, Device, upload
from ..vision import Columns, Gelu, LayerNorm
from .error import error_ratio, random_values, rounding

Draw = Callable[[int, int], NDArray[Any]]  # values that the card's 16-bit type holds exactly
Operation = Callable[[Device, Draw], Array]

HEADS, WIDTH = 2, 1160  # the width takes some threads twice round their loop
GRID, COORDINATES = (6, 4), np.array([[0, 0], [1, 2], [5, 1], [4, 3], [5, 3]], np.int32)


def comparisons(
    device: Device, head_sizes: Iterable[int], rows: int, *, dynamic: bool = True
) -> dict[str, Callable[[], float]]:
    """Beside each operation is the absolute error that it may have, in roundings of the 16-bit type.

    Only attention needs any, as it rounds its weights and its scaled queries.
    """
    operations: dict[str, tuple[Operation, float]] = {
        "vision_patches": (_patches, 0),
        "vision_rows": (_rows, 0),
        "vision_norm": (partial(_norm, centred=True), 0),
        "vision_norm with no bias": (partial(_norm, centred=False), 0),
        **{f"vision_gelu by {kind.name.lower()}": (partial(_gelu, kind=kind), 0) for kind in Gelu},
    }
    for size in head_sizes:
        operations[f"vision_attention on heads of {size}"] = partial(_attention, size=size, rows=rows), 8
        if dynamic:
            operations[f"vision_rope on heads of {size}"] = partial(_rope, size=size), 0
    if dynamic:
        operations["vision_positions"] = _positions, 0
    return {subject: partial(_error_ratio, device, *each) for subject, each in operations.items()}


def _error_ratio(device: Device, operation: Operation, floor: float) -> float:
    def result(on: Device) -> NDArray[Any]:
        rng = np.random.default_rng(0)
        with on.scratch():
            return on.read(operation(on, lambda *shape: random_values(rng, shape, device.dtype)))

    got, wanted = result(device), result(CpuDevice(device.capacity))
    return error_ratio(got, wanted, rounding(got.dtype) * (2 * np.abs(wanted) + floor) + 1e-5)


def _patches(on: Device, draw: Draw) -> Array:
    pixels = np.random.default_rng(0).integers(0, 256, (28, 42, 3), np.uint8)
    out = on.empty((6, 592), on.dtype)
    on.vision.cut_patches(upload(on, pixels), 14, out)
    return out


def _rows(on: Device, draw: Draw) -> Array:
    source, out = upload(on, draw(4, WIDTH).astype(np.float32)), on.empty((5, WIDTH), np.float32)
    on.vision.take_rows(source, upload(on, np.array([3, 0, 3], np.int32)), out[:3])
    on.copy(source[1:3], out[3:])
    return out


def _norm(on: Device, draw: Draw, centred: bool) -> Array:
    x, plus, vectors = (upload(on, draw(3, WIDTH).astype(np.float32) + 1) for _ in range(3))
    norm, out = LayerNorm(vectors[0], vectors[1] if centred else None, 1e-6), on.empty((3, WIDTH), on.dtype)
    on.vision.layer_norm(x, norm, out, plus if centred else None)
    return out


def _gelu(on: Device, draw: Draw, kind: Gelu) -> Array:
    x = upload(on, 2 * draw(3, WIDTH).astype(on.dtype))
    on.vision.gelu(x, kind)
    return x


def _attention(on: Device, draw: Draw, size: int, rows: int) -> Array:
    """Long queries give each a few keys that matter, so that one which is lost or misplaced shows."""
    width, values = HEADS * size, draw(rows, 3 * HEADS * size).astype(on.dtype)
    values[:, :width] *= 2
    qkv, out = upload(on, values), on.empty((rows, width), on.dtype)
    on.vision.attend_all(Columns(qkv), Columns(qkv, width), Columns(qkv, 2 * width), HEADS, out)
    return out


def _positions(on: Device, draw: Draw) -> Array:
    table = upload(on, draw(9, WIDTH).astype(np.float32).reshape(3, 3, WIDTH))
    out = on.empty((len(COORDINATES), WIDTH), np.float32)
    on.vision.interpolate(table, upload(on, COORDINATES), GRID, out)
    return out


def _rope(on: Device, draw: Draw, size: int) -> Array:
    qkv, angles = (
        upload(on, draw(len(COORDINATES), 3 * 8 * size).astype(on.dtype)),
        draw(max(GRID), size // 4),
    )
    rope = np.stack([turn(angles.astype(np.float32)) for turn in (np.cos, np.sin)], axis=-1)
    on.vision.axial_rope(qkv, upload(on, COORDINATES), upload(on, rope))
    return qkv
