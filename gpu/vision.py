"""The further operations that a vision encoder is written in. Text-only models never import them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Generic, Protocol

from .batch import A

PIXEL_CENTRE = PIXEL_SCALE = 128  # (byte - 128) / 128 is exact in either 16-bit type


class Gelu(Enum):
    """x * (1 + tanh(x * P(x * x))) / 2, by the coefficients of P from the constant up."""

    TANH = (0.797884561, 0.0356774081, 0.0, 0.0, 0.0)  # as it is defined
    ERF = (0.797828136, 0.036468791, -1.24861645e-4, -3.05810048e-5, 1.11908211e-6)  # a fit, within 4e-6


@dataclass(frozen=True, slots=True)
class LayerNorm(Generic[A]):
    gain: A  # float32 [width]
    bias: A | None  # with none it is RMSNorm, which leaves the mean in
    epsilon: float


@dataclass(frozen=True, slots=True)
class Columns(Generic[A]):
    """Of a matrix, from this one on: attention reads a fused projection where it lies."""

    array: A
    first: int = 0


class VisionOperations(Protocol[A]):
    """As a `Device`'s: enqueued in order, with no allocation or wait. Widths are multiples of eight."""

    def cut_patches(self, pixels: A, patch: int, out: A) -> None:
        """From uint8 [height][width][3] to a row for each patch: [y][x][colour], centred, and then zeros."""

    def take_rows(self, source: A, rows: A | None, out: A) -> None:
        """out = source[rows], or all of it, in float32."""

    def layer_norm(self, x: A, norm: LayerNorm[A], out: A, plus: A | None = None) -> None:
        """out = norm(x) + plus, from float32 to the activations' type."""

    def gelu(self, x: A, kind: Gelu) -> None:
        """In place."""

    def attend_all(
        self, queries: Columns[A], keys: Columns[A], values: Columns[A], heads: int, out: A
    ) -> None:
        """Bidirectional attention. `out` is [queries][heads * size], with a size of up to 128."""

    def interpolate(self, table: A, coordinates: A, grid: tuple[int, int], out: A) -> None:
        """The float32 table [side][side][width] is stretched bilinearly over a grid, corner to corner.

        `out` gets its value at each row and column of `coordinates`, int32 [patches][2].
        """

    def axial_rope(self, qkv: A, coordinates: A, rope: A) -> None:
        """Turn queries and keys in place: a head's first pairs by the row, and the rest by the column.

        `rope` is float32 [coordinate][size / 4][cos, sin]. Pair i is element i of each half of a head.
        """


def grid_steps(side: int, grid: tuple[int, int]) -> list[float]:
    """How far apart a grid's rows, and its columns, lie in a table that `interpolate` stretches over it."""
    return [(side - 1) / max(count - 1, 1) for count in grid]
