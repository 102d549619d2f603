"""The choices whose costs have the least sum within a budget: a multiple-choice knapsack."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .units import Allocation, Costs, Unit

STEPS = 1 << 16  # that the spare bytes are counted in. Sizes round up, so the budget holds.
HALVINGS = 12  # of the range of budgets, in `best_that_fits`

Sizes = Mapping[Unit, Sequence[int]]  # in bytes, for each of a unit's choices


def allocate(costs: Costs, sizes: Sizes, spare: int) -> Allocation:
    """By dynamic programming. `spare` is the bytes allowed beyond those of every unit's first choice."""
    step = max(-(-spare // STEPS), 1)
    if spare >= most_spare(sizes):
        return {unit: unit.choices[int(np.argmin(costs[unit]))] for unit in sizes}
    least = np.zeros(spare // step + 1)  # the cost of the units so far, for each count of steps
    extras = {unit: [-(-(size - own[0]) // step) for size in own] for unit, own in sizes.items()}
    taken = {}
    for unit, own in extras.items():
        totals = np.full((len(own), len(least)), np.inf)
        for total, extra, cost in zip(totals, own, costs[unit], strict=True):
            total[extra:] = least[: max(len(least) - extra, 0)] + cost
        least, best = totals.min(axis=0), totals.argmin(axis=0)
        taken[unit] = np.packbits([best & 1, best & 2], axis=1)  # two bits for each count
    left, chosen = len(least) - 1, {}
    for unit in reversed(extras):
        low, high = np.unpackbits(taken[unit], axis=1)[:, left].tolist()
        chosen[unit] = unit.choices[index := low + 2 * high]
        left -= extras[unit][index]
    return {unit: chosen[unit] for unit in sizes}


def most_spare(sizes: Sizes) -> int:
    return sum(max(own) - own[0] for own in sizes.values())


def best_that_fits(costs: Costs, sizes: Sizes, fits: Callable[[Allocation], bool]) -> Allocation:
    """For a limit that `sizes` only approximate. `fits` must accept every unit's first choice."""
    best: Allocation = {unit: unit.choices[0] for unit in sizes}
    low, high = 0, most_spare(sizes)
    if fits(largest := allocate(costs, sizes, high)):
        return largest
    for _ in range(HALVINGS):
        if fits(tried := allocate(costs, sizes, middle := (low + high) // 2)):
            best, low = tried, middle
        else:
            high = middle
    return best
