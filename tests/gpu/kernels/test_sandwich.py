"""The sandwich norm, the softcap and the matmul with no norm, against float64."""

import numpy as np
import pytest

from nybble.gpu.device import Epilogue, Normed, upload
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.norm import MAX_SANDWICH_WIDTH, Norm, Sandwich
from nybble.models.blocks.block import no_norm
from support.devices import assert_close, every_kernel, open_device, rounding
from support.matmuls import rms_norm


@every_kernel
@pytest.mark.parametrize(("hidden", "branches"), [(8, 1), (4104, 2), (MAX_SANDWICH_WIDTH, 1)])
def test_the_sandwich_norm_past_the_range_of_float16(kind, hidden, branches):
    rng, device = np.random.default_rng(0), open_device(kind)
    partial = 1e5 * rng.standard_normal((2 * branches, hidden), np.float32)
    residual, bias = 1e5 * rng.standard_normal((2, hidden), np.float32), 1e5 * rng.random(hidden, np.float32)
    gains = rng.standard_normal((4, hidden), np.float32) * np.float32([[1], [1], [1e5], [1]])
    first, second, after, before = (upload(device, gain) for gain in gains)
    sandwich = Sandwich(Norm(after, 1e-5), 0.3, (first, second) if branches == 2 else None)
    summed, out = upload(device, residual), device.empty((2, hidden), device.dtype)
    device.sandwich_norm(
        upload(device, partial), upload(device, bias), sandwich, summed, Norm(before, 1e-5), out
    )

    update = partial[:2].astype(np.float64) + bias
    if branches == 2:
        update = rms_norm(update, gains[0]) + rms_norm(partial[2:], gains[1])
    total = (residual + rms_norm(update, gains[2])) * 0.3
    assert_close(device.read(summed), total, 1e-6 * (np.abs(total) + 1e5))
    wanted = rms_norm(total, gains[3])
    assert_close(device.read(out), wanted, rounding(device) * np.abs(wanted) + 1e-5)


@every_kernel
def test_neither_hides_an_overflow(kind):
    device, values = open_device(kind), np.float32([[np.inf, -np.inf, np.nan, 3e38, -3e38, 0, 1, 1]])
    device.softcap(logits := upload(device, values), 30.0)
    assert np.isnan(device.read(logits)[0, :3]).all() and device.read(logits)[0, 3:6].tolist() == [30, -30, 0]
    sandwich, residual = (
        Sandwich(Norm(upload(device, np.ones(8, np.float32)), 1e-5)),
        device.zeros((1, 8), np.float32),
    )
    device.sandwich_norm(
        upload(device, np.float32([[np.inf, *range(7)]])), None, sandwich, residual, None, None
    )
    assert not np.isfinite(device.read(residual)).all()


@every_kernel
def test_the_softcap(kind):
    device, values = open_device(kind), 40 * np.random.default_rng(0).standard_normal((3, 522), np.float32)
    device.softcap(logits := upload(device, values), 30.0)
    assert_close(device.read(logits), 30 * np.tanh(values.astype(np.float64) / 30), 2e-5)


@every_kernel
@pytest.mark.parametrize("tokens", [2, 12])
def test_no_norm_leaves_a_matmuls_input_as_it_is(kind, tokens):
    device, rng = open_device(kind, hidden=64), np.random.default_rng(0)
    x = (
        (rng.standard_normal((tokens, 64)) * np.geomspace(1e-3, 1e4, 64))
        .astype(device.dtype)
        .astype(np.float32)
    )
    matrix, out = (
        device.load_matrix([DenseWeight("eye", np.eye(64, dtype=np.float16))]),
        device.empty(x.shape, x.dtype),
    )
    device.matmul(Normed(upload(device, x), no_norm(device, 64)), matrix, out, Epilogue.FLOAT)
    assert np.array_equal(device.read(out), x)
