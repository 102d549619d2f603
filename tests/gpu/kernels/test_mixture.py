"""The fused kernels of a mixture of experts, against float64. The emulator stops at any hazard."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nybble.gpu.batch import COUNTS
from nybble.gpu.cuda.compiler import SOURCE_FOLDER, Compiler
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.mixture import UNFUSED, Fused, MixtureProblem, candidates
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.variants import share_of_sm
from nybble.gpu.device import Epilogue, MatmulUse, Mixture, Norm, Normed, empty_routes, upload
from nybble.gpu.driver import SHARED_BYTES, Card
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.formats.w8a8 import W8A8, W8A8Weight
from nybble.gpu.routing import Router
from nybble.gpu.selfcheck.experts import mixture_checks
from support.devices import CAPACITY, EMULATED, assert_close, open_device, rounding
from support.matmuls import G32, G64, G128, gated_unit, make_weight, rms_norm
from support.routers import on_device, routed, with_arrays
from support.scaled import NVFP4, SCALED, four_bits, make_scaled

SIZES = {"rows": 8, "hidden": 648, "top_k": 16, "experts": 35, "quantized_inputs": 16 * 648}
H100 = Card("H100", 90, 132, SHARED_BYTES[90], "")


@cache
def shared_device(kind):
    if isinstance(kind, int):
        return KernelDevice(EmulatedDriver(arch=kind, sms=7), np.float16, replace(CAPACITY, **SIZES))
    return open_device(kind, sms=7, **SIZES)


def in_8_bits(x):
    x = x.astype(np.float32)
    step = np.abs(x).max() / np.float32(127.5)
    return np.rint(x / step).clip(-128, 127) * np.float64(step)


class Experts:
    def __init__(self, device, format, count, top_k, hidden, width, biased=False):
        self.biased, self.activation = biased, Epilogue.CLAMPED_SWIGLU if biased else Epilogue.SWIGLU
        self.device, self.top_k, self.rng = device, top_k, np.random.default_rng(hidden)
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        self.weights = [[self._weight(format, *shape) for shape in shapes] for _ in range(count)]
        if biased:  # some pass the clamps
            self.weights = [
                [
                    (replace(each, bias=5 * self.rng.standard_normal(len(exact), np.float32)), exact)
                    for each, exact in own
                ]
                for own in self.weights
            ]
        self.stacks = device.load_experts(count, lambda e: [weight for weight, _ in self.weights[e]])
        self.gain = np.linspace(0.5, 1.5, hidden, dtype=np.float32)

    def _weight(self, format, outputs, inputs):
        """With what it stands for in float64."""
        if format in SCALED:
            return make_scaled(self.rng, outputs, inputs, format, four_bits)
        if format != W8A8:
            weight, exact = make_weight(self.rng, outputs, inputs, format, bias=False)
            if format == DENSE:  # it is loaded in the activations' type
                exact = exact.astype(np.float32).astype(self.device.dtype).astype(np.float64)
            return weight, exact[:, :-1]
        codes = self.rng.integers(-128, 128, (outputs, inputs), np.int8)
        steps = self.rng.uniform(0.005, 0.02, outputs).astype(np.float32) / inputs**0.5
        return W8A8Weight("w", codes, steps), codes * steps[:, None].astype(np.float64)

    def draw(self, rows):
        codes = np.rint(32 * self.rng.standard_normal((rows, len(self.gain)))).clip(-127, 127)
        codes[:, 0] = 127.5  # so once normed, no input is near a tie in 8 bits
        logits = np.round(4 * self.rng.standard_normal((rows, len(self.weights)))) / 4  # with many ties
        return (0.03 * codes / self.gain).astype(np.float32), logits

    def run(self, x, logits, live, epilogue=Epilogue.RESIDUAL, normalise=True, shared=None, router=None):
        """Fused, whether or not that is the default. The output starts as x."""
        device, rows, experts = self.device, len(logits), len(self.weights)
        counts, routes = np.zeros(1, COUNTS), empty_routes(device, experts, rows, self.top_k).first(rows)
        counts["rows"] = live
        padded = np.pad(logits.astype(np.float32), ((0, 0), (0, logits.shape[1] % 2)), constant_values=99)
        gated = device.empty((rows * self.top_k, self.stacks[1].inputs), device.dtype)
        choice = (
            upload(device, padded),
            upload(device, counts),
            on_device(device, router or Router(normalise)),
        )
        mixture = Mixture(*choice, routes, gated, None, activation=self.activation)
        mixture = mixture if shared is None else replace(mixture, shared_outputs=upload(device, shared))
        device.tuning.prefer(MixtureProblem.of(*self.stacks, routes), "fused")
        residual = upload(device, x)
        normed = Normed(residual, Norm(upload(device, self.gain), 1e-5))
        device.mix_experts(normed, *self.stacks, mixture, residual, epilogue)
        self.assignments, self.gated = device.read(routes.assignments), np.split(device.read(gated), rows)
        return device.read(residual)

    def check(self, rows, live, epilogue, normalise):
        """In two stages, so that the second starts from the same rounded values here as on the device."""
        x, logits = self.draw(rows)
        got = self.run(x, logits, live, epilogue, normalise)
        wanted = x.astype(np.float64) * (epilogue is Epilogue.RESIDUAL)
        rounded = in_8_bits if self.stacks[0].format.quantizes_input else np.float64
        for row, normed in enumerate(rms_norm(x[:live].astype(np.float64), self.gain)):
            top, shares = top_k_of(logits[row], self.top_k), np.exp(logits[row])
            shares /= (shares[top] if normalise else shares).sum()
            for expert, gated in zip(top, self.gated[row], strict=True):
                (_, gate), (_, up), (_, down) = self.weights[expert]
                gates, ups = gate @ rounded(normed), up @ rounded(normed)
                allowed = 6 * rounding(self.device) * (1 + np.abs(gates)) * (1 + np.abs(ups))
                assert_close(gated, gates / (1 + np.exp(-gates)) * ups, allowed)
                wanted[row] += shares[expert] * (down @ rounded(gated))
        assert_close(got, wanted, 1e-5 * (1 + np.abs(wanted)))  # nothing more is rounded to 16 bits
        assert (got[live:] == wanted[live:]).all()


def top_k_of(logits, top_k):
    return sorted(range(len(logits)), key=lambda e: math.inf if np.isnan(logits[e]) else -logits[e])[:top_k]


def sizes_for(format):
    """Hidden and width. Neither is whole records, nor whole strips if the format allows."""
    return (328, 72) if not format.group_size else (320, 192)


FORMATS = [DENSE, G64, W8A8, G32]
USUAL = {*zip(EMULATED, FORMATS, strict=True), (70, G64), (75, G32), (EMULATED[0], NVFP4)}


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        pytest.param(kind, format, marks=() if (kind, format) in USUAL else pytest.mark.exhaustive)
        for kind in (*EMULATED, 70, 75)
        for format in (*FORMATS, *SCALED * (kind == EMULATED[0]))
        if kind != 75 or format.group_size  # its shared memory is too small for the others' rings
    ],
    ids=str,
)
def test_any_rows_with_padding_in_every_format(kind, format):
    experts = Experts(shared_device(kind), format, 5, 3, *sizes_for(format))
    experts.check(1, 1, Epilogue.RESIDUAL, normalise=True)
    experts.check(4, 2, Epilogue.PARTIAL, normalise=False)
    experts.check(2, 0, Epilogue.PARTIAL, normalise=True)


@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "width", "rows", "live"),
    [(17, 16, 128, 128, 1, 1), (9, 8, 128, 640, 1, 1), (2, 1, 640, 384, 8, 7)],
)
def test_teams_of_any_size_and_rings_that_wrap(count, top_k, hidden, width, rows, live):
    experts = Experts(shared_device("bfloat16-reverse"), G128, count, top_k, hidden, width)
    experts.check(rows, live, Epilogue.RESIDUAL, normalise=False)


@pytest.mark.parametrize(("count", "epilogue"), [(4, Epilogue.RESIDUAL), (5, Epilogue.PARTIAL)])
def test_a_shared_expert_is_added_by_its_sigmoid_and_never_routed_to(count, epilogue):
    experts = Experts(shared_device("float16-forward"), DENSE, count, 3, 72, 8)
    (x, logits), gates = experts.draw(4), np.array([[-2], [9], [0.5], [1]])
    shared = experts.rng.standard_normal(x.shape, np.float32)
    wanted = experts.run(x, logits, 3, epilogue, False).astype(np.float64)
    wanted[:3] += (shared / (1 + np.exp(-gates)))[:3]
    got = experts.run(x, np.hstack([logits, gates]), 3, epilogue, False, shared)
    assert_close(got, wanted, 1e-6 * (1 + np.abs(wanted)))


@pytest.mark.parametrize(
    ("router", "scaled"),
    [(Router(sigmoid=True, groups=3, top_groups=2, scale=2.5, shared=True), False), (Router(), True)],
)
def test_any_router_with_biases_and_the_clamped_unit(router, scaled):
    experts = Experts(shared_device("float16-forward"), DENSE, 6 + router.shared, 3, 72, 24, biased=True)
    router = with_arrays(experts.rng, router, 6, scaled=scaled)
    x, logits = experts.draw(3)[0], experts.rng.standard_normal((3, 6))
    got, wanted = experts.run(x, logits, 2, Epilogue.PARTIAL, router=router), np.zeros(x.shape)
    for row, normed in enumerate(rms_norm(x[:2], experts.gain)):
        for (expert, share), gated in zip(
            routed(logits[row], 3, router).items(), experts.gated[row], strict=True
        ):
            *first, (down, exact_down) = experts.weights[expert]
            gates, ups = (exact @ normed + weight.bias for weight, exact in first)
            allowed = 6 * rounding(experts.device) * (1 + np.abs(gates)) * (1 + np.abs(ups))
            assert_close(gated, gated_unit(Epilogue.CLAMPED_SWIGLU, gates, ups), allowed)
            wanted[row] += share * (exact_down @ gated.astype(np.float64) + down.bias)
    assert_close(got, wanted, 1e-5 * (10 + np.abs(wanted)))


@pytest.mark.parametrize("normalise", [True, False])
def test_ties_and_nans_route_as_unfused_and_touch_no_other_row(normalise):
    device = shared_device("float16-forward")
    experts = Experts(device, DENSE, 35, 3, 64, 8)
    x, logits = experts.draw(6)
    clean = experts.run(x, logits, 6, normalise=normalise)
    logits[1], logits[2], logits[3, ::2], logits[4, 1:], x[1] = np.nan, np.inf, np.nan, -np.inf, np.nan
    got = experts.run(x, logits, 6, normalise=normalise)
    assert experts.assignments["expert"].tolist() == [top_k_of(row, 3) for row in logits]
    assert np.isnan(got[1]).all() and got[[0, 5]].tobytes() == clean[[0, 5]].tobytes()

    routes, padded = empty_routes(device, 35, 6, 3).first(6), np.pad(logits, ((0, 0), (0, 1)))
    device.route(upload(device, padded.astype(np.float32)), None, routes, Router(normalise))
    np.testing.assert_array_equal(experts.assignments["weight"], device.read(routes.assignments)["weight"])


def replaced_in(monkeypatch, file, right, wrong):
    text, compile = (SOURCE_FOLDER / file).read_text(), Compiler.compile
    assert right in text

    def compile_changed(self, source):
        return compile(
            self, replace(source, text=text.replace(right, wrong)) if source.file == file else source
        )

    monkeypatch.setattr(Compiler, "compile", compile_changed)


def fetched_bytes(device):
    lines = [device.driver.counters.by_line(name).items() for name in ("moe_gate_up", "moe_down")]
    return [sum(counts.bytes_read for line, counts in own if "cp.async.cg" in line) for own in lines]


def test_each_weight_is_read_once_and_bits_depend_on_no_schedule_and_no_early_look(monkeypatch):
    """The emulator overlaps no launches, so here the early look is made to find rubbish."""
    device = shared_device("float16-forward")
    forward = Experts(device, G64, 5, 3, 320, 192)
    x, logits = forward.draw(3)
    device.driver.counters.reset()
    wanted = forward.run(x, logits, 2)
    assert fetched_bytes(device) == [2 * 3 * stack.shape.nbytes for stack in forward.stacks]

    replaced_in(monkeypatch, "moe/moe_down.cu", "load_coherent(&assignments[own].expert)", "-own")
    backward = KernelDevice(EmulatedDriver(sms=7, reverse=True), device.dtype, device.capacity)
    assert Experts(backward, G64, 5, 3, 320, 192).run(x, logits, 2).tobytes() == wanted.tobytes()
    assert fetched_bytes(backward)[1] > fetched_bytes(device)[1]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "found"),
    [
        ("moe_down", "", "", False),
        ("moe_gate_up", "*selected * all_strips", "0", True),
        ("moe_gate_up", "has_shared, normalise, groups", "has_shared, true, groups", True),
        pytest.param(
            "moe_down", "of(scales, bias,", "of(scales, nullptr,", True, marks=pytest.mark.exhaustive
        ),
        pytest.param(
            "moe_gate_up",
            "{gated, __shfl_sync(ALL_LANES, epilogue, 0)}",
            "{gated}",
            True,
            marks=pytest.mark.exhaustive,
        ),
        ("moe_down", "rank < top_k", "rank < top_k - 1", True),
        ("moe_down", "out[i] = 0", "out[i] = 1", True),
    ],
)
def test_the_self_check_sees_a_planted_fault(monkeypatch, file, right, wrong, found):
    replaced_in(monkeypatch, f"moe/{file}.cu", right, wrong)
    device = open_device("float16-forward", sms=2, hidden=64, experts=5, top_k=2)
    experts = Experts(device, DENSE, 5, 2, 64, 32, biased=True)

    def use(stack, roles, epilogue):
        def parts(expert):
            return [weight for weight, _ in experts.weights[expert][roles]]

        return MatmulUse(experts.stacks[stack], parts(0), (epilogue,), 3, not stack, parts)

    uses = [use(0, slice(2), experts.activation), use(1, slice(2, 3), Epilogue.FLOAT)]
    checks = dict(mixture_checks(device, uses, thorough=True))
    assert len(checks) == 4  # gpu-check keys them by name: two counts of rows, by two epilogues
    assert (max(error() for error in checks.values()) > 1) == found


def problem_of(rows, experts, top_k, hidden, width, format=G128):
    shapes = MatrixShape(2 * width, hidden, format), MatrixShape(hidden, width, format)
    return MixtureProblem(rows, experts, top_k, *shapes)


QWEN3, MIXTRAL = (128, 8, 2048, 768), (8, 2, 4096, 14336)


@pytest.mark.parametrize("format", [DENSE, G128, W8A8], ids=str)
def test_qwen3s_experts_fill_an_h100_and_leave_half_of_each_sm_to_the_next_kernel(format):
    for rows in (1, 2, 4, 8):
        fused, unfused = candidates(problem_of(rows, *QWEN3, format), H100)
        assert unfused == UNFUSED
        for launch, matmuls in ((fused.gate_up, 8 * rows), (fused.down, rows)):
            assert 128 <= launch.blocks // matmuls * matmuls <= 132
            assert launch.shared_bytes <= share_of_sm(H100.shared_bytes, 2)
            assert (launch.stages - 1) * 16 * format.record_bytes >= 32 << 10


def test_the_unfused_kernels_serve_where_rows_share_experts_or_the_fused_cannot_run():
    def kinds(problem, card=H100):
        return [str(each) for each in candidates(problem, card)]

    assert kinds(problem_of(1, *MIXTRAL)) == ["fused", "unfused"]
    assert kinds(problem_of(4, *MIXTRAL)) == ["unfused", "fused"]
    assert kinds(problem_of(9, *QWEN3)) == kinds(problem_of(1, 128, 17, 2048, 768)) == ["unfused"]
    assert kinds(problem_of(1, *MIXTRAL), Card("T4", 75, 40, SHARED_BYTES[75], "")) == ["unfused"]
    plans = [
        open_device("float16-forward", batch_invariant=invariant).fused_mixture.plan(problem_of(1, *QWEN3))
        for invariant in (False, True)
    ]
    assert isinstance(plans[0], Fused) and plans[1] is None
