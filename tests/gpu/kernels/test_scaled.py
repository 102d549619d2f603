"""FP8, FP4 and INT8 weights in the matmuls, and every format as an embedding, against float64."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cuda import records, tiling
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.device import Epilogue, TablePart, upload, upload_batch, upload_tables
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.base import Cut
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.formats.fp4 import MXFP4, NVFP4
from nybble.gpu.formats.fp8 import FP8
from nybble.gpu.formats.int8 import Int8Format
from nybble.gpu.formats.w8a8 import W8A8, W8A8Weight
from nybble.gpu.selfcheck.step import gather_error_ratio
from nybble.gpu.spans import Span
from support.devices import CAPACITY, assert_close, open_device, rounding
from support.matmuls import G32, G128, check, make_weight
from support.scaled import I32, I64, SCALED, fp4, fp8, int8

FP16, BF16 = "float16-forward", "bfloat16-reverse"
FINITE = np.setdiff1d(np.arange(256), [0x7F, 0xFF])


@cache
def shared_device(kind):
    if isinstance(kind, int):
        return KernelDevice(EmulatedDriver(arch=kind, sms=2), np.float16, replace(CAPACITY, hidden=416))
    return open_device(kind, sms=2, hidden=416)


def cases(usual, others):
    """Most are exhaustive, since each compiles kernels of its own."""
    marked = [pytest.param(*case, marks=pytest.mark.exhaustive) for case in others if case not in usual]
    return pytest.mark.parametrize(("kind", "format"), [*usual, *marked], ids=str)


def as_multiplied(device, matrix, tokens=16):
    """Each weight alone, by the rows of the identity."""
    eye = upload(device, np.eye(matrix.inputs).astype(device.dtype))
    out = device.empty((matrix.inputs, matrix.outputs), np.float32)
    for first in range(0, matrix.inputs, tokens):
        device.matmul(eye[first : first + tokens], matrix, out[first : first + tokens], Epilogue.FLOAT)
    return device.read(out).T


def every_code(format, size):
    """With every NVFP4 scale and every zero point too. All the values are exact in bfloat16."""
    rows, columns = np.indices((256, 64))
    if format == FP8:
        scales = size * 2.0 ** -np.array([[0, 13], [5, 1]] * 16)
        return fp8(FINITE[(rows + 9 * columns) % 254], scales.astype(np.float32), (8, 32))
    if format == NVFP4:
        return fp4((rows // 2 + columns) % 16, (rows[:, :4] + 31 * columns[:, :4]) % 127, size)
    if format == MXFP4:
        top = 127 + int(np.log2(size))
        return fp4((rows // 2 + columns) % 16, top - rows[:, :2] % 25 * ((rows + columns)[:, :2] // 3 % 2))
    groups = 64 // format.group_size
    scales = (size * (-2.0) ** -(3 * (rows + columns)[:, :groups] % 14)).astype(np.float32)
    zeros = (rows + 77 * columns)[:, :groups] % 256 - 128
    return int8((rows // 2 + 4 * columns + columns // 16) % 256 - 128, scales, zeros, format.group_size)


@cases([*product([FP16, BF16], [FP8, NVFP4, I64])], product([FP16, BF16], SCALED))
def test_every_code_dequantizes_exactly_in_parts_whose_scales_are_far_outside_float16(kind, format):
    device = shared_device(kind)
    weights, exact = zip(*(every_code(format, size) for size in (2.0**-40, 2.0**30)), strict=True)
    assert np.array_equal(as_multiplied(device, device.load_matrix(weights)), np.vstack(exact))


@pytest.mark.parametrize("kind", [FP16, BF16])
def test_a_scale_for_each_channel_or_the_tensor_keeps_all_its_bits(kind):
    rng, device = np.random.default_rng(0), shared_device(kind)
    codes, scales = rng.choice(FINITE, (24, 72)), rng.uniform(1e-6, 1e-5, (24, 1)).astype(np.float32)
    scales[3:5, 0] = 0, -1e-5
    floats = fp8(codes, scales, (1, 72)), fp8(codes, scales[:1], (24, 72))
    for parts in (floats, [int8(codes - 128, scales, codes[:, :1] - 128, None)]):
        weights, exact = zip(*parts, strict=True)
        got = as_multiplied(device, device.load_matrix(weights))
        assert np.array_equal(got, np.vstack(exact).astype(np.float32))


@cases(
    [], [(FP16, MXFP4), (FP16, I64), (BF16, FP8), (BF16, NVFP4), (75, I32), (70, FP8), (70, NVFP4), (70, I32)]
)
def test_every_variant_on_ragged_sizes(kind, format):
    """K ends inside a record, and inside a group where it can. N ends inside a strip."""
    rng, device = np.random.default_rng(1), shared_device(kind)
    weight, exact = make_weight(rng, 88, 416 if format == MXFP4 else 400, format)
    matrix = device.load_matrix([weight])
    for variant in device.matmuls.allowed[format]:
        for tokens in [variant.tokens - 3] if hasattr(variant, "tokens") else [1, 5]:
            problem = MatmulProblem.of(tokens, matrix.shape)
            plans = tiling.candidates(problem, device.driver.card, [variant])
            device.tuning.prefer(problem, plans[0])
            assert device.matmuls.plan(tokens, matrix.shape).variant == variant
            check(device, rng, matrix, exact, tokens, Epilogue.RESIDUAL)


@pytest.mark.parametrize("format", [FP8, NVFP4, Int8Format(128)], ids=str)
def test_parts_with_scales_of_their_own_through_a_small_staging_buffer(monkeypatch, format):
    monkeypatch.setattr(records, "STAGING_BYTES", 11_000)
    rng, device = np.random.default_rng(2), open_device(FP16, sms=2, hidden=288)
    weights, exact = zip(*(make_weight(rng, 56, 288, format) for _ in "qkv"), strict=True)
    check(device, rng, device.load_matrix(weights), np.vstack(exact), 11, Epilogue.ACTIVATION, normed=True)
    check(device, rng, device.load_matrix(weights[:2], gated=True), np.vstack(exact[:2]), 11, Epilogue.SWIGLU)


@pytest.mark.parametrize(("format", "start"), [(FP8, 96), (MXFP4, 48)], ids=str)
def test_a_shard_that_begins_within_a_block_stays_packed(format, start):
    rng, device = np.random.default_rng(3), shared_device(FP16)
    weight, exact = make_weight(rng, 72, 320, format, bias=False)
    cut = Cut(range(16, 72), range(start, 304))
    matrix = device.load_matrix([weight.cut(cut)])
    assert matrix.format == (FP8 if format == FP8 else NVFP4)
    wanted = exact[cut.slices]
    assert_close(as_multiplied(device, matrix), wanted, 2 * rounding(device) * np.abs(wanted) + 1e-30)


def test_fp8_blocks_that_a_record_cannot_hold_are_refused():
    rng = np.random.default_rng(4)
    parts = [make_weight(rng, outputs, 256, FP8)[0] for outputs in (4, 48)]
    with pytest.raises(NybbleError, match="w has FP8 blocks that do not begin at multiples of 8"):
        shared_device(FP16).load_matrix(parts)


@cases([], [(FP16, MXFP4), (FP16, I64)])
def test_a_row_has_the_same_bits_in_every_tile_under_batch_invariance(kind, format):
    rng, device = np.random.default_rng(5), open_device(kind, batch_invariant=True)
    weight, exact = make_weight(rng, 40, 9 * format.record_inputs, format, bias=False)
    matrix, x = device.load_matrix([weight]), rng.standard_normal(weight.inputs).astype(device.dtype)
    rows, tiles = set(), set()
    for tokens in (1, 20, 40):
        out = device.empty((tokens, 40), np.float32)
        device.matmul(upload(device, np.tile(x, (tokens, 1))), matrix, out, Epilogue.FLOAT)
        rows |= {row.tobytes() for row in device.read(out)}
        tiles.add(device.matmuls.plan(tokens, matrix.shape).variant)
    assert len(rows) == 1 and len(tiles) > 1
    assert_close(device.read(out)[0], exact[:, :-1] @ x, 12 * rounding(device))


def table(rng, format, outputs, inputs):
    if format != W8A8:
        weight, exact = make_weight(rng, outputs, inputs, format, bias=False)
        return weight, exact[:, :-1]
    codes, scales = rng.integers(-128, 128, (outputs, inputs), np.int8), rng.random(outputs, np.float32)
    return W8A8Weight("w", codes, scales), codes * scales[:, None].astype(np.float64)


@cases([(FP16, W8A8), (FP16, G32), (FP16, FP8), (BF16, NVFP4)], product([BF16], [DENSE, G128, MXFP4, I32]))
def test_an_embedding_stays_packed_on_the_host_or_the_device(kind, format):
    """The table starts at token 100, and its first row is another rank's. A row has over 64 records."""
    rng, device = np.random.default_rng(6), shared_device(kind)
    hidden = 65 * format.record_inputs + (0 if format == G128 else 32)
    (weight, exact), tokens = table(rng, format, 24, hidden), np.array([123, 100, 101, 124, 110, 116, 7])
    wanted = np.where(((tokens > 100) & (tokens < 124))[:, None], exact[(tokens - 100) % 24], 0)
    error = 2 * rounding(device) if format in (DENSE, FP8) else rounding(device) if format in SCALED else 1e-7
    for on_host in (False, True):
        matrix, out = device.load_matrix([weight], on_host=on_host), device.empty(wanted.shape, np.float32)
        assert matrix.format == format
        batch = upload_batch(device, [Span(0, 0, 7, 0)], device.attention_work, 1)
        part = TablePart(upload(device, tokens.astype(np.int32)), 100, range(101, 124))
        device.gather(batch, upload_tables(device, np.zeros((1, 7)), np.zeros((1, 1))), matrix, out, part)
        assert_close(device.read(out), wanted, error * np.abs(wanted) + 1e-30)
    other, _ = table(rng, format, 24, hidden)
    assert gather_error_ratio(device, matrix, weight) <= 1 < gather_error_ratio(device, matrix, other)
