"""The algebra, against float64 written from the textbook."""

import numpy as np
import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.compiler import Compiler, usage
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats.dense import DenseWeight
from nybble.quant.weights.arrays import ROUND_SOURCE, Arrays, gpu_arrays
from nybble.quant.weights.grid import SHRINKS
from nybble.quant.weights.hessian import Hessian
from nybble.quant.weights.precision import Precision
from nybble.quant.weights.rounding import round_gptq
from nybble.quant.weights.scales import search_scales
from nybble.quant.weights.tables import fit_table
from support.devices import open_device
from support.strict_cupy import StrictCupy

INPUTS, OUTPUTS, GROUP = 288, 72, 32
HOST, FOUR = Arrays(None), Precision(4, GROUP)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    mixing = np.eye(INPUTS) + 0.2 * rng.standard_normal((INPUTS, INPUTS))
    x = rng.standard_normal((2000, INPUTS)) @ mixing * rng.lognormal(0, 1, INPUTS)
    return (x.T @ x).astype(np.float32), rng.standard_normal((INPUTS, OUTPUTS), np.float32)


def rounded(arrays, sums, values, scales):
    hessian = Hessian(arrays, arrays.floats(sums), 2000)
    return round_gptq(arrays, DenseWeight("", values.T), arrays.floats(values), scales, hessian, FOUR)


def damped(hessian):
    lower = np.tril(hessian.lower).astype(np.float64)[hessian.inverse_order]
    return lower @ lower.T


def test_the_factor_is_of_the_sums_with_a_heavier_diagonal_and_solves(problem):
    sums, values = problem
    hessian = Hessian(HOST, sums, 2000)
    added = damped(hessian) - sums
    assert (added.diagonal() > 0).all()
    np.fill_diagonal(added, 0)
    assert np.abs(added / np.sqrt(np.outer(sums.diagonal(), sums.diagonal()))).max() < 1e-5
    wanted = np.linalg.solve(damped(hessian), values)
    np.testing.assert_allclose(hessian.solve(values), wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("inputs", "groups", "nested"),
    [
        (384, (32, 64, 128), (128, 64, 32)),
        (192, (32, 64, 128), (64, 32)),
        (384, (32,), (32,)),
        (384, (None,), ()),
    ],
)
def test_groups_stay_together_and_the_strongest_come_last(inputs, groups, nested):
    power = np.random.default_rng(0).lognormal(0, 1, inputs).astype(np.float32)
    order, outer = Hessian(HOST, np.diag(power), 2000, groups=groups).order, inputs
    assert sorted(order) == list(range(inputs))
    for group in (*nested, 1):
        assert not np.ptp(order.reshape(-1, group) // group, axis=1).any()
        assert (np.diff(power[order].reshape(-1, outer // group, group).sum(axis=2)) > 0).all()
        outer = group


def optimal_brain_quantization(values, hessian, order, group, shrinks):
    """Round one input, move the rest to their new optimum by the inverse Hessian, and strike it out.

    Each group is rounded on every grid, and each output keeps the one that leaves it the least loss.
    """
    inverse, left = np.linalg.inv(hessian), values.astype(np.float64)
    for own in order[::-1].reshape(-1, group):
        low, high, trials = np.minimum(left[own].min(axis=0), 0), np.maximum(left[own].max(axis=0), 0), []
        for shrink in shrinks:
            step = ((high - low) * shrink / 15).astype(np.float16).astype(np.float64)
            zero = np.clip(np.rint(7.5 - (low + high) / 2 / step), 0, 15)
            moved, rest = left.copy(), inverse.copy()
            for j in own:
                nearest = (np.clip(np.rint(moved[j] / step) + zero, 0, 15) - zero) * step
                moved -= np.outer(rest[j] / rest[j, j], moved[j] - nearest)
                rest -= np.outer(rest[j], rest[j]) / rest[j, j]
            trials.append(moved)
        best = np.argmin(
            [np.sum((each - values) * (hessian @ (each - values)), axis=0) for each in trials], 0
        )
        left, inverse = np.choose(best, trials), rest
    return left


@pytest.mark.parametrize(("inputs", "group"), [(INPUTS, 32), (192, 64), (256, 32), (256, 128)])
def test_rounding_is_optimal_brain_quantization_on_each_groups_best_grid(problem, inputs, group):
    hessian, values = Hessian(HOST, problem[0][:inputs, :inputs], 2000), problem[1][:inputs]
    scales = np.random.default_rng(1).uniform(0.5, 2, inputs).astype(np.float32)
    got = round_gptq(HOST, DenseWeight("", values.T), values, scales, hessian, Precision(4, group))
    given = values * scales[:, None], damped(hessian) / np.outer(scales, scales), hessian.order, group
    wanted = optimal_brain_quantization(*given, SHRINKS[group])
    same = np.isclose(wanted, got.dequantize().T, atol=1e-4).all(axis=0)
    assert same.mean() > 0.95  # a tie can send an output astray


def test_the_kernel_rounds_as_numpy_does_in_few_launches(problem):
    sums, values = problem
    device, scales = open_device("float16-reverse"), np.linspace(0.5, 2, INPUTS, dtype=np.float32)
    with gpu_arrays(device, cupy := StrictCupy(device), 7) as arrays:
        ours = rounded(arrays, sums, values, scales).dequantize()
    assert (ours == rounded(HOST, sums, values, scales).dequantize()).all(axis=1).mean() > 0.95
    assert cupy.calls < 2 * INPUTS  # about 60 for each group


@pytest.mark.parametrize("precision", [FOUR, Precision(8, None)], ids=str)
def test_cupy_rounds_heads_and_eight_bits_as_numpy_does(problem, precision):
    sums, values = problem[0][:96, :96], problem[1][:96, :48]
    mixing, ones = np.random.default_rng(3).standard_normal((2, 24, 6), np.float32), np.ones(96, np.float32)

    def levels(arrays):
        given = arrays.floats(values), ones, Hessian(arrays, arrays.floats(sums), 2000)
        return round_gptq(
            arrays, DenseWeight("", values.T), *given, precision, mixing @ mixing.mT
        ).dequantize()

    device = open_device("float16-reverse")
    with gpu_arrays(device, StrictCupy(device), 7) as arrays:
        assert (levels(arrays) == levels(HOST)).all(axis=1).mean() > 0.95


@pytest.mark.builds
@pytest.mark.parametrize("arch", sorted({*SHARED_BYTES} & {*nvrtc.architectures()}))
def test_the_kernel_builds_for_every_card(arch):
    assert usage(Compiler(arch).compile(ROUND_SOURCE))["round_run"].spill_bytes == 0


def test_the_choice_of_grids_lowers_the_loss(problem, monkeypatch):
    sums, values = problem

    def loss():
        errors = rounded(HOST, sums, values, np.ones(INPUTS, np.float32)).dequantize().T - values
        return np.sum(errors * (sums @ errors))

    chosen = loss()
    monkeypatch.setitem(SHRINKS, GROUP, np.ones(1))
    assert chosen < 0.7 * loss()


def test_the_scale_search_beats_every_single_exponent(problem):
    costs = problem[0].diagonal()
    values = problem[1] * np.random.default_rng(2).lognormal(0, 0.5, (INPUTS, 1)).astype(np.float32)

    def expected_loss(scales):
        ranges = np.ptp((values * scales[:, None]).reshape(-1, GROUP, OUTPUTS), axis=1)
        return (costs / scales**2).reshape(-1, GROUP).sum(axis=1) @ (ranges**2).sum(axis=1)

    found = expected_loss(search_scales(HOST, [values], costs, GROUP, np.arange(INPUTS)))
    assert found < 0.8 * min(expected_loss(costs ** (power / 2)) for power in np.arange(0, 1, 0.05))


@pytest.mark.parametrize("precision", [FOUR, Precision(8, None)], ids=str)
def test_a_table_is_within_a_step_and_a_head_suits_its_inputs(problem, precision, monkeypatch):
    monkeypatch.setattr("nybble.quant.weights.tables.ROWS", 32)
    sums, values = problem
    embedding, head = (
        fit_table(HOST, DenseWeight("", values.T), precision, hessian).dequantize().T - values
        for hessian in (None, Hessian(HOST, sums, 2000, groups=[precision.group]))
    )
    assert embedding.std() < 6.5 / precision.top / 12**0.5
    assert np.sum(head * (sums @ head)) < 0.4 * np.sum(embedding * (sums @ embedding))
