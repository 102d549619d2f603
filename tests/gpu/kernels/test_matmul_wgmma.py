"""The GEMM on wgmma against float64. The emulator stops at any hazard, those of wgmma included."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.variants import WgmmaGemm, wgmma_variants
from nybble.gpu.device import Epilogue, empty_routes, upload
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.routing import EXPERT_TILE
from support.devices import CAPACITY, EMULATED, assert_close, open_device, rounding
from support.matmuls import G32, G64, G128, check, make_weight

FORWARD, REVERSE = EMULATED[0], EMULATED[-1]
USUAL = [(FORWARD, tile) for tile in wgmma_variants(G128)] + [(REVERSE, wgmma_variants(DENSE)[0])]
# Between them, each format and each tile meets both types, and both warp orders.
OTHERS = [
    (kind, tile)
    for f, format in enumerate((G128, DENSE, G32, G64))
    for t, tile in enumerate(wgmma_variants(format))
    if (kind := EMULATED[(f + t + 3) % 4], tile) not in USUAL
]


def cases(usual, others):
    marked = [(each, ()) for each in usual] + [(each, pytest.mark.exhaustive) for each in others]
    return [pytest.param(*each, id=f"{each[0]}-{each[1]}", marks=marks) for each, marks in marked]


@cache
def hopper(kind):
    dtype, order = kind.split("-")
    driver = EmulatedDriver(arch=90, sms=3, reverse=order == "reverse")
    return KernelDevice(driver, np.float16 if dtype == "float16" else ml_dtypes.bfloat16, CAPACITY)


def only(kind, tile):
    device = hopper(kind)
    device.matmuls.allowed[tile.format] = [tile]
    device.tuning.winners.clear()
    device.tuning.forget()
    return device


@pytest.mark.parametrize(("kind", "tile"), cases(USUAL, OTHERS))
def test_every_tile_on_ragged_sizes_whole_and_shared(kind, tile):
    """Blocks go round the ring and through the ends of tiles. The last tile of tokens is under half full."""
    rng, device, format = np.random.default_rng(0), only(kind, tile), tile.format
    inputs = tile.stages * format.record_inputs + (format.group_size or 8)
    weight, exact = make_weight(rng, 16 * tile.strips + 40, inputs, format)
    matrix, tokens = device.load_matrix([weight]), tile.tokens + 19
    problem = MatmulProblem.of(tokens, matrix.shape)
    plans = {plan.parts > 1: plan for plan in device.matmuls.candidates(problem)}
    for shared, epilogue in ((False, Epilogue.ACTIVATION), (True, Epilogue.RESIDUAL)):
        device.tuning.prefer(problem, plans[shared])
        check(device, rng, matrix, exact, tokens, epilogue)


@pytest.mark.parametrize("epilogue", Epilogue)
def test_every_epilogue_with_fewer_records_than_stages(epilogue):
    rng, device = np.random.default_rng(1), only(FORWARD, wgmma_variants(G128)[3])
    weights, exact = zip(*(make_weight(rng, 24, 128, G128) for _ in "gu"), strict=True)
    matrix = device.load_matrix(weights, gated=epilogue.gated)
    check(device, rng, matrix, np.vstack(exact), 65, epilogue)


@pytest.mark.parametrize(("kind", "tile"), cases([USUAL[0], USUAL[3], USUAL[5]], USUAL[1:3]))
def test_every_plan_for_experts(kind, tile):
    """One expert has two tiles and one has none. Rows in no tile are left alone, and spare blocks exit."""
    rng, device, size = np.random.default_rng(2), only(kind, tile), tile.tokens
    shapes = [(384, 64 + 64 * (tile.format != DENSE))] * 2
    weights = [
        [make_weight(rng, *shape, tile.format, bias=False) for shape in (*shapes, shapes[0][::-1])]
        for _ in range(3)
    ]
    _, down = device.load_experts(3, lambda expert: [weight for weight, _ in weights[expert]])
    rows, runs = size + 16, [(0, 0, size), (0, size, 3), (2, size + 3, 11)]
    routes = empty_routes(device, 3, rows, 1).first(rows)
    assert routes.tile_tokens >= size and len(routes.expert_tiles) >= 3
    expert_tiles = np.full(len(routes.expert_tiles), 1 << 20, EXPERT_TILE)
    expert_tiles[:3] = [(*run, 3) for run in runs]
    device.write(routes.expert_tiles, expert_tiles)

    x, wanted = rng.standard_normal((rows, 384)).astype(device.dtype), np.full((rows, down.outputs), 7.0)
    for expert, first, count in runs:
        own = slice(first, first + count)
        wanted[own] = x[own].astype(np.float64) @ weights[expert][2][1][:, :-1].T
    problem = MatmulProblem.of(routes.tile_tokens, down.shape, expert_tiles=len(expert_tiles))
    plans = device.matmuls.candidates(problem)
    assert len(plans) > 1
    for plan in plans:
        device.tuning.prefer(problem, plan)
        out = upload(device, np.full(wanted.shape, 7, np.float32))
        device.matmuls.matmul_experts(upload(device, x), down, routes, out, Epilogue.PARTIAL)
        assert_close(device.read(out), wanted, 6 * rounding(device) * (1 + np.abs(wanted)))


@pytest.mark.parametrize(
    ("kind", "sizes", "forced", "runs"),
    [
        (FORWARD, {}, "1", True),
        (FORWARD, {}, "", False),
        (FORWARD, {"batch_invariant": True}, "1", False),
        ("float16-reverse", {}, "1", False),  # an older card
    ],
)
def test_it_serves_only_on_hopper_when_chosen_and_until_it_is_forbidden(
    monkeypatch, kind, sizes, forced, runs
):
    monkeypatch.setenv("NYBBLE_WGMMA", forced)
    rng, device = np.random.default_rng(3), open_device(kind, **sizes)
    weight, exact = make_weight(rng, 40, 256, G128)
    matrix = device.load_matrix([weight])
    assert not isinstance(device.matmuls.plan(16, matrix.shape).variant, WgmmaGemm)
    variant = device.matmuls.plan(30, matrix.shape).variant
    assert isinstance(variant, WgmmaGemm) == runs
    if runs:
        check(device, rng, matrix, exact, 30, Epilogue.FLOAT)
        assert "gemm_wgmma" in device.driver.counters.by_kernel()
        assert device.matmuls.forbid(variant)
        assert device.matmuls.plan(30, matrix.shape).variant != variant
