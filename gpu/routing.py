"""Where a layer's router sends each token. Mirrored in cuda_src/routes.cuh.

A token pays a visit to each of its chosen experts. Sorted by expert and then by row, every visit has a place:
its row in the buffers that the experts work in. A bundle is a run of places of one expert, which one tile of
a matmul takes. So an expert that nobody chose has no bundle, and its weights are never read.

    row       0     1     2          place      0   1   2   3   4   5
    experts   7 2   2 5   2 7        source     0   1   2   1   0   2
    places    4 0   1 3   2 5        bundles  |   2   | 2 | 5 |   7   |    of at most two tokens
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np

from .batch import A

VISIT = np.dtype([("expert", np.int32), ("place", np.int32), ("share", np.float32)])
BUNDLE = np.dtype([(name, np.int32) for name in ("expert", "first", "tokens", "total")])
NOWHERE = -1  # the place of a padding row's visits, and the source of the places that this leaves over
MAX_CHOSEN = 32
BUNDLE_TOKENS = (8, 16, 32, 64, 128)  # those of the matmuls' tiles


@dataclass(frozen=True, slots=True)
class ExpertRouting(Generic[A]):
    experts: int
    visits: A  # VISIT [rows][chosen], the likeliest expert first
    sources: A  # int32 [rows * chosen]: the row at each place
    bundles: A  # BUNDLE. Each has the `total` of those in use, and the first has it even if that is 0.

    @property
    def bundle_tokens(self) -> int:
        """The most in a bundle: twice an expert's fair share, so that few need a second one."""
        visits: Any = self.visits
        rows, chosen = visits.shape
        enough = (size for size in BUNDLE_TOKENS if size * self.experts >= 2 * rows * chosen)
        return int(min(next(enough, BUNDLE_TOKENS[-1]), rows))

    def first(self, rows: int) -> ExpertRouting[A]:
        """Views for a step of this many rows, with as many bundles as any choice of experts can make."""
        whole: Any = self
        places = rows * whole.visits.shape[1]
        part = replace(whole, visits=whole.visits[:rows], sources=whole.sources[:places])
        size, used = part.bundle_tokens, min(self.experts, places)
        most = min(used + (places - used) // size, used * -(-rows // size))
        routes: ExpertRouting[A] = replace(part, bundles=whole.bundles[:most])
        return routes


def bundle_room(experts: int, places: int) -> int:
    """Enough for a step of any size up to this."""
    return experts + places // BUNDLE_TOKENS[0]
