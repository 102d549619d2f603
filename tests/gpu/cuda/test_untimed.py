"""A winner at a timed size serves the sizes near it, with blocks for their own tiles."""

import numpy as np
import pytest

from nybble.gpu.cuda import tiling
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.untimed import nearest_timed
from nybble.gpu.emulator.driver import EmulatedDriver
from support.devices import CAPACITY
from support.matmuls import G64, G128

SHAPE = MatrixShape(4096, 4096, G128)


@pytest.fixture
def device():
    return KernelDevice(EmulatedDriver(sms=132), np.dtype(np.float16), CAPACITY)


def prefer(device, problem, wanted):
    winner = next(plan for plan in device.matmuls.candidates(problem)[1:] if wanted(plan))
    device.tuning.prefer(problem, winner)
    device.tuning.forget()
    return winner


@pytest.mark.parametrize(
    ("timed", "nearest"),
    [
        ([1 << n for n in range(12)], {3: 4, 5: 8, 9: 16, 40: 64, 70: 128, 170: 128, 190: 256, 8192: 2048}),
        ([16, 512], {8: None, 17: None, 240: None, 256: 512, 1024: 512, 1040: None}),
    ],
)
def test_the_nearest_size_whose_tile_is_large_enough(timed, nearest):
    winners = {str(MatmulProblem.of(tokens, SHAPE)): "" for tokens in timed}
    winners[str(MatmulProblem.of(240, MatrixShape(4096, 4096, G64)))] = ""
    winners[str(MatmulProblem.of(32, SHAPE, expert_tiles=240))] = ""
    found = {tokens: nearest_timed(MatmulProblem.of(tokens, SHAPE), winners) for tokens in nearest}
    assert {tokens: problem and problem.tokens for tokens, problem in found.items()} == nearest


def test_the_tile_carries_over_and_the_blocks_are_worked_out_again(device):
    problem, before = MatmulProblem.of(1300, SHAPE), device.matmuls.plan(1300, SHAPE)
    winner = prefer(device, MatmulProblem.of(1024, SHAPE), lambda plan: plan.variant != before.variant)
    with device.tuning.listening() as asked:
        plan = device.matmuls.plan(1300, SHAPE)
    assert plan.variant == winner.variant and tiling.busy_share(plan, problem, device.driver.card) > 0.9
    assert asked[problem][0] == before  # the tuner still finds the default first

    device.tuning.prefer(problem, before)
    assert device.matmuls.plan(1300, SHAPE) == before


def test_a_step_of_a_new_size_ranks_only_the_winners_plans(device, monkeypatch):
    winner, ranked = prefer(device, MatmulProblem.of(1024, SHAPE), lambda plan: plan.parts > 1), set()
    device.matmuls.plan(1300, SHAPE)
    clocks = tiling._clocks

    def noted(plan, problem, card):
        ranked.add((problem.tokens, plan.variant))
        return clocks(plan, problem, card)

    monkeypatch.setattr(tiling, "_clocks", noted)
    assert device.matmuls.plan(1600, SHAPE).variant == winner.variant
    assert ranked == {(1600, winner.variant)}


def test_the_split_carries_over_to_as_many_tiles(device):
    winner = prefer(device, MatmulProblem.of(64, SHAPE), lambda plan: plan.variant.tokens == 64)
    assert device.matmuls.plan(40, SHAPE) == winner
    device.matmuls.forbid(winner.variant)
    assert device.matmuls.plan(40, SHAPE).variant != winner.variant


def test_experts_keep_their_split_at_another_count_of_tiles(device):
    prefer(device, MatmulProblem.of(32, SHAPE, expert_tiles=184), lambda plan: plan.parts == 1)
    plan = device.matmuls.plan(32, SHAPE, expert_tiles=170)
    assert (plan.blocks, plan.parts) == (170 * 4096 // 128, 1)


@pytest.mark.parametrize("size", ["64", "0", "064", "9" * 5000], ids=range(4))
def test_a_damaged_entry_carries_nothing_over(device, size):
    default = device.matmuls.plan(40, SHAPE)
    device.tuning.winners[str(MatmulProblem.of(64, SHAPE)).replace("64", size, 1)] = "GEMM tile of 7"
    device.tuning.forget()
    assert device.matmuls.plan(40, SHAPE) == default
