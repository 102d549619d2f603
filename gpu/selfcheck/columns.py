"""The permuting of inputs and the joining of parts, against the CPU's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Device, Epilogue, Norm, Normed, upload
from .error import activation_rounding, error_ratio, random_values

ROWS, WIDTH = 3, 520


def columns_error_ratio(device: Device) -> float:
    with device.scratch():
        got, wanted = (_results(on, device) for on in (device, CpuDevice(device.capacity)))
    relative = 2 * activation_rounding(device)
    return max(error_ratio(a, b, relative * np.abs(b) + 1e-6) for a, b in zip(got, wanted, strict=True))


def _results(on: Device, device: Device) -> list[NDArray[Any]]:
    rng, results = np.random.default_rng(0), []
    values = random_values(rng, (ROWS, WIDTH), device.dtype)
    activations, residual = upload(on, values.astype(on.dtype)), upload(on, values.astype(np.float32))
    norm = Norm(upload(on, rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)), 1e-5)
    order = upload(on, rng.integers(WIDTH, size=600, dtype=np.int32))
    for x in (activations, Normed(residual, norm)):
        out = on.empty((ROWS, len(order)), on.dtype)
        on.reorder(x, order, out)
        results.append(on.read(out))
    parts = [upload(on, rng.standard_normal((ROWS, WIDTH), np.float32)) for _ in range(2)]
    for epilogue in (each for each in Epilogue if each.gives_activations):
        out = on.empty((ROWS, WIDTH if epilogue.gated else 2 * WIDTH), on.dtype)
        on.join(parts, out, epilogue)
        results.append(on.read(out))
    out, gates = on.empty((ROWS, 16), on.dtype), upload(on, rng.standard_normal((ROWS, 16), np.float32))
    on.join([gates, parts[1]], out, Epilogue.GEGLU, first_up=48)
    return [*results, on.read(out)]
