"""The algebra, against float64 written from the textbook."""

import numpy as np
import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.compiler import Compiler, usage
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats.dense import DenseWeight
from nybble.quant.weights.arrays import ROUND_SOURCE, Arrays, gpu_arrays
from nybble.quant.weights.grid import search_grid, spanning_grid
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


def test_rounding_is_optimal_brain_quantization(problem):
    """Round one input, move the rest to their new optimum by the inverse Hessian, and strike it out."""
    sums, values = problem
    scales = np.random.default_rng(1).uniform(0.5, 2, INPUTS).astype(np.float32)
    got = rounded(HOST, sums, values, scales)
    levels = got.dequantize().T
    zeros = (got.zeros[..., None] >> np.array([0, 16, 4, 20, 8, 24, 12, 28]) & 15).reshape(-1, OUTPUTS)

    inverse = np.linalg.inv(damped(Hessian(HOST, sums, 2000)) / np.outer(scales, scales))
    left = values.astype(np.float64) * scales[:, None]
    for j in np.argsort(-sums.diagonal()):
        step, zero = got.scales[j // GROUP].astype(np.float64), zeros[j // GROUP]
        nearest = (np.clip(np.rint(left[j] / step) + zero, 0, 15) - zero) * step
        left -= np.outer(inverse[j] / inverse[j, j], left[j] - nearest)
        inverse -= np.outer(inverse[j], inverse[j]) / inverse[j, j]
    assert np.isclose(left, levels, atol=1e-4).all(axis=0).mean() > 0.95  # a tie can send an output astray


def test_the_kernel_rounds_as_numpy_does_in_few_launches(problem):
    sums, values = problem
    device, scales = open_device("float16-reverse"), np.linspace(0.5, 2, INPUTS, dtype=np.float32)
    with gpu_arrays(device, cupy := StrictCupy(device), 7) as arrays:
        ours = rounded(arrays, sums, values, scales).dequantize()
    assert (ours == rounded(HOST, sums, values, scales).dequantize()).all(axis=1).mean() > 0.95
    assert cupy.calls < 2 * INPUTS  # and most of those are the clip search, whose count is fixed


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


def test_the_clip_search_lowers_the_weighted_error_of_every_group(problem):
    groups, costs = problem[1].reshape(-1, GROUP, OUTPUTS), problem[0].diagonal()

    def losses(grid):
        steps, zeros = grid.steps[:, None], grid.zeros[:, None]
        levels = (np.clip(np.rint(groups / steps) + zeros, 0, 15) - zeros) * steps
        return (costs.reshape(-1, GROUP, 1) * (levels - groups) ** 2).sum(axis=1)

    ratios = losses(search_grid(HOST, groups, costs, FOUR)) / losses(spanning_grid(HOST, groups, FOUR))
    assert ratios.max() < 1.001 and ratios.mean() < 0.8


def test_the_scale_search_beats_every_single_exponent(problem):
    costs = problem[0].diagonal()
    values = problem[1] * np.random.default_rng(2).lognormal(0, 0.5, (INPUTS, 1)).astype(np.float32)

    def expected_loss(scales):
        ranges = np.ptp((values * scales[:, None]).reshape(-1, GROUP, OUTPUTS), axis=1)
        return (costs / scales**2).reshape(-1, GROUP).sum(axis=1) @ (ranges**2).sum(axis=1)

    found = expected_loss(search_scales(HOST, [values], costs, GROUP, np.arange(INPUTS)))
    assert found < 0.8 * min(expected_loss(costs ** (power / 2)) for power in np.arange(0, 1, 0.05))


@pytest.mark.parametrize("precision", [FOUR, Precision(8, GROUP), Precision(8, None)], ids=str)
def test_a_table_is_within_a_step_and_a_head_suits_its_inputs(problem, precision, monkeypatch):
    monkeypatch.setattr("nybble.quant.weights.tables.ROWS", 32)
    sums, values = problem
    embedding, head = (
        fit_table(HOST, DenseWeight("", values.T), precision, hessian).dequantize().T - values
        for hessian in (None, Hessian(HOST, sums, 2000))
    )
    assert embedding.std() < 6.5 / precision.top / 12**0.5
    assert np.sum(head * (sums @ head)) < 0.4 * np.sum(embedding * (sums @ embedding))
