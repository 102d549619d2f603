"""The choice that is made for each matrix: its bits, and the inputs that share a scale."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...models.blocks.block import BlockConfig


@dataclass(frozen=True, slots=True)
class Precision:
    """4 bits have a zero point for each group. 8 bits are symmetric, as other servers' kernels need."""

    bits: int
    group: int | None  # 32, 64 or 128 in 4 bits. None in 8, where an output has one scale.

    @property
    def top(self) -> int:
        """The highest code."""
        return (1 << self.bits) - 1

    @property
    def symmetric(self) -> bool:
        return self.bits == 8


Precisions = Mapping[str, Precision]  # by a matrix's role in its block. Routed experts share theirs.


def uniform(block: BlockConfig, precision: Precision) -> Precisions:
    return {role: precision for each in (block, *block.experts[:1]) for role in each.matrices}


def under(prefix: str, precisions: Precisions) -> Precisions:
    """Those of a part of the block, such as its shared expert, by the part's own roles."""
    return {role.removeprefix(prefix): each for role, each in precisions.items() if role.startswith(prefix)}
