"""Every matmul kernel, the repacking and the norm against float64. The emulator stops at any hazard."""

import ml_dtypes
import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cuda import records
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.variants import Gemv
from nybble.gpu.device import Epilogue, Norm, Normed, upload
from nybble.gpu.formats.dense import DENSE, DenseWeight
from nybble.gpu.formats.int4 import Int4Weight
from support.devices import EMULATED, assert_close, every_kernel, open_device, rounding
from support.matmuls import G32, G64, G128, awq_words, check, gated_unit, make_weight, rms_norm


@every_kernel
@pytest.mark.parametrize("format", [DENSE, G32, G64, G128], ids=str)
def test_every_variant_on_ragged_sizes(kind, format):
    """K ends inside a record where it can, N inside a strip, and the tokens inside a tile."""
    rng = np.random.default_rng(format.group_size or 0)
    inputs = {DENSE: 456, G32: 928, G64: 960, G128: 896}[format]
    device = open_device(kind, sms=1, hidden=inputs)
    weight, exact = make_weight(rng, 168, inputs, format)
    matrix = device.load_matrix([weight])
    counts = (1, 3, 8, 9, 27, 50, 249)
    for tokens in counts:
        check(device, rng, matrix, exact, tokens, Epilogue.ACTIVATION)
    if kind in EMULATED:
        assert {device.matmuls.plan(n, matrix.shape).variant for n in counts} == set(
            device.matmuls.allowed[format]
        )


@every_kernel
@pytest.mark.parametrize("format", [DENSE, G64], ids=str)
@pytest.mark.parametrize("tokens", [5, 19])
def test_every_epilogue_and_the_fused_norm(kind, format, tokens):
    rng, device = np.random.default_rng(1), open_device(kind, hidden=192)
    (first, exact_first), (second, exact_second) = (
        make_weight(rng, 72, 192, format, bias=b) for b in (False, True)
    )
    exact = np.vstack([exact_first, exact_second])
    joined, gated = device.load_matrix([first, second]), device.load_matrix([first, second], gated=True)
    for epilogue in Epilogue:
        matrix = gated if epilogue.gated else joined
        check(device, rng, matrix, exact, tokens, epilogue, normed=epilogue is not Epilogue.RESIDUAL)


@every_kernel
@pytest.mark.parametrize("epilogue", [each for each in Epilogue if each.gated])
def test_an_activation_far_from_zero_and_past_its_clamps(kind, epilogue):
    device, eye = open_device(kind, hidden=128), np.eye(128, dtype=np.float16)
    matrix = device.load_matrix([DenseWeight("gate", eye[:64]), DenseWeight("up", eye[64:])], gated=True)
    x = (np.random.default_rng(0).standard_normal((9, 128)) * np.geomspace(1, 40, 9)[:, None]).astype(
        device.dtype
    )
    device.matmul(upload(device, x), matrix, out := device.empty((9, 64), device.dtype), epilogue)
    wanted = gated_unit(epilogue, *np.hsplit(x.astype(np.float64), 2))
    assert_close(device.read(out), wanted, 2 * rounding(device) * np.abs(wanted) + 1e-5)


@every_kernel
@pytest.mark.parametrize("tokens", [2, 12])
def test_an_odd_vocabulary(kind, tokens):
    rng, device = np.random.default_rng(2), open_device(kind, hidden=72)
    weight, exact = make_weight(rng, 257, 72, DENSE, bias=False)
    check(device, rng, device.load_matrix([weight]), exact, tokens, Epilogue.FLOAT, normed=True)


@pytest.mark.parametrize("kind", EMULATED)
@pytest.mark.parametrize("format", [DENSE, G128], ids=str)
def test_k_split_between_blocks(kind, format):
    rng, device = np.random.default_rng(3), open_device(kind, sms=132)
    weight, exact = make_weight(rng, 136, 13 * format.record_inputs, format)
    matrix = device.load_matrix([weight])
    for tokens in (11, 30, 11):  # each launch relies on the counters that the last one reset
        assert device.matmuls.plan(tokens, matrix.shape).parts > 2
        check(device, rng, matrix, exact, tokens, Epilogue.RESIDUAL)


@pytest.mark.parametrize("kind", EMULATED[::3])
@pytest.mark.parametrize(("tokens", "outputs"), [(13, 1288), (40, 1544), (130, 520)])
def test_every_plan_that_tuning_may_pick(kind, tokens, outputs):
    """Blocks run through the ends of tiles, beside others that have a tile to themselves."""
    rng, device = np.random.default_rng(9), open_device(kind, sms=4 if tokens > 64 else 3)
    weight, exact = make_weight(rng, outputs, 384, G128)
    matrix = device.load_matrix([weight])
    problem = MatmulProblem.of(tokens, matrix.shape)
    plans = [plan for plan in device.matmuls.candidates(problem) if plan.parts > 1]
    largest = 128 if kind.endswith("forward") else 64  # the smaller card has no tile of 128
    assert any(plan.whole for plan in plans)
    assert any(plan.variant.tokens >= min(tokens, largest) for plan in plans)
    for plan in plans:
        device.tuning.prefer(problem, plan)
        assert device.matmuls.plan(tokens, matrix.shape) == plan
        check(device, rng, matrix, exact, tokens, Epilogue.RESIDUAL)


@pytest.mark.parametrize("kind", EMULATED)
@pytest.mark.parametrize("format", [DENSE, G32, G64, G128], ids=str)
def test_a_gemv_goes_round_its_rings_and_across_strips(kind, format):
    rng, device = np.random.default_rng(7), open_device(kind, sms=2)
    weight, exact = make_weight(rng, 16 * 35, 7 * format.record_inputs, format)
    matrix = device.load_matrix([weight])
    problem = MatmulProblem.of(6, matrix.shape)
    plans = [plan for plan in device.matmuls.candidates(problem) if isinstance(plan.variant, Gemv)]
    assert len(plans) == 3 or format == DENSE
    for plan in plans if format == G128 else plans[:1]:
        device.tuning.prefer(problem, plan)
        check(device, rng, matrix, exact, 6, Epilogue.FLOAT)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_long_sum_is_kept_in_fp32_and_in_one_order(dtype, tokens):
    """Qwen2-72B's 231 groups, all of one sign: a 16-bit sum would stall or overflow long before the end."""
    rng, inputs = np.random.default_rng(4), 29568
    codes, scales = rng.integers(8, 16, (inputs, 16)), rng.uniform(0.5, 1, (231, 16)).astype(np.float16)
    weight = Int4Weight("w", awq_words(codes), awq_words(np.zeros((231, 16), int)), scales)
    x, results = rng.uniform(0.5, 1, (tokens, inputs)).astype(ml_dtypes.bfloat16), []
    for order in ("forward", "reverse"):
        device = open_device(f"{dtype}-{order}", sms=8)
        out = device.empty((tokens, 16), np.float32)
        device.matmul(
            upload(device, x.astype("f4").astype(device.dtype)),
            device.load_matrix([weight]),
            out,
            Epilogue.PARTIAL,
        )
        results.append(device.read(out))
    wanted = x.astype(np.float64) @ (codes * scales.astype(np.float64).repeat(128, 0))
    assert wanted.min() > 65504
    assert_close(results[0], wanted, 2e-6 * wanted)
    if tokens > 1:  # one token takes another kernel on the small card, which has no room for this x
        assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("kind", EMULATED[::2])
def test_every_code_and_zero_point_dequantizes_exactly(kind):
    device = open_device(kind)
    codes = (np.arange(128)[:, None] + np.arange(32) // 16) % 16
    zeros = np.arange(32)[None] // 2  # even and odd channels take different routes
    matrix = device.load_matrix(
        [Int4Weight("w", awq_words(codes), awq_words(zeros), np.ones((1, 32), np.float16))]
    )
    out = device.empty((128, 32), np.float32)
    device.matmul(upload(device, np.eye(128).astype(device.dtype)), matrix, out, Epilogue.FLOAT)
    assert np.array_equal(device.read(out), codes - zeros)


@pytest.mark.parametrize("formats", [(DENSE, DENSE, DENSE), (G32, G32, G32), (G64, DENSE, G64)], ids=str)
def test_a_matrix_larger_than_the_staging_buffer(monkeypatch, formats):
    monkeypatch.setattr(records, "STAGING_BYTES", 21_000)
    rng, device = np.random.default_rng(5), open_device(EMULATED[0])
    weights, exact = zip(*(make_weight(rng, 40, 320, format) for format in formats), strict=True)
    check(device, rng, device.load_matrix(weights), np.vstack(exact), 2, Epilogue.FLOAT)
    check(device, rng, device.load_matrix(weights[:2], gated=True), np.vstack(exact[:2]), 2, Epilogue.SWIGLU)


def test_a_weight_too_large_for_float16_is_refused():
    weight = DenseWeight("layer.weight", np.full((16, 64), 1e5, ml_dtypes.bfloat16))
    with pytest.raises(NybbleError, match=r"layer\.weight .* 65504.*--dtype bfloat16"):
        open_device(EMULATED[0]).load_matrix([weight])


@every_kernel
@pytest.mark.parametrize("hidden", [8, 2056])
def test_add_norm(kind, hidden):
    rng, device = np.random.default_rng(6), open_device(kind, hidden=hidden)
    partial, residual = rng.standard_normal((2, 3, hidden), np.float32)
    bias, gain = rng.standard_normal((2, hidden), np.float32)
    summed, out = upload(device, residual), device.empty((3, hidden), device.dtype)
    device.add_norm(
        upload(device, partial), upload(device, bias), summed, Norm(upload(device, gain), 1e-5), out
    )
    total = residual.astype(np.float64) + partial + bias
    assert_close(device.read(summed), total, 1e-6)
    wanted = rms_norm(total, gain)
    assert_close(device.read(out), wanted, rounding(device) * np.abs(wanted) + 2e-6)


@every_kernel
@pytest.mark.parametrize("tokens", [3, 12])
def test_a_residual_as_small_as_epsilon_and_gates_whose_exponentials_overflow(kind, tokens):
    device, eye = open_device(kind, hidden=64), np.eye(64, dtype=np.float16)
    matrix = device.load_matrix([DenseWeight("gate", 128 * eye), DenseWeight("up", eye)], gated=True)
    residual, gain = (
        3e-3 * np.random.default_rng(8).standard_normal((tokens, 64), np.float32),
        np.ones(64, np.float32),
    )
    out = device.empty((tokens, 64), device.dtype)
    device.matmul(
        Normed(upload(device, residual), Norm(upload(device, gain), 1e-5)), matrix, out, Epilogue.SWIGLU
    )
    x = rms_norm(residual, gain)
    wanted = 128 * x * x / (1 + np.exp(-128 * x))
    assert_close(device.read(out), wanted, 4 * rounding(device) * (wanted + 0.1))
