"""The allocation against every possible one."""

from itertools import product

import numpy as np
import pytest

from nybble.quant.weights.mixed import knapsack
from nybble.quant.weights.mixed.units import Unit


def problem(seed, scale):
    rng = np.random.default_rng(seed)
    units = [Unit("o", layer, (), {}, tuple(range(rng.integers(1, 5)))) for layer in range(6)]
    sizes = {unit: np.cumsum(rng.integers(1, scale, len(unit.choices))).tolist() for unit in units}
    return {unit: sorted(rng.random(len(unit.choices)), reverse=True) for unit in units}, sizes


def total(values, choices):
    return sum(own[choice] for own, choice in zip(values.values(), choices, strict=True))


@pytest.mark.parametrize("scale", [100, 10**9])
@pytest.mark.parametrize("seed", range(3))
def test_no_allocation_within_the_budget_costs_less(seed, scale):
    costs, sizes = problem(seed, scale)
    every = list(product(*(unit.choices for unit in costs)))
    least = total(sizes, every[0])
    for spare in np.linspace(0, knapsack.most_spare(sizes), 7, dtype=int).tolist():
        chosen = knapsack.allocate(costs, sizes, spare).values()
        assert total(sizes, chosen) <= least + spare
        assert total(costs, chosen) == min(total(costs, c) for c in every if total(sizes, c) <= least + spare)


def test_a_limit_in_other_bytes_is_met_and_used():
    costs, sizes = problem(0, 100)
    limit = total(sizes, [0] * 6) + knapsack.most_spare(sizes) // 2
    chosen = knapsack.best_that_fits(costs, sizes, lambda each: total(sizes, each.values()) <= limit)
    assert chosen == knapsack.allocate(costs, sizes, knapsack.most_spare(sizes) // 2)
