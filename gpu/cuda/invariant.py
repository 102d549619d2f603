"""The matmul's plans under --batch-invariant.

A tile adds its products in the order of K, whatever its size and wherever a token lies in it. So two things
decide a sum's bits: where K is cut between blocks, and whether a group's scale multiplies its weights or its
sum. The usual plans choose both to suit the step. These choose them from the matrix and the card alone.
"""

from __future__ import annotations

from collections.abc import Collection

from ..driver import Card
from ..formats.base import STRIP
from ..spans import MAX_GRAPH_ROWS
from . import tiling
from .records import MatrixShape
from .tiling import MatmulPlan, MatmulProblem
from .variants import Gemm, Variant

NARROW_STRIPS, WIDE_STRIPS = 8, 16  # the two widths that the tiles of variants.py have
MIN_TOKENS, MAX_TOKENS = 16, 128  # in the smallest tile and the largest
PART_RECORDS = 4  # the least in a part: more than usual, since here a long prompt pays for every fix-up too


def applies_to(shape: MatrixShape) -> bool:
    """Exact sums need no fixed order, and an encoder takes each image tile alone."""
    return not shape.format.exact_sums and not shape.of_encoder


def parts_of(shape: MatrixShape, card: Card) -> int:
    """How many blocks share each tile: enough that one token keeps the card's SMs reading."""
    strips = -(-shape.strips // WIDE_STRIPS) * WIDE_STRIPS
    return max(min(card.sms * NARROW_STRIPS // strips, shape.records // PART_RECORDS), 1)


def candidates(problem: MatmulProblem, card: Card, allowed: Collection[Variant]) -> list[MatmulPlan]:
    """Like `tiling.candidates`, but all of them give the same bits, for any count of tokens."""
    if not applies_to(problem.shape):
        return tiling.candidates(problem, card, allowed)
    tiles = [each for each in allowed if isinstance(each, Gemm)]
    alike = [tile for tile in tiles if not tile.scales_sums] or tiles
    return tiling.ranked(problem, card, alike, _plans)


def _plans(tile: Gemm, problem: MatmulProblem, card: Card) -> list[MatmulPlan]:
    tiles = tiling.tile_count(tile, problem)
    if problem.expert_tiles:  # Stream-K gets the last tile in use, and here only one block for it
        return [MatmulPlan(tile, tiles, tile.shared_bytes, tile.stages, whole=tiles - 1)]
    # With as many blocks for each tile, the kernel's equal runs cut every tile at the same records.
    parts = parts_of(problem.shape, card)
    whole = tiles if parts == 1 else 0
    return [MatmulPlan(tile, tiles * parts, tile.shared_bytes, tile.stages, whole, parts)]


def launch_tokens(rows: int) -> int:
    """The most in one launch of a matrix that is cut. It bounds the partial sums, and a graph's step fits."""
    return min(-(-rows // MAX_TOKENS) * MAX_TOKENS, MAX_GRAPH_ROWS)


def room(tokens: int) -> tuple[int, int]:
    """For each SM, the bytes of partial sums and the counters that such a launch needs."""
    return 2 * 4 * tokens * NARROW_STRIPS * STRIP, tokens // MIN_TOKENS
