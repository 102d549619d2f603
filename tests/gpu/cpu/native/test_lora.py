"""`add_lora` in NumPy and on each instruction set, against float64."""

import numpy as np
import pytest

from nybble.gpu.cpu.native import device as native
from nybble.gpu.device import Epilogue, Norm, Normed, upload
from nybble.gpu.lora import BASE, FACTOR, Lora, SegmentWriter, max_segments
from support.devices import NATIVE, assert_close, open_device

RANKS = [(128, 3, 0, 17), (0, 16, 20, 1), (5, 0, 0, 48)]  # of each slot's parts
RUNS = [(1, 1), (BASE, 2), (0, 37), (2, 3), (1, 6), (BASE, 1)]
CASES = [
    (Epilogue.ACTIVATION, (320, 64, 72, 320), 200, True),
    (Epilogue.SWIGLU, (267, 267), 67, True),
    (Epilogue.GEGLU, (8, 8), 64, False),
    (Epilogue.FLOAT, (1, 2), 3, False),
    (Epilogue.RESIDUAL, (258,), 131, False),
]


def make_lora(device, rng, widths, inputs):
    """What must not be read is NaN. Also each slot's whole update, and last the base's zeros."""
    starts = np.cumsum([0, *(-(-width // 64) * 64 for width in widths)])
    a = np.full((3, len(widths), 128, -(-inputs // 64) * 64), np.nan, device.kv_dtype)
    b, factors = np.full((3, 128, starts[-1]), np.nan, device.kv_dtype), np.zeros((3, len(widths)), FACTOR)
    exact = [[] for _ in RANKS]
    for slot, part in np.ndindex(factors.shape):
        rank, whole = RANKS[slot][part], -(-RANKS[slot][part] // 16) * 16
        a[slot, part, :whole] = b[slot, :whole, starts[part] : starts[part + 1]] = 0
        own_a, own_b = a[slot, part, :rank, :inputs], b[slot, :rank, starts[part] :][:, : widths[part]]
        own_a[:], own_b[:] = rng.uniform(-1, 1, own_a.shape), rng.uniform(-1, 1, own_b.shape)
        factors[slot, part] = rank, (scale := 2.0 ** -(3 + slot + part))
        exact[slot].append(scale * own_a.T.astype(np.float64) @ own_b)
    updates = [*map(np.hstack, exact), np.zeros((inputs, sum(widths)))]
    return Lora(*(upload(device, each) for each in (a, b, factors)), widths), np.array(updates)


def run(device, lora, runs, x, gain, sums, epilogue):
    """With two rows of padding, as in a graph. `out` starts as ones."""
    rows = len(x) + 2
    writer = SegmentWriter(rows, 3)
    writer.buffer[:] = 0x3F3F3F3F
    writer.write(runs)
    x, sums = (upload(device, np.pad(each, ((0, 2), (0, 0)), constant_values=1)) for each in (x, sums))
    out = sums if epilogue is Epilogue.FLOAT else np.ones((rows, sums.shape[1] >> epilogue.gated), np.float32)
    x = x if gain is None else Normed(x, Norm(upload(device, gain), 1e-6))
    device.add_lora(x, lora, writer.views(upload(device, writer.buffer), rows), sums, out, epilogue)
    assert (out[-2:] == 1).all()
    return out[:-2]


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, *(f"{isa}-half" for isa in NATIVE)])
@pytest.mark.parametrize(("epilogue", "widths", "inputs", "normed"), CASES)
def test_each_row_gains_its_own_adapters_update(kind, epilogue, widths, inputs, normed, monkeypatch):
    monkeypatch.setattr(native, "WORKSPACE_BYTES", 2 * 4 * 32 * 128 * 4)  # two segments of four parts
    rng, device = np.random.default_rng(0), open_device(kind, batch_invariant=True)
    lora, updates = make_lora(device, rng, widths, inputs)
    slots = np.repeat(*zip(*RUNS, strict=True))
    x = rng.standard_normal((len(slots), inputs), np.float32) * (1e6 if normed else 1)
    sums = rng.standard_normal((len(slots), sum(widths)), np.float32)
    gain = rng.uniform(0.5, 2, inputs).astype(np.float32) if normed else None
    got = run(device, lora, RUNS, x, gain, sums, epilogue)

    wide = x.astype(np.float64)
    wide = gain * wide / np.sqrt((wide**2).mean(axis=1, keepdims=True)) if normed else wide
    wanted = sums + np.einsum("ri,rio->ro", wide, updates[slots]) + (epilogue is Epilogue.RESIDUAL)
    if epilogue.gated:
        gate, up = np.split(wanted, 2, axis=1)
        inner = gate / 2 if epilogue is Epilogue.SWIGLU else (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
        wanted = gate * (1 + np.tanh(inner)) / 2 * up
    assert_close(got, wanted, 2e-6 * np.abs(wanted).max())
    for row in (0, 1, 4, 39, 42, 48):  # and has the same bits alone
        own = slice(row, row + 1)
        alone = run(device, lora, [(slots[row], 1)], x[own], gain, sums[own], epilogue)
        np.testing.assert_array_equal(alone, got[own])


def test_the_table_has_room_for_the_most_segments():
    for rows, slots in np.ndindex(100, 4):
        used = min(rows + 1, slots + 1)
        writer = SegmentWriter(rows + 1, slots)
        writer.write([*((slot, 1) for slot in range(used - 1)), (BASE, rows + 2 - used)])
        table = writer.views(writer.buffer, rows + 1).table
        assert table[0]["total"] == len(table) == max_segments(rows + 1, slots)
        assert table["rows"].sum() == rows + 1
