"""The sandwich norm and the logits' softcap, against the CPU's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Device, upload
from ..norm import MAX_SANDWICH_WIDTH, Norm, Sandwich
from .error import activation_rounding, error_ratio

ROWS = 2


def sandwich_error_ratio(device: Device) -> float:
    with device.scratch():
        got, wanted = (_results(on) for on in (device, CpuDevice(device.capacity)))
    relative = 2 * activation_rounding(device)
    return max(error_ratio(a, b, relative * np.abs(b) + 3e-5) for a, b in zip(got, wanted, strict=True))


def _results(on: Device) -> list[NDArray[Any]]:
    rng, place = np.random.default_rng(0), partial(upload, on)
    hidden = min(on.capacity.hidden, MAX_SANDWICH_WIDTH)
    bias, *gains = map(place, rng.uniform(0.5, 1.5, (5, hidden)).astype(np.float32))
    residual, out = place(rng.standard_normal((ROWS, hidden), np.float32)), on.empty((ROWS, hidden), on.dtype)
    one, two = Sandwich(Norm(gains[0], 0.5)), Sandwich(Norm(gains[0], 0.5), 0.75, (gains[1], gains[2]))
    sums = [place(rng.standard_normal((each.branches * ROWS, hidden), np.float32)) for each in (one, two)]
    on.sandwich_norm(sums[0], None, one, residual, None, None)
    on.sandwich_norm(sums[1], bias, two, residual, Norm(gains[3], 0.25), out)
    on.softcap(logits := place(20 * rng.standard_normal((ROWS, 520), np.float32)), 12.0)
    return [on.read(each) for each in (residual, out, logits)]
