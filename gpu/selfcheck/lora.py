"""Adapters' updates to a matmul's sums, against float64, in a step that mixes adapters and the base."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cpu import matmul as reference
from ..cuda.device import KernelDevice
from ..device import Device, Epilogue, Norm, upload
from ..lora import (
    BASE,
    COLUMN_STEP,
    FACTOR,
    MAX_PARTS,
    RANK_STEP,
    Lora,
    Segments,
    SegmentWriter,
    first_columns,
    padded,
)
from .error import activation_rounding, error_ratio, random_values, rounding
from .matmul import upload_input

MAX_INPUTS = 1160  # enough for a sum to be split ten ways, with the last split short
MAX_SLOTS = 3
FIRST_SLOTS = (0, BASE, 1, 2, 0, BASE, 2, 1)  # of a step's rows. The rest have slot 0.


class LoraUse(NamedTuple):
    """A projection, as `add_lora` sees it."""

    inputs: int
    widths: tuple[int, ...]
    epilogue: Epilogue
    normed: bool = False


def lora_uses(inputs: int) -> list[LoraUse]:
    """Every kind of epilogue and of input, with parts that end within a tile and off its alignment."""
    return [
        LoraUse(inputs, (160, 48, 48), Epilogue.ACTIVATION, normed=True),
        LoraUse(inputs, (140, 140), Epilogue.SWIGLU),
        LoraUse(inputs, (264,), Epilogue.RESIDUAL),
        LoraUse(inputs, (3, 3, 8, 32), Epilogue.PARTIAL),
    ]


def lora_check_bytes(device: Device) -> int:
    """Of the largest A that the comparison uploads. Its other arrays take under a megabyte."""
    room, inputs = device.capacity.lora, padded(min(device.capacity.hidden, MAX_INPUTS), COLUMN_STEP)
    return (
        min(room.slots, MAX_SLOTS) * MAX_PARTS * room.rank * inputs * device.kv_dtype.itemsize if room else 0
    )


def lora_error_ratio(device: Device, rows: int) -> float:
    uses = lora_uses(min(device.capacity.hidden, MAX_INPUTS))
    return max(use_error_ratio(device, use, min(rows, device.capacity.rows)) for use in uses)


def use_error_ratio(device: Device, use: LoraUse, rows: int) -> float:
    """Slot 0 has the largest rank and most of the rows. The others' ranks differ between parts."""
    assert device.capacity.lora
    rng, most, outputs = np.random.default_rng(rows), device.capacity.lora.rank, sum(use.widths)
    slots, parts = min(device.capacity.lora.slots, MAX_SLOTS), len(use.widths)
    ranks = np.minimum([[most] * 4, [8, 0, 40, 16], [0, 24, 1, 16]], most)[:slots, :parts]
    lora = random_lora(rng, device.kv_dtype, use, ranks)
    slot_of = np.minimum([*FIRST_SLOTS, *[0] * rows][:rows], slots - 1)
    x = random_values(rng, (rows, use.inputs), np.dtype(np.float32) if use.normed else device.dtype)
    norm = Norm(rng.uniform(0.5, 1.5, use.inputs).astype(np.float32), 1e-5) if use.normed else None
    sums = rng.standard_normal((rows, outputs), np.float32)
    kind = device.dtype if use.epilogue.gives_activations else np.dtype(np.float32)
    before = random_values(rng, (rows, outputs // 2 if use.epilogue.gated else outputs), kind)

    with device.scratch():
        given = upload(device, in_device_order(device, sums, use.epilogue))
        out = given if use.epilogue is Epilogue.PARTIAL else upload(device, before)
        inputs = upload_input(device, x, norm), upload_lora(device, lora), upload_segments(device, slot_of)
        device.add_lora(*inputs, given, out, use.epilogue)
        got = device.read(out)

    update, spread = _updates(reference.rms_norm(x, norm) if norm else x, lora, slot_of)
    wanted, allowed = sums + update, 6 * activation_rounding(device) * spread + 1e-5
    if use.epilogue.gated:
        (gate, up), (gate_noise, up_noise) = np.hsplit(wanted, 2), np.hsplit(allowed, 2)
        allowed = 1.1 * gate_noise * (np.abs(up) + up_noise) + np.abs(gate) * up_noise + 1e-5
        wanted = gate / (1 + np.exp(-gate)) * up
    elif use.epilogue is Epilogue.RESIDUAL:
        wanted += before
    return error_ratio(got, wanted, allowed + 2 * rounding(kind) * np.abs(wanted))


def _updates(x: NDArray[Any], lora: Lora, slot_of: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """scale * B A x, and what one rounding of each element of x and of A x adds to it, as noise."""
    update, spread = np.zeros((2, len(x), sum(lora.widths)))
    for (slot, part), (rank, scale) in np.ndenumerate(lora.factors):
        rows, width, first = slot_of == slot, lora.widths[part], sum(lora.widths[:part])
        own, a = x[rows].astype(np.float64), lora.a[slot, part, :rank, : x.shape[1]].astype(np.float64).T
        b = scale * lora.b[slot, :rank, lora.columns[part] :][:, :width].astype(np.float64)
        update[rows, first : first + width] = (shrunk := own @ a) @ b
        spread[rows, first : first + width] = np.sqrt((shrunk**2 + own**2 @ a**2) @ b**2)
    return update, spread


def random_lora(rng: np.random.Generator, dtype: np.dtype[Any], use: LoraUse, ranks: NDArray[Any]) -> Lora:
    """`ranks` is [slots][parts]. An update is about as large as an input, and what is never read is NaN."""
    most, columns = padded(int(ranks.max()), RANK_STEP), first_columns(use.widths)
    a = np.full((*ranks.shape, most, padded(use.inputs, COLUMN_STEP)), np.nan, dtype)
    b, factors = np.full((len(ranks), most, columns[-1]), np.nan, dtype), np.zeros(ranks.shape, FACTOR)
    for (slot, part), rank in np.ndenumerate(ranks):
        own_a, own_b = a[slot, part], b[slot, :, columns[part] : columns[part + 1]]
        for own, width in ((own_a, use.inputs), (own_b, use.widths[part])):
            own[: padded(rank, RANK_STEP)] = 0
            own[:rank, :width] = 2 * rng.random((rank, width), np.float32) - 1
        factors[slot, part] = rank, rng.uniform(2, 4) / np.sqrt(use.inputs * max(rank, 1))
    return Lora(a, b, factors, use.widths)


def upload_lora(device: Device, lora: Lora) -> Lora:
    a, b, factors = (upload(device, each) for each in (lora.a, lora.b, lora.factors))
    return replace(lora, a=a, b=b, factors=factors)


def upload_segments(device: Device, slot_of: Sequence[int] | NDArray[Any], rows: int = 0) -> Segments:
    """From the slot of each live row, for a step that is padded to `rows`."""
    assert device.capacity.lora
    writer = SegmentWriter(rows := max(rows, len(slot_of)), device.capacity.lora.slots)
    writer.write((int(slot), 1) for slot in slot_of)
    return writer.views(upload(device, writer.buffer), rows)


def in_device_order(device: Device, sums: NDArray[Any], epilogue: Epilogue) -> NDArray[Any]:
    """From parts side by side. A card's gated matrix has gate and up in turn."""
    if epilogue.gated and isinstance(device, KernelDevice):
        return np.stack(np.hsplit(sums, 2), axis=-1).reshape(sums.shape)
    return sums
