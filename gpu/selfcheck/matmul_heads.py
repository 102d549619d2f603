"""The matmul for each head, on either side of latent attention, against float64."""

from __future__ import annotations

import numpy as np

from ..device import Device, upload
from ..latent_cache import LATENT, TURNED
from .error import activation_rounding, error_ratio, random_values

HEADS, PLAIN_SIZE = 2, 80  # it ends within a block of outputs, and within a step of inputs


def matmul_heads_error_ratio(device: Device, rows: int) -> float:
    """Into the latent, from queries that end in their turned part, and out of it."""
    shapes = ((PLAIN_SIZE + TURNED, LATENT, PLAIN_SIZE), (LATENT, PLAIN_SIZE, LATENT))
    return max(_error_ratio(device, rows, *shape) for shape in shapes)


def _error_ratio(device: Device, rows: int, width: int, outputs: int, inputs: int) -> float:
    rng = np.random.default_rng(0)
    x = random_values(rng, (rows, HEADS, width), device.dtype)
    weights = random_values(rng, (HEADS, outputs, inputs), device.kv_dtype)
    with device.scratch():
        out = device.empty((rows, HEADS * outputs), device.dtype)
        device.matmul_heads(upload(device, x.reshape(rows, -1)), upload(device, weights), out)
        got = device.read(out)
    by_head = weights.astype(np.float64) @ x[..., :inputs].astype(np.float64).transpose(1, 2, 0)
    wanted = by_head.transpose(2, 0, 1).reshape(rows, -1)
    return error_ratio(got, wanted, activation_rounding(device) * (np.abs(wanted) + inputs**0.5))
