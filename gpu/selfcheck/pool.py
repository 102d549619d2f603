"""Pooling, against float64."""

from __future__ import annotations

import numpy as np

from ..device import Device, Norm, Normed, upload
from .error import error_ratio

RANGES = ((3, 70), (2, 3))  # more than one tile of rows, and a last token


def pool_error_ratio(device: Device) -> float:
    rng, width, rows = np.random.default_rng(0), device.capacity.hidden, RANGES[0][1]
    x = (rng.standard_normal((rows, width)) * rng.uniform(0.01, 100, (rows, 1))).astype(np.float32)
    gain, epsilon = rng.uniform(0.5, 1.5, width).astype(np.float32), 1e-3
    with device.scratch():
        normed = Normed(upload(device, x), Norm(upload(device, gain), epsilon))
        out = upload(device, np.full((len(RANGES), width), np.nan, np.float32))
        device.pool(normed, upload(device, np.array(RANGES, np.int32)), out)
        got = device.read(out)
    exact = x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=1, keepdims=True) + epsilon) * gain
    return error_ratio(got, np.array([exact[start:stop].sum(axis=0) for start, stop in RANGES]), 2e-4)
