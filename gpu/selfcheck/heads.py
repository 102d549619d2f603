"""QK norm with the padding of heads, the permuting of inputs and the joining of parts, against the CPU's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Device, Epilogue, Norm, Normed, upload
from .error import activation_rounding, error_ratio, random_values

ROWS = 3


def heads_error_ratio(device: Device, head_size: int) -> float:
    with device.scratch():
        got, wanted = (_results(on, device, head_size) for on in (device, CpuDevice(device.capacity)))
    relative = 2 * activation_rounding(device)
    return max(error_ratio(a, b, relative * np.abs(b) + 1e-6) for a, b in zip(got, wanted, strict=True))


def _results(on: Device, device: Device, head_size: int) -> list[NDArray[Any]]:
    rng, first = np.random.default_rng(0), device.capacity.attention[0]
    heads = first.qkv_heads
    values = random_values(rng, (ROWS, heads * head_size), device.dtype)
    qkv, residual = upload(on, values.astype(on.dtype)), upload(on, values.astype(np.float32))
    head_norm, norm = (
        Norm(upload(on, rng.uniform(0.5, 1.5, shape).astype(np.float32)), 1e-5)
        for shape in ((2, head_size), values.shape[1:])
    )
    order = upload(on, rng.integers(values.shape[1], size=600, dtype=np.int32))

    results = []
    for given in () if first.latent else (None, head_norm):
        out = on.empty((ROWS, heads * first.head_size), on.dtype)
        on.prepare_heads(qkv, given, out)
        results.append(on.read(out))
    for x in (qkv, Normed(residual, norm)):
        out = on.empty((ROWS, len(order)), on.dtype)
        on.reorder(x, order, out)
        results.append(on.read(out))
    parts = [upload(on, rng.standard_normal((ROWS, 520), np.float32)) for _ in range(2)]
    for epilogue in (each for each in Epilogue if each.gives_activations):
        out = on.empty((ROWS, 520 if epilogue.gated else 1040), on.dtype)
        on.join(parts, out, epilogue)
        results.append(on.read(out))
    out, gates = on.empty((ROWS, 16), on.dtype), upload(on, rng.standard_normal((ROWS, 16), np.float32))
    on.join([gates, parts[1]], out, Epilogue.GEGLU, first_up=48)
    return [*results, on.read(out)]
