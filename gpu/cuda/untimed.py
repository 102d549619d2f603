"""A plan for a size that the tuner did not time, from the winner at a size near it.

An eager step has any number of tokens, and the tuner has time for about ten sizes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence

from .tiling import MatmulPlan, MatmulProblem
from .variants import GEMV_TOKENS, Variant

LARGEST_TILE = 128  # up to here the tokens choose the tile, so a smaller size's winner would be too small
MANY_WAVES = 1024  # tokens, from which more of them only add waves of the same tiles


def carried_over(
    problem: MatmulProblem,
    winners: Mapping[str, str],
    candidates: Callable[[MatmulProblem], Sequence[MatmulPlan]],
    plans_of: Callable[[MatmulProblem, Variant], Sequence[MatmulPlan]],
) -> MatmulPlan | None:
    """The winner's kernel. Its split of the work too, if this size has one like it, or else the likeliest."""
    if not (timed := nearest_timed(problem, winners)) or timed == problem:
        return None
    winner = next((plan for plan in candidates(timed) if str(plan) == winners[str(timed)]), None)
    if not winner:
        return None
    plans = plans_of(problem, winner.variant)
    return next((plan for plan in plans if _split(plan) == _split(winner)), plans[0] if plans else None)


def nearest_timed(problem: MatmulProblem, winners: Mapping[str, str]) -> MatmulProblem | None:
    """By ratio, and within a factor of two."""
    own, pattern = problem.size, re.compile(r"([1-9]\d{0,5}) " + re.escape(str(problem).partition(" ")[2]))
    sizes = [int(found[1]) for name in winners if (found := pattern.fullmatch(name))]
    least, most = own / 2, 2 * own
    if not problem.expert_tiles:
        least = min(max(least, min(own, LARGEST_TILE)), MANY_WAVES)
        most = GEMV_TOKENS if own <= GEMV_TOKENS else most
    near = [size for size in sizes if least <= size <= most]
    return problem.resized(min(near, key=lambda size: (abs(math.log(size / own)), size))) if near else None


def _split(plan: MatmulPlan) -> tuple[int, int, int]:
    """Stream-K suits any count of tiles. Whole tiles alone won only for how their count fills the waves."""
    stream_k = plan.blocks - plan.whole
    return plan.stages, stream_k, min(plan.whole, 1) if stream_k else plan.whole
