"""FP8, FP4 and INT8 strips against float64, and the lookup of an embedding in every format."""

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.cpu.native import matrix as strips
from nybble.gpu.device import Epilogue, upload
from nybble.gpu.formats.base import Cut
from nybble.gpu.formats.dense import DenseFormat
from nybble.gpu.formats.fp4 import MXFP4, NVFP4, Nvfp4Weight
from nybble.gpu.formats.fp8 import Fp8Format, Fp8Weight
from nybble.gpu.formats.int4 import Int4Format
from nybble.gpu.formats.int8 import CHANNEL_INT8, Int8Format, Int8Weight
from nybble.gpu.formats.w8a8 import W8A8
from support.devices import NATIVE, open_device
from support.stored_formats import E2M1

SCALED = [Fp8Format(32), Fp8Format(128), Int8Format(64), NVFP4, MXFP4]
pytestmark = pytest.mark.parametrize("isa", NATIVE)


def product(device, x, matrix):
    out = device.zeros((len(x), matrix.outputs), np.float32)
    device.matmul(upload(device, x.astype(np.float32)), matrix, out, Epilogue.FLOAT)
    return out


def test_every_code_in_every_place_and_every_scale_and_zero(isa):
    device, codes = open_device(isa), (np.arange(256)[:, None] + np.arange(32)).astype(np.uint8)
    finite = np.where(codes & 0x7F == 0x7F, 0, codes)
    e4m3, signed = finite.view(ml_dtypes.float8_e4m3fn).astype(np.float64), codes.view(np.int8)
    e2m1 = E2M1[codes[:, :16, None] >> np.uint8([0, 4]) & 15].reshape(256, 32)
    scales, zeros = np.full((256, 1), -0.75, np.float32), signed[::-1, :1]
    cases = [
        (Fp8Weight("w", finite, scales, None), e4m3 * scales),
        (Int8Weight("w", signed, scales, 32, zeros), (signed.astype(int) - zeros) * scales),
        (
            Nvfp4Weight("w", codes[:, :16], finite[:, :2] & 0x7F, 16, 3.0),
            3 * e2m1 * abs(e4m3[:, :2]).repeat(16, 1),
        ),
    ]
    for weight, exact in cases:
        np.testing.assert_array_equal(product(device, np.eye(32), device.load_matrix([weight])), exact.T)


@pytest.mark.parametrize("format", SCALED, ids=repr)
@pytest.mark.parametrize("gated", [False, True])
def test_parts_with_a_short_last_group_in_any_batch(isa, format, gated, monkeypatch):
    monkeypatch.setattr(strips, "PIECE_WEIGHTS", 1)
    rng, device = np.random.default_rng(0), open_device(isa)
    parts = [format.random(rng, "w", 160, 512).cut(Cut(range(8, 147), range(128, 418))) for _ in range(2)]
    matrix, x = device.load_matrix(parts, gated=gated), rng.standard_normal((11, 290), np.float32)
    found = product(device, x, matrix)
    exact = x.astype(np.float64) @ np.vstack([part.dequantize() for part in parts]).T
    np.testing.assert_allclose(found, exact, atol=4e-6)
    for rows in range(1, 11):
        assert np.array_equal(product(device, x[:rows], matrix), found[:rows])


@pytest.mark.parametrize("gated", [False, True])
def test_int8_per_channel_is_exact_on_inputs_that_8_bits_hold(isa, gated):
    """Each block's peak is 127 times a power of two of its own, and four inputs are outliers."""
    rng, device = np.random.default_rng(0), open_device(isa)
    parts = [
        CHANNEL_INT8.random(rng, "w", 160, 512).cut(Cut(range(8, 147), range(40, 328))) for _ in range(2)
    ]
    codes = rng.integers(-127, 128, (11, 9, 32))
    codes[..., 5] = 127
    x = (codes * 2.0 ** rng.integers(-9, -5, (11, 9, 1))).reshape(11, 288)
    x[:, [0, 34, 35, 285]] = rng.uniform(5, 9, (11, 4)) * [1, -1, 1, -1]
    found = product(device, x, matrix := device.load_matrix(parts, gated=gated))
    assert matrix.format == CHANNEL_INT8
    np.testing.assert_allclose(found, x @ np.vstack([part.dequantize() for part in parts]).T, atol=1e-5)
    for rows in range(1, 11):
        assert np.array_equal(product(device, x[:rows], matrix), found[:rows])


@pytest.mark.parametrize(
    "format", [*SCALED, CHANNEL_INT8, Int4Format(32), W8A8, DenseFormat("bfloat16")], ids=repr
)
def test_an_embeddings_rows(isa, format):
    rng = np.random.default_rng(0)
    weight, tokens = format.random(rng, "w", 72, 96), rng.permutation(72).astype(np.int32)
    table = open_device(isa).load_matrix([weight])
    np.testing.assert_allclose(table.rows(tokens), weight.dequantize().astype(np.float32)[tokens], rtol=2e-7)
    with pytest.raises(IndexError):
        table.rows(np.int32([72]))
