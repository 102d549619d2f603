"""The gated delta net's outputs and states, against NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..delta_net import CONV_TAPS, DELTA_HEAD, DeltaNetWeights, pool_shape, state_type
from ..device import Device, Norm, upload, upload_batch
from ..spans import Span
from .error import activation_rounding, error_ratio, random_values, rounding

ENTRIES = 4
_RESTORED = Span(0, 62, 72, 0, restore=2, snapshot=3, snapshot_at=64)
SHORT_SPANS = (
    structs.replace(_RESTORED, drafts=(0,) * 3),
    Span(1, 0, 2, 0),
)  # the first is two of the kernel's tiles


def long_spans(rows: int, thorough: bool) -> list[Span]:
    """At most so many rows. The first begins and ends within a chunk, and the second goes round the ring."""
    first = min(rows, 35)
    second = [Span(1, 0, min(rows - first, 98), 0)] if thorough and rows > first else []
    return [structs.replace(_RESTORED, stop=_RESTORED.start + first), *second]


def random_weights(rng: np.random.Generator, key_heads: int, heads: int) -> DeltaNetWeights:
    """Its heads remember from a few tokens to a few hundred."""
    taps = rng.normal(0, 0.5, ((2 * key_heads + heads) * DELTA_HEAD, CONV_TAPS))
    arrays = (
        taps,
        np.geomspace(0.01, 0.3, heads),
        rng.uniform(-1, 1, heads),
        rng.uniform(0.5, 1.5, DELTA_HEAD),
    )
    conv, rates, dt_bias, gain = (each.astype(np.float32) for each in arrays)
    return DeltaNetWeights(conv, rates, dt_bias, Norm(gain, 1e-4))


def upload_weights(device: Device, weights: DeltaNetWeights) -> DeltaNetWeights:
    conv, rates, dt_bias = (upload(device, each) for each in (weights.conv, weights.rates, weights.dt_bias))
    return DeltaNetWeights(
        conv, rates, dt_bias, replace(weights.norm, gain=upload(device, weights.norm.gain))
    )


def delta_net_error_ratio(device: Device, spans: Sequence[Span]) -> float:
    """Entries that no span starts from hold NaN."""
    rng, key_heads, heads = (
        np.random.default_rng(0),
        device.capacity.delta_key_heads,
        device.capacity.delta_value_heads,
    )
    rows, weights = sum(span.stop - span.start for span in spans), random_weights(rng, key_heads, heads)
    qkvz = random_values(rng, (rows, 2 * (key_heads + heads) * DELTA_HEAD), device.dtype)
    ab = rng.standard_normal((rows, 2 * heads), np.float32)
    matrix = rng.standard_normal((heads, DELTA_HEAD, DELTA_HEAD), np.float32) / 8
    history = random_values(rng, (heads, CONV_TAPS - 1, 3, DELTA_HEAD), device.dtype)
    group = heads // key_heads  # whose copies of q's and k's history are equal
    history[:, :, :2] = history[::group, :, :2].repeat(group, axis=0)

    def run(on: Device) -> tuple[NDArray[Any], NDArray[Any]]:
        pool = np.full(pool_shape(ENTRIES, heads, on.dtype), 0xFF, np.uint8)
        states = pool.view(state_type(on.dtype))[..., 0]
        for source in (span.restore for span in spans if span.start):
            states["matrix"][source], states["history"][source] = matrix, history
        with on.scratch():
            inputs = upload(on, qkvz.astype(on.dtype)), upload(on, ab), upload_weights(on, weights)
            own, out = upload(on, pool), on.empty((rows, heads * DELTA_HEAD), on.dtype)
            on.delta_net(upload_batch(on, spans, on.attention_work, 2), *inputs, own, out)
            return on.read(out), on.read(own).view(states.dtype)[..., 0]

    (got, states), (wanted, wanted_states) = run(device), run(CpuDevice(device.capacity))
    if not np.array_equal(states["history"].astype(np.float32), wanted_states["history"], equal_nan=True):
        return np.inf
    written = ~np.isnan(wanted_states["matrix"][:, 0, 0, 0])
    matrices = wanted_states["matrix"][written]
    chunked = any(span.stop - span.start > device.attention_work.recurrent_tokens for span in spans)
    products = rounding(np.dtype(np.float16)) if chunked else 2.0**-16
    allowed = (2 * activation_rounding(device) + 8 * products) * np.abs(wanted) + 32 * products * wanted.std()
    return max(
        error_ratio(got, wanted, allowed),
        error_ratio(states["matrix"][written], matrices, 8 * products * np.abs(matrices).max()),
        0 if np.isnan(states["matrix"][~written]).all() else np.inf,
    )
