"""Where a layer's router sends each token. Mirrored in cuda_src/moe/routing.cuh.

Each token is assigned to its top-k experts. Sorted by expert and then by row, every assignment has a sorted
row: its row in the experts' buffers. An expert tile is a run of one expert's sorted rows, which one tile of
the grouped GEMM takes. So an expert with no tokens has no tile, and its weights are never read.

    row           0     1     2          sorted row      0   1   2   3   4   5
    experts       7 2   2 5   2 7        source          0   1   2   1   0   2
    sorted rows   4 0   1 3   2 5        expert tiles  |   2   | 2 | 5 |   7   |    of at most two tokens
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from .batch import A

ASSIGNMENT = np.dtype([("expert", np.int32), ("sorted_row", np.int32), ("weight", np.float32)])
EXPERT_TILE = np.dtype([(name, np.int32) for name in ("expert", "first", "tokens", "total")])
NOWHERE = -1  # the sorted row of a padding row's assignments, and the source of the sorted rows left unused
MAX_TOP_K = MAX_GROUPS = 32
EXPERT_TILE_TOKENS = (8, 16, 32, 64, 128)  # those of the GEMM's tiles


@dataclass(frozen=True, slots=True)
class Router(Generic[A]):
    """How a row's logits become its experts and their routing weights. Mirrored in cuda_src/moe/top_k.cuh.

    An expert's score is the softmax of the logits, and the top k by score are chosen. With `sigmoid` it is
    the sigmoid of its own logit, and the choice is by score + `bias` (Wang et al., 2024), within the
    `top_groups` groups of neighbours whose two best add up to most. A routing weight is the score, scaled.
    A block's config has no arrays here: loading it adds them.
    """

    normalise: bool = True  # the chosen scores are first made to add up to 1
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared: bool = False  # the stack's last expert has no logit, and is every row's last, with a weight of 1
    bias: A | None = None  # float32, for each logit
    expert_scales: A | None = None  # the same


@dataclass(frozen=True, slots=True)
class ExpertRouting(Generic[A]):
    experts: int
    assignments: A  # ASSIGNMENT [rows][top_k], the likeliest expert first
    sources: A  # int32 [rows * top_k]: the step's row for each sorted row
    expert_tiles: A  # EXPERT_TILE. Each has the `total` in use, and the first has it even if that is 0.

    @property
    def arrays(self) -> tuple[A, A, A]:
        return self.assignments, self.sources, self.expert_tiles

    @property
    def tile_tokens(self) -> int:
        """The most in an expert tile: twice the mean load of an expert, so that few need a second one."""
        assignments: Any = self.assignments
        rows, top_k = assignments.shape
        enough = (size for size in EXPERT_TILE_TOKENS if size * self.experts >= 2 * rows * top_k)
        return int(min(next(enough, EXPERT_TILE_TOKENS[-1]), rows))

    def first(self, rows: int) -> ExpertRouting[A]:
        """Views for a step of this many rows, with as many expert tiles as any routing can make."""
        whole: Any = self
        sorted_rows = rows * whole.assignments.shape[1]
        part = replace(whole, assignments=whole.assignments[:rows], sources=whole.sources[:sorted_rows])
        size, used = part.tile_tokens, min(self.experts, sorted_rows)
        most = min(used + (sorted_rows - used) // size, used * -(-rows // size))
        routes: ExpertRouting[A] = replace(part, expert_tiles=whole.expert_tiles[:most])
        return routes


def max_expert_tiles(experts: int, sorted_rows: int) -> int:
    """Enough for a step of any size up to this."""
    return experts + sorted_rows // EXPERT_TILE_TOKENS[0]
