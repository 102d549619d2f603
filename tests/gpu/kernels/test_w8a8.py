"""The rounding of inputs to 8 bits, and the integer matmuls, against int64 and float64."""

from functools import cache

import numpy as np
import pytest

from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.device import Epilogue, Norm, Normed, upload
from nybble.gpu.formats.w8a8 import W8A8, W8A8Weight
from support.devices import NATIVE, assert_close, open_device, rounding
from support.matmuls import gated_unit, rms_norm

KINDS = ["float16-forward", "bfloat16-reverse"]


@cache
def shared_device(kind):
    """The emulator takes longer to load these kernels than to run them."""
    return open_device(kind, sms=3, quantized_inputs=1200)


def unscaled(codes):
    return W8A8Weight("w", codes.astype(np.int8), np.ones(len(codes), np.float32))


def product(device, x, matrix):
    out = device.empty((len(x), matrix.outputs + matrix.outputs % 2), np.float32)
    device.matmul(upload(device, x.astype(device.dtype)), matrix, out, Epilogue.FLOAT)
    return device.read(out)[:, : matrix.outputs]


def with_a_scale_of_one(codes):
    """The first input sets the scale, and itself becomes 127."""
    x = codes.astype(np.float32)
    x[:, 0], codes[:, 0] = 127.5, 127
    return x


@pytest.mark.parametrize("kind", KINDS)
def test_every_plan_gives_the_exact_integer_sums(kind):
    """K ends inside a chunk of 16 bytes, N inside a pair, and the tokens inside a tile."""
    rng, device, ran = np.random.default_rng(0), shared_device(kind), set()
    weights = rng.integers(-128, 128, (153, 904))
    matrix = device.load_matrix([unscaled(weights)])
    for tokens in (1, 7, 13, 50, 131):
        codes, problem = rng.integers(-127, 128, (tokens, 904)), MatmulProblem.of(tokens, matrix.shape)
        x = with_a_scale_of_one(codes)
        for plan in {(it.variant, it.parts > 1): it for it in device.matmuls.candidates(problem)}.values():
            device.tuning.prefer(problem, plan)
            np.testing.assert_array_equal(product(device, x, matrix), codes @ weights.T, str(plan))
            ran.add((plan.variant, plan.parts > 1))
    gemv, *tiles = device.matmuls.allowed[W8A8]
    assert ran == {(gemv, False), *((tile, shared) for tile in tiles for shared in (False, True))}


@pytest.mark.parametrize("kind", NATIVE)
def test_every_tile_on_the_cpu_gives_the_exact_integer_sums(kind):
    """The first outputs and tokens are the extremes, which would saturate a sum of 16 bits."""
    rng, device = np.random.default_rng(0), shared_device(kind)
    weights = rng.integers(-128, 128, (153, 903))
    weights[0], weights[1] = -128, 127
    matrix = device.load_matrix([unscaled(weights)])
    for tokens in (*range(1, 10), 50):
        codes = rng.integers(-127, 128, (tokens, 903))
        codes[0] = 127 if tokens % 2 else -127
        x = with_a_scale_of_one(codes)
        np.testing.assert_array_equal(product(device, x, matrix), codes @ weights.T)


@pytest.mark.parametrize("kind", [*NATIVE, KINDS[0]])
@pytest.mark.parametrize("tokens", [1, 9])
def test_parts_that_float32_could_not_hold_cancel_exactly(kind, tokens):
    device = shared_device(kind)
    weights = np.repeat([[127, -127]], 20480, axis=1).repeat(16, axis=0)
    weights[:, 1::2047] -= 1
    codes = np.full((tokens, 40960), 127)
    got = product(device, with_a_scale_of_one(codes), device.load_matrix([unscaled(weights)]))
    np.testing.assert_array_equal(got, codes @ weights.T)


@pytest.mark.parametrize("kind", [*NATIVE, *KINDS])
def test_rows_round_as_compressed_tensors_does_and_overflow_stays_in_its_row(kind):
    rng, device = np.random.default_rng(1), shared_device(kind)
    x = rng.standard_normal((8, 136)).astype(device.dtype).astype(np.float32)
    x[0] = np.arange(136) - 127.5  # all ties, and the largest is negative
    x[1], x[2, 135], x[3, 7] = 0, np.nan, -np.inf
    got = product(device, x, device.load_matrix([unscaled(np.eye(136))]))

    assert not got[1].any() and not np.isfinite(got[2:4]).any()
    scales = np.abs(x[[0, 4, 5, 6, 7]]).max(axis=1, keepdims=True) / np.float32(127.5)
    wanted = np.rint(x[[0, 4, 5, 6, 7]] / scales).clip(-128, 127) * scales
    assert wanted[0, :3].tolist() == [-128, -126, -126]
    np.testing.assert_array_equal(got[[0, 4, 5, 6, 7]], wanted)


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, *KINDS])
@pytest.mark.parametrize("tokens", [5, 19])
@pytest.mark.parametrize("epilogue", Epilogue)
def test_scales_biases_and_the_norm_with_every_epilogue(kind, tokens, epilogue):
    rng, device = np.random.default_rng(2), shared_device(kind)
    codes, bias = rng.integers(-128, 128, (144, 200), np.int8), rng.standard_normal(144, np.float32)
    steps = rng.uniform(5e-4, 2e-3, 144).astype(np.float32)
    parts = [
        W8A8Weight("w", codes[half], steps[half], bias=bias[half]) for half in np.split(np.arange(144), 2)
    ]
    residual, gain = 1e5 * rng.standard_normal((30, 200), np.float32), rng.uniform(0.5, 1.5, 200).astype("f4")
    residual[:, 3] = rng.uniform(2e6, 3e6, 30)  # the largest is positive, as a negative one would be a tie
    row_indices = rng.permutation(30)[:tokens].astype(np.int32)

    x = rms_norm(residual[row_indices], gain)
    step = np.abs(x).max(axis=1, keepdims=True) / 127.5
    wanted = np.rint(x / step).clip(-128, 127) @ codes.T * step * steps + bias * (
        epilogue is not Epilogue.PARTIAL
    )
    if gated := epilogue.gated:
        wanted = gated_unit(epilogue, *np.hsplit(wanted, 2))
    is_half = gated or epilogue is Epilogue.ACTIVATION
    before = rng.standard_normal(wanted.shape).astype(device.dtype if is_half else np.float32)
    wanted += before if epilogue is Epilogue.RESIDUAL else 0

    given = Normed(upload(device, residual), Norm(upload(device, gain), 1e-5), upload(device, row_indices))
    out = upload(device, before)
    device.matmul(given, device.load_matrix(parts, gated=gated), out, epilogue)
    assert_close(device.read(out), wanted, 1e-5 + 1.1 * is_half * rounding(device) * np.abs(wanted))


@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_a_weight_is_read_once_as_one_byte(tokens):
    device = shared_device(KINDS[0])
    matrix = device.load_matrix([unscaled(np.ones((128, 1024)))])
    assert matrix.records.nbytes == 128 * 1024
    device.driver.counters.reset()
    product(device, np.ones((tokens, 1024)), matrix)
    kernel = "gemv" if tokens == 1 else "gemm"
    lines = device.driver.counters.by_line(kernel)
    fetched = sum(counts.bytes_read for line, counts in lines.items() if "cp.async.cg" in line)
    assert fetched == 128 * 1024 + (tokens * 1024 if tokens > 1 else 0)
    assert not sum(counts.bank_conflicts for line, counts in lines.items() if "ldmatrix" in line)
