"""Routing against plain Python, and whole routed MLPs against float64. The emulator stops at any hazard."""

import math
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np
import pytest

from nybble.gpu.batch import COUNTS
from nybble.gpu.cuda import tiling
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.variants import Gemv, variants
from nybble.gpu.device import Epilogue, Norm, Normed, SharedExpert, empty_routes, upload
from nybble.gpu.driver import SHARED_BYTES, Card
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.formats.w8a8 import W8A8, W8A8Weight
from nybble.gpu.routing import NOWHERE, Router
from support.devices import NATIVE, assert_close, open_device, rounding
from support.matmuls import (
    G64,
    G128,
    draw,
    gated_unit,
    in_blocks_of_8_bits,
    make_weight,
    rms_norm,
    rounds_blocks,
)
from support.routers import on_device, routed, with_arrays
from support.scaled import NVFP4

KINDS = ["float16-forward", "bfloat16-reverse"]
EXPERTS, TOP_K, HIDDEN, WIDTH = 5, 2, 320, 192
SOFTMAX = Router()
GAIN = np.linspace(0.5, 1.5, HIDDEN, dtype=np.float32)


@cache
def shared_device(kind):
    """The emulator takes longer to load these kernels than to run them."""
    sizes = {
        "rows": 1060,
        "hidden": HIDDEN,
        "experts": 1024,
        "top_k": TOP_K,
        "quantized_inputs": TOP_K * HIDDEN,
    }
    return open_device(kind, sms=2, **sizes)


def route(device, logits, top_k, live, router=SOFTMAX):
    rows, experts = logits.shape
    counts, routes = (
        np.zeros(1, COUNTS),
        empty_routes(device, experts + router.shared, rows, top_k).first(rows),
    )
    counts["rows"] = live
    padded = np.pad(logits.astype(np.float32), ((0, 0), (0, experts % 2)), constant_values=99)
    device.route(upload(device, padded), upload(device, counts), routes, on_device(device, router))
    return routes


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, *KINDS])
@pytest.mark.parametrize(
    ("experts", "top_k", "rows", "live"),
    [
        (8, 2, 1, 1),
        (7, 7, 8, 6),
        (128, 8, 70, 65),
        (1024, 32, 2, 2),
        (1024, 2, 1, 1),
        (3, 1, 1060, 1059),
        (4, 2, 40, 0),
    ],
)
def test_routes_for_any_logits(kind, experts, top_k, rows, live):
    rng, device = np.random.default_rng(rows), shared_device(kind)
    logits = np.round(4 * rng.standard_normal((rows, experts))) / 2  # with many ties
    if rows > 4:
        logits[1], logits[2], logits[3, ::2], logits[4, 1:] = np.nan, np.inf, np.nan, -np.inf
    selected = [
        sorted(range(experts), key=lambda e, row=row: math.inf if np.isnan(row[e]) else -row[e])[:top_k]
        for row in logits[:live]
    ]
    sorted_rows = sorted((expert, row) for row in range(live) for expert in selected[row])

    for normalise in (True, False):  # the second launch relies on the counter that the first reset
        routes = route(device, logits, top_k, live, Router(normalise))
        assignments, sources, expert_tiles = map(
            device.read, (routes.assignments, routes.sources, routes.expert_tiles)
        )
        assert assignments["expert"][:live].tolist() == selected
        assert [
            [sorted_rows[sorted_row] for sorted_row in row] for row in assignments["sorted_row"][:live]
        ] == [[(expert, row) for expert in selected[row]] for row in range(live)]
        assert (assignments["sorted_row"][live:] == NOWHERE).all()
        assert sources.tolist() == [row for _, row in sorted_rows] + [NOWHERE] * (rows - live) * top_k

        wanted, size = [], routes.tile_tokens
        for expert, run in groupby(
            range(len(sorted_rows)), key=lambda sorted_row: sorted_rows[sorted_row][0]
        ):
            own = list(run)
            wanted += [(expert, own[i], len(own[i : i + size])) for i in range(0, len(own), size)]
        assert expert_tiles[0]["total"] == len(wanted)
        assert expert_tiles[: len(wanted)].tolist() == [(*expert_tile, len(wanted)) for expert_tile in wanted]

        for row in np.flatnonzero(np.isfinite(logits[:live]).all(axis=1)):
            weights = np.exp(logits[row])
            shares = weights[selected[row]] / (weights[selected[row]] if normalise else weights).sum()
            np.testing.assert_allclose(assignments["weight"][row], shares, rtol=1e-5)


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, KINDS[0]])
@pytest.mark.parametrize(
    ("experts", "top_k", "router", "scaled"),
    [
        (256, 9, Router(sigmoid=True, groups=8, top_groups=4, scale=2.5, shared=True), False),  # DeepSeek-V3
        (384, 8, Router(sigmoid=True, scale=2.8), False),  # Kimi K2
        (15, 5, Router(normalise=False, sigmoid=True, groups=3, top_groups=1), True),
        (64, 3, Router(sigmoid=True, groups=32, top_groups=2), False),
        (128, 8, SOFTMAX, True),  # Gemma 4
    ],
)
def test_sigmoid_scores_groups_and_scales(kind, experts, top_k, router, scaled):
    rng, device = np.random.default_rng(experts), shared_device(kind)
    router, logits = with_arrays(rng, router, experts, scaled=scaled), rng.standard_normal((12, experts))
    logits[0], logits[1, ::2], logits[2], logits[3] = np.nan, np.nan, np.inf, -200
    assignments = device.read(route(device, logits, top_k, 11, router).assignments)
    for own in assignments["expert"][:4].tolist():
        assert len(set(own) & set(range(experts + router.shared))) == top_k
    assert np.isfinite(assignments["weight"][3]).all()  # of sigmoids that are all zero
    for row in range(4, 11):
        wanted = routed(logits[row], top_k, router)
        assert assignments["expert"][row].tolist() == list(wanted)
        np.testing.assert_allclose(assignments["weight"][row], list(wanted.values()), rtol=1e-5)


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, KINDS[0]])
def test_ties_between_groups_go_to_the_first(kind):
    device, router = (
        shared_device(kind),
        Router(sigmoid=True, groups=4, top_groups=2, bias=np.zeros(8, np.float32)),
    )
    logits = np.array([[0, 0, 0, 0, 0, 0, 0, 0], [9, -9, 1, 2, 2, 1, 1, 2]])
    assignments = device.read(route(device, logits, 3, 2, router).assignments)
    assert assignments["expert"].tolist() == [[0, 1, 2], [3, 4, 2]]


@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (8, 2), (3, 3), (60, 4)])
def test_a_step_has_room_for_the_most_expert_tiles_that_any_choice_makes(experts, top_k):
    whole = empty_routes(open_device("cpu"), experts, 600, top_k)
    for rows in range(1, 601):
        routes = whole.first(rows)
        size, counts = routes.tile_tokens, np.zeros(experts, int)
        for level in range(1, rows + 1, size):  # each count that opens one more tile, while assignments last
            step = level - counts[0]
            counts[: (rows * top_k - counts.sum()) // step] += step
            if counts[-1] < level:
                break
        assert (-(-counts // size)).sum() <= len(routes.expert_tiles) <= rows * top_k


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, KINDS[0]])
@pytest.mark.parametrize("experts", [4, 5])
def test_a_shared_expert_is_added_by_its_sigmoid_and_never_routed_to(kind, experts):
    rng, device, rows, live = np.random.default_rng(0), shared_device(kind), 4, 3
    logits = rng.standard_normal((rows, 6), np.float32)
    logits[:, experts] = -2, 9, 0.5, 1
    outputs, shared, before = (rng.standard_normal((n * rows, HIDDEN), np.float32) for n in (TOP_K, 1, 1))
    counts, routes = np.zeros(1, COUNTS), empty_routes(device, experts, rows, TOP_K).first(rows)
    counts["rows"] = live
    given, out = SharedExpert(upload(device, logits), upload(device, shared)), upload(device, before)
    device.route(given.logits, upload(device, counts), routes, Router())
    device.combine(upload(device, outputs), routes, out, Epilogue.RESIDUAL, given)

    wanted, assignments = before.astype(np.float64), device.read(routes.assignments)
    for row, own in enumerate(assignments[:live]):
        assert own["expert"].tolist() == np.argsort(-logits[row, :experts])[:TOP_K].tolist()
        shares = np.exp(logits[row, own["expert"]].astype(np.float64))
        wanted[row] += shares @ outputs[own["sorted_row"]] / shares.sum()
        wanted[row] += shared[row] / (1 + math.exp(-logits[row, experts]))
    assert_close(device.read(out), wanted, 1e-5)


@cache
def expert_weights(format):
    """For each expert, gate, up and down, each with what it stands for in float64."""
    rng = np.random.default_rng(0)

    def weight_of(outputs, inputs):
        if format != W8A8:
            weight, exact = make_weight(rng, outputs, inputs, format, bias=False)
            return weight, exact[:, :-1]
        codes = rng.integers(-128, 128, (outputs, inputs), np.int8)
        steps = rng.uniform(0.005, 0.02, outputs).astype(np.float32) / inputs**0.5
        return W8A8Weight("w", codes, steps), codes * steps[:, None].astype(np.float64)

    return [
        [weight_of(WIDTH, HIDDEN), weight_of(WIDTH, HIDDEN), weight_of(HIDDEN, WIDTH)] for _ in range(EXPERTS)
    ]


def in_8_bits(x):
    step = np.abs(x).max(axis=1, keepdims=True) / 127.5
    return np.rint(x / step).clip(-128, 127) * step


class Mlp:
    def __init__(self, device, format):
        self.device, self.weights = device, expert_weights(format)
        self.stacks = device.load_experts(EXPERTS, lambda e: [weight for weight, _ in self.weights[e]])

    def run(self, x, logits, live):
        device, sorted_rows = self.device, len(x) * TOP_K
        self.routes, residual = route(device, logits, TOP_K, live), upload(device, x.astype(np.float32))
        self.gated = upload(device, np.full((sorted_rows, WIDTH), 7, device.dtype))
        outputs, normed = device.empty((sorted_rows, HIDDEN), np.float32), Norm(upload(device, GAIN), 1e-5)
        device.matmul_experts(
            Normed(residual, normed), self.stacks[0], self.routes, self.gated, Epilogue.SWIGLU
        )
        device.matmul_experts(self.gated, self.stacks[1], self.routes, outputs, Epilogue.PARTIAL)
        device.combine(outputs, self.routes, residual, Epilogue.RESIDUAL)
        return device.read(residual)

    def check(self, x, logits, live):
        """In two stages, so that W8A8's rounding starts from the same values here as on the device."""
        got, gated = self.run(x, logits, live), self.device.read(self.gated).astype(np.float32)
        assignments, wanted, noise = (
            self.device.read(self.routes.assignments)[:live],
            x.copy(),
            6 * rounding(self.device),
        )
        shares = np.exp(logits) * (logits >= np.sort(logits)[:, -TOP_K, None])
        shares /= shares.sum(axis=1, keepdims=True)
        rounded = in_8_bits if self.stacks[0].format.quantizes_input else np.asarray
        if rounds_blocks(self.stacks[0]):
            rounded = in_blocks_of_8_bits
        for expert, ((_, gate), (_, up), (_, down)) in enumerate(self.weights):
            rows, sorted_rows = (
                np.flatnonzero(shares[:live, expert]),
                assignments["sorted_row"][assignments["expert"] == expert],
            )
            if len(rows):
                gates, ups = (rounded(rms_norm(x[rows], GAIN)) @ each.T for each in (gate, up))
                allowed = noise * (1 + np.abs(gates)) * (1 + np.abs(ups))
                assert_close(gated[sorted_rows], gates / (1 + np.exp(-gates)) * ups, allowed)
                wanted[rows] += shares[rows, expert, None] * (rounded(gated[sorted_rows]) @ down.T)
        assert_close(got, wanted, noise * (1 + np.abs(wanted)))
        assert (got[live:] == x[live:]).all() and (gated[live * TOP_K :] == 7).all()

    def variant(self):
        routes = self.routes
        return self.device.matmuls.plan(
            routes.tile_tokens, self.stacks[0].shape, True, len(routes.expert_tiles)
        ).variant


def draw_step(rows):
    """One expert is a favourite, which gives it several expert tiles, and one is never selected."""
    rng = np.random.default_rng(rows)
    codes = np.rint(32 * rng.standard_normal((rows, HIDDEN))).clip(-127, 127)
    codes[:, 0] = 127.5  # so once normed, no input is near a tie in 8 bits
    x = (codes / GAIN * rng.uniform(0.02, 0.04, (rows, 1))).astype(np.float32).astype(np.float64)
    return x, rng.standard_normal((rows, EXPERTS)) + np.array([0, -30, 0, 3, 0])


@pytest.mark.parametrize(
    ("kind", "format"),
    [("cpu", G64), ("cpu", W8A8), (KINDS[0], DENSE), (KINDS[1], G64), (KINDS[0], W8A8)]
    + [pytest.param(KINDS[0], NVFP4, marks=pytest.mark.exhaustive)]
    + [(isa, format) for isa in NATIVE for format in (DENSE, G64, W8A8)],
)
def test_a_routed_mlp_in_every_variant(kind, format):
    mlp, ran = Mlp(shared_device(kind), format), set()
    for rows, live in ((1, 1), (10, 10), (20, 19), (40, 36), (80, 70), (170, 140), (2, 0), (30, 0)):
        x, logits = draw_step(rows)
        if rounds_blocks(mlp.stacks[0]):  # so that no input is near a tie there either
            x = (
                (draw(np.random.default_rng(rows), rows, mlp.stacks[0]) / GAIN)
                .astype(np.float32)
                .astype(np.float64)
            )
        mlp.check(x, logits, live)
        ran |= {mlp.variant()} if kind in KINDS else set()
    assert kind not in KINDS or ran == set(mlp.device.matmuls.allowed[format])


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, KINDS[0]])
@pytest.mark.parametrize("activation", [Epilogue.GEGLU, Epilogue.CLAMPED_SWIGLU])
def test_each_expert_has_biases_of_its_own(kind, activation):
    """At widths that are not whole strips. Some biases pass the clamps."""
    rng, device, width = np.random.default_rng(0), shared_device(kind), 40
    shapes = [(width, HIDDEN), (width, HIDDEN), (24, width)]
    weights = [[make_weight(rng, *shape, DENSE) for shape in shapes] for _ in range(EXPERTS)]
    stacks = device.load_experts(
        EXPERTS, lambda e: [replace(each, bias=5 * each.bias) for each, _ in weights[e]]
    )
    for rows in (1, 40):
        x, logits = draw_step(rows)
        routes, gated = route(device, logits, TOP_K, rows), device.empty((rows * TOP_K, width), device.dtype)
        normed = Normed(upload(device, x.astype(np.float32)), Norm(upload(device, GAIN), 1e-5))
        device.matmul_experts(normed, stacks[0], routes, gated, activation)
        outputs = device.empty((rows * TOP_K, 24), np.float32)
        device.matmul_experts(gated, stacks[1], routes, outputs, Epilogue.FLOAT)
        gated, outputs = device.read(gated), device.read(outputs)
        for row, own in zip(rms_norm(x, GAIN), device.read(routes.assignments), strict=True):
            for expert, at, _ in own:
                gate, up, down = (exact for _, exact in weights[expert])
                gates, ups = gate @ np.append(row, 5), up @ np.append(row, 5)
                allowed = 6 * rounding(device) * (1 + np.abs(gates)) * (1 + np.abs(ups))
                assert_close(gated[at], gated_unit(activation, gates, ups), allowed)
                assert_close(outputs[at], down @ np.append(gated[at].astype(np.float64), 5), 1e-4)


def test_expert_tiles_larger_than_any_tile_that_is_left():
    device = copy(shared_device(KINDS[0]))
    device.new_matmuls(device.capacity)
    del device.matmuls.allowed[DENSE][3:]
    mlp, (x, logits) = Mlp(device, DENSE), draw_step(90)
    mlp.check(x, logits, 90)
    assert mlp.variant().tokens < mlp.routes.tile_tokens


@pytest.mark.parametrize(("format", "rows"), [(W8A8, 4), (DENSE, 36)])
def test_bits_depend_on_no_schedule_and_a_nan_on_no_other_row(format, rows):
    device = shared_device(KINDS[0])
    in_reverse = KernelDevice(EmulatedDriver(sms=2, reverse=True), device.dtype, device.capacity)
    forward, backward = Mlp(device, format), Mlp(in_reverse, format)
    x, logits = draw_step(rows)
    clean = forward.run(x, logits, rows)
    assert backward.run(x, logits, rows).tobytes() == clean.tobytes()

    x[2, 5] = logits[2] = np.nan
    got = forward.run(x, logits, rows)
    assert np.isnan(got[2]).all()
    np.testing.assert_allclose(np.delete(got, 2, axis=0), np.delete(clean, 2, axis=0), atol=2e-3)


@pytest.mark.parametrize(("kind", "format"), [(KINDS[0], DENSE), (KINDS[1], G64), (KINDS[0], W8A8)])
@pytest.mark.parametrize(("rows", "live"), [(1, 1), (8, 3), (32, 17)])
def test_only_the_chosen_experts_are_read_and_each_once(kind, format, rows, live):
    mlp, (x, logits) = Mlp(shared_device(kind), format), draw_step(rows)
    logits[:live, [0, 3]] += 20  # the padding would choose others
    logits[live:, [1, 4]] += 60
    counters = mlp.device.driver.counters
    counters.reset()
    mlp.run(x, logits, live)
    lines = [
        line
        for name in counters.by_kernel()
        if name in ("gemv", "gemm")
        for line in counters.by_line(name).items()
    ]
    # Inputs are copied in the form that can write zeros, which has one more operand.
    fetched = sum(counts.bytes_read for line, counts in lines if "cp.async.cg" in line and "], 16;" in line)
    at_once = 1 if rows <= 8 else 8  # strips: a tile that passes the end reads the last one again
    strips = [(-(-stack.shape.strips // at_once) * at_once, stack.records[0].nbytes) for stack in mlp.stacks]
    assert fetched == TOP_K * sum(count * nbytes for count, nbytes in strips)


@pytest.mark.parametrize("format", [DENSE, G128, W8A8], ids=str)
@pytest.mark.parametrize(
    ("top_k", "hidden", "width"), [(8, 2048, 768), (2, 4096, 14336)], ids=["qwen3", "mixtral"]
)
def test_one_token_spreads_its_experts_over_a_whole_h100(format, top_k, hidden, width):
    card = Card("H100", 90, 132, SHARED_BYTES[90], "")
    for shape in (MatrixShape(2 * width, hidden, format), MatrixShape(hidden, width, format)):
        problem = tiling.MatmulProblem.of(1, shape, shape.inputs == hidden, expert_tiles=top_k)
        plan = tiling.candidates(problem, card, variants(format, card.shared_bytes))[0]
        assert plan.variant == Gemv(format) and tiling.weights_in_flight(plan, card) >= 32 << 10
        assert tiling.busy_share(plan, problem, card) > 0.95
